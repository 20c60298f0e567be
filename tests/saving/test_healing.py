"""A job that nobody watches: flipped bits, NaNs, and a mistake in `best_by`."""

import logging
import math
from datetime import timedelta
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from deltastore import Checkpointer, DeltaStore, Follower, InvalidInputError, Publisher
from deltastore.saving.finiteness import is_finite
from deltastore.storage import numpy_dtype
from tests.support.layers import flip, new_stores_in
from tests.support.plain import Job, Net, restored, settle
from tests.support.processes import on_ranks
from tests.support.states import assert_same


def run(job, checkpointer, steps, extra=lambda step: None):
    states = {}
    for step in steps:
        job.train(step)
        checkpointer.save(step, extra=extra(step))
        states[step] = job.state()
        settle(checkpointer)
    return states


def steps_of(url):
    return [version.step for version in DeltaStore(url).versions()]


@pytest.mark.parametrize("format", [2, 3])
@pytest.mark.parametrize("keep_last", [None, 3])
@pytest.mark.parametrize(
    "pattern",
    [
        *("layers/1-*/*.zip", "layers/2-*/*.zip", "layers/2-*/zarr.json"),
        *("versions/*01.json", "versions/*02.json", "deltastore.json", "head.json"),
    ],
)
def test_after_a_flipped_bit_some_version_always_restores_and_soon_the_newest(
    url, pattern, keep_last, format
):
    job, follower = Job(), Follower(served := Net(), url)
    with new_stores_in(format), job.attach(url, keep_last=keep_last) as checkpointer:
        run(job, checkpointer, [1])
        follower.refresh()
        run(job, checkpointer, [2])
        (path,) = url.glob(pattern)
        flip(path, "items/weight/c.0.0" if path.suffix == ".zip" else None)
        for step in range(3, 9):
            run(job, checkpointer, [step])
            if not pattern.startswith("layers/1") or step > 3:
                assert DeltaStore(url).verify().restorable
        assert checkpointer.stats()["damage_found"] == pattern.startswith("layers")
    assert_same(restored(Job, url), job.state())
    assert follower.refresh().step == 8
    assert_same(served.state_dict(), job.model.state_dict())
    assert keep_last is None or steps_of(url) == [6, 7, 8]


def test_the_sound_version_stays_until_a_later_one_restores(url):
    job = Job()
    with job.attach(url, keep_last=1, maintain=False) as checkpointer:
        states = run(job, checkpointer, [1])
        checkpointer._saver._context.maintenance._has_work = False
        run(job, checkpointer, [2])
        checkpointer._saver._context.maintenance._has_work = True
        flip(next(url.glob("layers/2-*/*.zip")), "items/weight/c.0.0")
        run(job, checkpointer, [3])
        assert steps_of(url) == [1, 3]
        assert_same(restored(Job, url, 1), states[1])
        run(job, checkpointer, [4])
    assert [(v.step, v.kind) for v in DeltaStore(url).versions()] == [(4, "full")]


def heal_on_ranks(url):
    job, kinds = Job(), []
    with job.attach(url, keep_last=2) as checkpointer:
        for step in range(6):
            job.train(step)
            kinds.append(checkpointer.save(step).result().kind)
            settle(checkpointer)
            if step == 1 and dist.get_rank() == 0:
                flip(next(url.glob("layers/2-*/0.json")))
    assert_same(job.state(), restored(Job, url))
    return kinds


def test_all_ranks_make_the_full_save(url):
    first, second = on_ranks(2, heal_on_ranks, url)
    assert first == second and first.count("full") == 2


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64", "float8_e5m2"])
def test_is_finite_agrees_with_numpy(name):
    dtype = numpy_dtype(name)
    bits = np.arange(1 << min(16, 8 * dtype.itemsize), dtype=f"u{dtype.itemsize}")
    values = (bits << max(0, 8 * dtype.itemsize - 16)).view(dtype)
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(values)
    assert is_finite(values[finite]) and not any(map(is_finite, values[~finite, None]))


def poison(job, where, value):
    if where == "state":
        job.optimizers[0].state[job.model.items.weight]["sum"][499] = value
    else:
        dict(job.model.named_parameters())[where].data.view(-1)[-1] = value


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize(
    ("where", "name"),
    [("items.weight", "items"), ("state", "items"), ("head.3.bias", "model/head")],
)
def test_the_last_version_before_a_nan_is_kept(url, caplog, where, name, value, each_format):
    job = Job()
    with job.attach(url, keep_last=3) as checkpointer:
        states = run(job, checkpointer, range(1, 4))
        poison(job, where, value)
        run(job, checkpointer, range(4, 9))
    with (job := Job()).attach(url, keep_last=3) as checkpointer:  # A restart knows of it too.
        checkpointer.restore()
        run(job, checkpointer, range(9, 13))
        assert checkpointer.stats()["not_finite"]
    (warning,) = caplog.messages
    assert name in warning and "step 4" in warning
    assert steps_of(url) == [3, 10, 11, 12]
    assert DeltaStore(url).prune(keep_last=1).kept == [3, 12]
    assert_same(restored(Job, url, 3), states[3])


