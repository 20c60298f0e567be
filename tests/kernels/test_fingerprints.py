"""All memory here ends at a page that faults, so a kernel that oversteps kills its test."""

import itertools
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from deltastore.devices import to_numpy
from deltastore.kernels import changed_rows, fingerprints, flagged, gather
from deltastore.trackers.torch_scan import fingerprints_in_torch
from tests.support.columns import DTYPES, LAYOUTS, column, fenced, flip_a_bit

WIDTHS = st.sampled_from([1, 2, 3, 8, 16, 17, 33, 130])
COLUMNS = st.lists(
    st.tuples(WIDTHS, st.sampled_from(DTYPES), st.sampled_from(list(LAYOUTS))),
    min_size=1,
    max_size=3,
)


def int64s(count, **options):
    return fenced(8 * count, **options).view(np.int64)


def room_for(rows, like):
    return fenced(rows * like[:1].nbytes).view(like.dtype).reshape(rows, *like.shape[1:])


@settings(max_examples=60)
@given(st.integers(1, 23), COLUMNS, st.data())
def test_the_kernel_agrees_with_torch_and_finds_and_copies_what_changed(rows, kinds, data):
    tensors = [column(rows, *kind, seed=at) for at, kind in enumerate(kinds)]
    arrays = list(map(to_numpy, tensors))
    before = fingerprints_in_torch(tensors)
    known = fingerprints(arrays, int64s(rows))
    assert known.tolist() == before.tolist()
    flipped = data.draw(st.sets(st.integers(0, rows - 1)))
    for row in flipped:
        flip_a_bit(tensors[row % len(tensors)], row, row)
    expected = (fingerprints_in_torch(tensors) != before).nonzero().view(-1).tolist()
    assert set(expected) == flipped or any(kind[2] == "one row, expanded" for kind in kinds)
    out = [room_for(data.draw(st.integers(0, rows)), arrays[0])]
    out += [room_for(len(out[0]), array) for array in arrays[1:]]
    assert changed_rows(arrays, known, int64s(rows), out).tolist() == expected
    assert known.tolist() == before.tolist()
    for array, copy in zip(arrays, out, strict=True):
        assert copy[: len(expected)].tobytes() == array[expected[: len(copy)]].tobytes()


@pytest.mark.parametrize("width", [1, 7, 64, 68, 200])
def test_nothing_is_read_before_the_first_row(width):
    for rows in range(1, 7):
        array = fenced(rows * width, at_start=True).reshape(rows, width)
        known = fingerprints([array], int64s(rows, at_start=True))
        array[:, 0] = 1
        assert len(changed_rows([array], known, int64s(rows, at_start=True))) == rows


def patterns(count):
    return ((np.arange(1 << count)[:, None] >> np.arange(count)) & 1).astype(bool)


ROW = np.random.default_rng(0).standard_normal(20).astype(np.float32)
FAMILIES = {
    "signs": lambda: np.where(patterns(20), -ROW, ROW),
    "signs of zeros": lambda: np.where(patterns(20), np.float32(-0.0), np.float32(0)),
    "signs of doubles": lambda: np.where(patterns(20), -ROW, ROW).astype(np.float64),
    "scaling by two": lambda: np.where(patterns(20), 2 * ROW, ROW),
    "swaps of columns": lambda: ROW[np.array(list(itertools.permutations(range(9))))],
}


@pytest.mark.parametrize("family", FAMILIES)
def test_no_kind_of_change_collides_more_than_chance_would(family):
    """Full collisions are too rare to see, so it also counts those of each half."""
    prints = fingerprints([FAMILIES[family]()])
    assert len(np.unique(np.sort(prints))) == len(prints)
    by_chance = len(prints) ** 2 / 2 / 2**32
    for half in prints.view(np.uint32).reshape(-1, 2).T:
        assert (np.diff(np.sort(half)) == 0).sum() < 6 * by_chance


def test_swapped_rows_and_swapped_columns_are_changes():
    first, second = np.random.default_rng(0).random((2, 8, 4))
    known, scratch = fingerprints([first, second]), int64s(8)
    assert len(changed_rows([second, first], known, scratch)) == 8
    order = [0, 5, 2, 3, 4, 1, 6, 7]
    assert changed_rows([first[order], second[order]], known, scratch).tolist() == [1, 5]


def test_arguments_that_would_overrun_are_refused():
    rows, known = np.zeros((8, 4), np.float32), np.zeros(8, np.int64)
    for columns, scratch, out in [
        ([rows], known[:7].copy(), ()),
        ([rows], known.astype(np.int32), ()),
        ([rows, rows[:7]], known.copy(), ()),
        ([rows], known.copy(), [rows[:, :3].copy()]),
        ([rows, rows], known.copy(), [rows.copy(), rows[:2].copy()]),
    ]:
        with pytest.raises(ValueError):
            changed_rows(columns, known, scratch, out)
    for ids in ([8], [-1], [1, 2]):
        with pytest.raises(IndexError):
            gather(rows, np.array(ids), room_for(1, rows))
    with pytest.raises(ValueError):
        flagged(np.ones(9, bool), known)


@given(st.integers(1, 40), WIDTHS, st.sampled_from(list(LAYOUTS)), st.data())
def test_gathering_equals_indexing(rows, width, layout, data):
    array = column(rows, width, torch.uint8, layout).numpy()
    wanted = data.draw(st.lists(st.integers(0, rows - 1), max_size=50))
    ids, out = int64s(len(wanted)), room_for(len(wanted), array)
    ids[:] = wanted
    gather(array, ids, out)
    assert np.array_equal(out, array[ids])


@given(st.lists(st.booleans(), min_size=2, max_size=200))
def test_a_search_finds_the_flags_at_any_size(values):
    flags = fenced(len(values)).view(bool)
    flags[:] = values
    assert np.array_equal(flagged(flags, int64s(len(flags))), np.flatnonzero(flags))


def test_flags_that_are_set_during_a_search_hide_no_earlier_one():
    flags, scratch, done = np.zeros(400_000, bool), int64s(400_000), threading.Event()
    flags[-1] = True

    def train():
        while not done.is_set():
            flags[:1000] = True
            flags[:1000] = False

    (thread := threading.Thread(target=train)).start()
    try:
        last = {flagged(flags, scratch)[-1] for _ in range(1000)}
    finally:
        done.set()
        thread.join()
    assert last == {399_999}


def test_it_needs_no_compiler_writes_no_file_and_works_in_a_forked_child(tmp_path):
    code = """
import os, sys, numpy as np
from deltastore.kernels import fingerprints
rows = np.arange(64.0).reshape(8, 8)
before = fingerprints([rows])
if not os.fork():
    os._exit(int((fingerprints([rows]) != before).any() or not fingerprints([rows[:, 1:]]).all()))
assert os.wait()[1] == 0 and "torch" not in sys.modules
"""
    bare = {"HOME": str(tmp_path), "TMPDIR": str(tmp_path), "PATH": "", "PYTHONPATH": os.getcwd()}
    subprocess.run([sys.executable, "-B", "-c", code], cwd=tmp_path, env=bare, check=True)
    assert not list(tmp_path.iterdir())
