import json
import threading

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deltastore import (
    ConflictError,
    DeltaStore,
    InvalidInputError,
    NoStoreError,
    NotFoundError,
    Rows,
    UnsupportedError,
)
from tests.support.faults import Disk
from tests.support.stores import applied, as_dict, contents, files, rows, small_store

DTYPES = ["float32", "float16", ml_dtypes.bfloat16, "float64", "int64", "int32", "int8", "uint8"]
IDS = st.lists(st.integers(-3, 40) | st.sampled_from([-(2**63), 2**63 - 1, 2**40]), max_size=25)


@pytest.mark.parametrize("codec", ["zstd", "lz4", "none"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_bit_pattern_survives(url, dtype, codec):
    halves = np.arange(1 << 16, dtype=np.uint16)
    patterns = np.stack([halves[::-1], halves, 0 * halves, halves], 1)  # NaN payloads, and -0.0.
    values = patterns.view(dtype)
    store = DeltaStore(url, codec=codec, chunk_bytes=100_000)
    store.commit({"t": Rows(np.arange(len(values)), {"weight": values})}, step=0)
    store.commit({"t": Rows([3], {"weight": values[3:4]})}, step=1)
    for _ in ("from the chain", "from the compacted layer"):
        found = store.read("t").columns["weight"]
        assert found.dtype == values.dtype
        assert found.tobytes() == values.tobytes()
        store.compact()


@given(st.lists(st.tuples(IDS, IDS, st.booleans()), min_size=1, max_size=6), IDS, st.integers(1, 9))
def test_any_history_reads_back_as_a_dict_would(commits, wanted, batch):
    with Disk() as disk:
        store, expected = DeltaStore(disk.url, chunk_bytes=16 * batch), [{}]
        for step, (ids, deleted, compact) in enumerate(commits):
            changes = {"t": rows(ids, step, [key for key in deleted if key not in ids])}
            store.commit(changes, step=step)
            expected.append(applied(expected[-1], changes))
            if compact:
                store.compact()
        for number, tables in enumerate(expected[1:], 1):
            assert contents(store, number) == tables
            some = store.read("t", wanted, version=number)
            assert list(some.ids) == sorted(tables["t"].keys() & set(wanted))
            assert as_dict(some) == {key: tables["t"][key] for key in some.ids}
            batches = list(store.read_batches("t", batch_rows=batch, version=number))
            assert all(len(each) == batch for each in batches[:-1])
            assert [i for each in batches for i in as_dict(each).items()] == sorted(
                tables["t"].items()
            )
        assert store.verify().ok


@pytest.mark.parametrize("count", [100, 1000], ids=["small", "large"])
def test_a_read_fetches_only_the_chunks_that_it_needs(disk, count, each_format):
    store = DeltaStore(disk.url, chunk_bytes=320)
    store.commit({"t": rows(range(0, 2 * count, 2)), "other": rows(range(100))}, step=0)
    disk.log.clear()
    assert list(store.read("t", [50], columns=["momentum1"]).columns) == ["momentum1"]
    reads = [entry for entry in disk.log if entry[1].endswith(".zip") or "/c." in entry[1]]
    assert all(end - start < 200 for start, end in (entry.range for entry in reads))
    arrays = {path.split("/")[3] for path in disk.fetched() if "/c." in path}
    assert arrays == {"ids", "momentum1"}
    assert len({(entry, entry.range) for entry in reads}) == 2


def test_versions_carry_their_step_and_extra(url):
    store = DeltaStore(url)
    extra = {"epoch": 3, "best": float("inf"), "nested": [None, {"$": 1}], "mean": np.float32(0.5)}
    first = store.commit({"t": rows([1, 2])}, step=5, extra=extra)
    second = store.commit({}, step=5)
    assert DeltaStore(url).versions() == [first, second]
    assert (first.number, first.step, first.extra, first.kind, first.rows) == (
        1,
        5,
        extra,
        "full",
        2,
    )
    assert (second.number, second.kind, second.rows) == (2, "delta", 0)
    assert first.bytes == sum(len(v) for k, v in files(url).items() if k.startswith("layers/1-"))
    assert store.compact(step=5) == second


def test_a_table_of_zeros_comes_back(url):
    DeltaStore(url).commit({"t": Rows([0, 1], {"weight": np.zeros((2, 3))})}, step=0)
    assert DeltaStore(url).read("t").columns["weight"].tolist() == [[0, 0, 0]] * 2


@pytest.mark.parametrize(
    "name", ["a/b", "..", ".", "", "a b.c", "用户", "zarr.json", "@dense", "__x", "%41", "x" * 400]
)
def test_any_name_round_trips_inside_the_store(tmp_path, name):
    store = DeltaStore(tmp_path / "store")
    store.commit({name: Rows([1], {name: [2.5]}), "A": Rows([1], {"A": [1.0]})}, step=0)
    assert store.read(name).columns[name].tolist() == [2.5]
    assert store.verify().ok
    assert all(
        k.startswith(("store/layers/1-", "store/versions/")) or k.count("/") == 1
        for k in files(tmp_path)
    )


@pytest.mark.parametrize(
    "form", ["{}/my store", "{}/my store/", "file://{}/my store", "~/my store"]
)
def test_spellings_of_a_path_name_one_store(tmp_path, monkeypatch, form):
    monkeypatch.setenv("HOME", str(tmp_path))
    DeltaStore(form.format(tmp_path)).commit({"t": rows([1])}, step=0)
    assert len(DeltaStore(tmp_path / "my store").versions()) == 1


@pytest.mark.parametrize("dtype", ["int8", "uint32", ">i8", "uint64"])
def test_unsorted_repeated_ids_of_any_integer_type_work(url, dtype):
    change = Rows(np.array([5, 1, 5], dtype), {"weight": np.array([1, 2, 3], ">f4")})
    DeltaStore(url).commit({"t": change}, step=0)
    found = DeltaStore(url).read("t", np.array([5, 5, 1], dtype))
    assert (found.ids.tolist(), found.columns["weight"].tolist()) == ([1, 5], [2, 3])


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (lambda: Rows([1.0], {"weight": [1]}), "integers"),
        (lambda: Rows([[1]], {"weight": [1]}), "one dimension"),
        (lambda: Rows(np.array([2**63], "uint64"), {"weight": [1]}), "above int64"),
        (lambda: Rows([1, 2], {"weight": [[1], [1, 2]]}), "rectangular"),
        (lambda: Rows([1, 2], {"weight": [1]}), "one row for each"),
        (lambda: Rows([1], {"weight": ["a"]}), "numeric"),
        (lambda: Rows([1], {"ids": [1]}), "reserved"),
        (lambda: rows([1], deleted=[1]), "both written and deleted"),
        (lambda: rows([1], dim=5), r"float32\[4\].*float32\[5\]"),
        (lambda: Rows([1], {"weight": np.zeros((1, 4)), "momentum1": [0.0]}), "float64"),
        (lambda: {"ids": [1]}, "needs a Rows"),
    ],
)
def test_bad_rows_are_refused_with_nothing_written(url, bad, message):
    store, _ = small_store(url)
    before = files(url)
    with pytest.raises(InvalidInputError, match=message):
        store.commit({"item": rows([3]), "user": bad()}, step=9)
    assert files(url) == before