def masked():
    model = nn.ModuleDict({"table": nn.Embedding(50, 4)})
    model.small, model.large = (nn.Parameter(torch.zeros(size, size)) for size in (4, 200))
    model.register_buffer("buffer", torch.zeros(3))
    model.table.weight.data[0, 0] = -math.inf
    for mask in (model.small, model.large):
        mask.data += torch.full_like(mask, -math.inf).triu(1)
    return model


@pytest.mark.parametrize("turning", ["table.weight", "small", "large"])
def test_a_constant_mask_is_no_turn_and_hides_none(url, caplog, turning):
    for first in (0, 3):
        with Checkpointer(model := masked(), url, keep_last=1) as checkpointer:
            checkpointer.restore()
            for step in range(first, first + 3):
                for parameter in model.parameters():
                    parameter.data[0] += 1
                model.buffer.fill_(math.inf if step else 0)
                assert not checkpointer.save(step, full=step == 4).result().not_finite
    assert steps_of(url) == [5] and not caplog.messages
    with Checkpointer(model, url, keep_last=1) as checkpointer:
        checkpointer.restore()
        model.get_parameter(turning).data[2, 0] = math.nan
        checkpointer.save(6)
    assert steps_of(url) == [5, 6]


@pytest.mark.parametrize("restart", [False, True])
def test_once_the_rows_are_mended_the_next_turn_is_the_one_that_counts(url, restart):
    model = nn.Embedding(50, 4)
    checkpointer = Checkpointer(model, url, keep_last=1)
    for step, (row, value) in enumerate([(0, 1), (3, math.nan), (0, 2), (3, 0), (9, math.nan)]):
        if restart:
            checkpointer.close()
            (checkpointer := Checkpointer(model, url, keep_last=1)).restore()
        model.weight.data[row] = value
        checkpointer.save(step)
    checkpointer.close()
    assert steps_of(url) == [3, 4]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"val/loss": 1.0}, "They have .'val/loss'"),
        ({"val": {"loss": 1.0}}, "val > loss"),
        ({"metrics": {"val_loss": 1.0}}, "metrics > val_loss"),
        ({"val_loss": "1.0"}, "needs a number"),
    ],
)
def test_a_mistake_in_best_by_is_an_error_and_loses_nothing(url, extra, message):
    job = Job()
    with job.attach(url, keep_best=1, best_by="val_loss") as checkpointer:
        for step in range(3):
            checkpointer.save(step, extra=extra)
            with pytest.raises(InvalidInputError, match=message):
                checkpointer.wait()
    assert steps_of(url) == [0, 1, 2]


def test_nothing_is_pruned_until_some_save_has_the_score(url, caplog):
    scores, job = {3: 0.5, 6: 0.7}, Job()

    def extra(step):
        return {"loss": 1.0} | ({"val_loss": torch.tensor(scores[step])} if step in scores else {})

    with job.attach(url, keep_best=1, best_by="val_loss") as checkpointer:
        run(job, checkpointer, range(3), extra)
        assert steps_of(url) == [0, 1, 2] and "They have ['loss']" in caplog.text
        run(job, checkpointer, range(3, 9), extra)
    assert steps_of(url) == [3, 8]


def test_keep_every_and_keep_within(url):
    job = Job()
    with job.attach(url, keep_every=4, keep_within=timedelta(0)) as checkpointer:
        states = run(job, checkpointer, range(10))
    assert steps_of(url) == [0, 4, 8, 9]
    assert_same(restored(Job, url, 5), states[4])


@pytest.mark.parametrize("kind", [Checkpointer, Publisher])
def test_stats_are_numbers_and_need_no_io(disk, kind):
    with kind(model := Net(), disk.url) as saver:
        save = saver.save if kind is Checkpointer else saver.publish
        before, first = saver.stats(), save(0).result()
        disk.fail("create", "versions/")
        assert save(1).exception()
        disk.heal()
        with pytest.raises(Exception, match="No space"):
            saver.wait()
        model.items.weight.data[:3] += 1
        version = save(2).result()
        settle(saver)
        disk.log.clear()
        stats = saver.stats()
        assert not disk.log and stats.keys() == before.keys()
    assert all(type(value) in (int, float) for value in stats.values())
    expected = {"version": 2, "step": 2, "rows": 3, "saves": 2, "failures": 1, "layers": 2}
    assert stats | expected | {"bytes": version.bytes, "stall_seconds": version.stall} == stats
    assert stats["time_lost_seconds"] > first.stall + version.stall
    stored = DeltaStore(disk.url).versions()[-1]
    assert stored.stall == pytest.approx(version.stall, abs=1e-6)
    assert stored.stall < stored.duration <= version.duration


def test_each_save_restore_merge_and_prune_logs_one_line(url, caplog):
    caplog.set_level(logging.INFO, "deltastore")
    job = Job(model=partial(Net, rows=100_000))
    with job.attach(url, keep_last=19) as checkpointer:
        run(job, checkpointer, range(20))
        checkpointer.restore()
    verbs = [message.split()[0] for message in caplog.messages]
    assert [verbs.count(verb) for verb in ("Saved", "Restored", "Pruned")] == [20, 1, 1]
    assert "Merged" in verbs