def test_unknown_things_are_named(url):
    store, _ = small_store(url)
    for call, message in [
        (lambda: store.read("user", version=4), "no version 4. The newest is 3"),
        (lambda: store.read("user", version=0), "no version 0"),
        (lambda: store.read("user", step=11), "no version at step 11"),
        (lambda: store.read("users"), "no table 'users'"),
        (lambda: store.read_batches("user", columns=["bias"]), "no column 'bias'"),
    ]:
        with pytest.raises(NotFoundError, match=message):
            call()
    with pytest.raises(InvalidInputError, match="not both"):
        store.tables(version=1, step=0)


def test_a_url_without_a_store_is_refused_and_left_alone(tmp_path):
    with pytest.raises(NoStoreError, match="no store at"):
        DeltaStore(tmp_path / "nothing").versions()
    (tmp_path / "thesis.tex").write_text("precious")
    for url in (tmp_path, tmp_path / "thesis.tex"):
        with pytest.raises(NoStoreError, match=r"something other.*thesis\.tex"):
            DeltaStore(url).commit({"t": rows([1])}, step=0)
    assert files(tmp_path) == {"thesis.tex": b"precious"}


def test_an_open_store_is_not_maintained_once_its_format_is_raised(url):
    store, _ = small_store(url)
    store.versions()
    (url / "deltastore.json").write_text(json.dumps({"format": 99}))
    for maintain in (store.compact, store.prune):
        with pytest.raises(UnsupportedError, match="format 99"):
            maintain()


def test_a_missing_head_is_named(url, caplog):
    store, _ = small_store(url)
    (url / "head.json").unlink()
    assert len(store.versions()) == 3
    assert "head.json" in caplog.text and "after 3" in caplog.text


def test_deletions_alone_are_true_and_versions_hash(url):
    store, _ = small_store(url)
    version = store.commit({"user": Rows([], {}, deleted=[0])}, step=30, extra={"a": []})
    assert store.changes(3)["user"] and not Rows([], {})
    assert version in set(store.versions())


def test_a_newer_format_asks_for_an_upgrade(url):
    small_store(url)
    (url / "deltastore.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UnsupportedError, match=r"format 99.*Upgrade"):
        DeltaStore(url).versions()


def test_a_store_replaced_under_a_reader_is_noticed(disk):
    store, _ = small_store(disk.url)
    store.versions()
    disk.objects.clear()
    small_store(disk.url)
    for call in (store.versions, lambda: store.read("user", version=1)):
        with pytest.raises(ConflictError, match="replaced"):
            call()
    with pytest.raises(ConflictError, match="replaced"):
        store.commit({}, step=0)


def test_threads_may_share_one_store(url):
    store = DeltaStore(url)
    threads = [
        threading.Thread(target=store.commit, args=({"t": rows([n])},), kwargs={"step": n})
        for n in range(6)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert store.read("t").ids.tolist() == list(range(6))
