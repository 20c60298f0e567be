"""Tags, the best versions, `check_finite`, `due` and `process_group`."""

import math
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

from deltastore import (
    Checkpointer,
    DeltaStore,
    InvalidInputError,
    Publisher,
    StorageError,
    UnsupportedError,
)
from tests.support.layers import new_stores_in
from tests.support.plain import Job, Net, ids_at, restored, train_and_save_at
from tests.support.processes import on_ranks
from tests.support.states import assert_same


def test_a_tag_that_fails_leaves_its_version_saved(disk):
    job = Job()
    with job.attach(disk.url) as checkpointer:
        assert checkpointer.save(0, tag="a").result().tags == ("a",)
        disk.fail("create", "tags/")
        checkpointer.save(1, tag="a")
        with pytest.raises(StorageError, match="Version 2 is saved, without the tag"):
            checkpointer.wait()
        version = checkpointer.save(2).result()
    assert (version.kind, version.restored_from) == ("delta", None)
    assert DeltaStore(disk.url).tags()["a"].number == 1


def test_a_tag_on_format_1_is_refused_before_anything_is_saved(url):
    with new_stores_in(1), Job().attach(url) as checkpointer:
        checkpointer.save(0)
        with pytest.raises(UnsupportedError, match="deltastore upgrade"):
            checkpointer.save(1, tag="best")
    assert len(DeltaStore(url).versions()) == 1


def test_the_best_version_stays_and_does_not_pin_its_chain(url):
    make = partial(Job, model=partial(Net, rows=60_000))
    job, states = make(), []
    with job.attach(url, keep_last=1, keep_best=1, best_by="auc", best_mode="max") as checkpointer:
        for step in range(14):
            job.train(step)
            checkpointer.mark_dirty("items", range(1500))
            checkpointer.save(step, extra={"auc": -abs(step - 8)}, full=step == 11).result()
            checkpointer._saver._context.maintenance.finish()
            states.append(job.state())
    assert [version.step for version in DeltaStore(url).versions()] == [8, 13]
    assert min(int(path.name.partition("-")[0]) for path in url.glob("layers/*")) == 9
    assert_same(restored(make, url, 9), states[8])


@pytest.mark.parametrize("staging_bytes", [None, 0])
@pytest.mark.parametrize("value", [math.nan, -math.inf])
@pytest.mark.parametrize("where", ["weight", "momentum1", "model/head", "optimizer-tensor"])
def test_check_finite_keeps_a_bad_value_out(url, where, value, staging_bytes):
    job, row = Job(), int(ids_at(1)[0])
    job.model.register_buffer("mask", torch.tensor([math.inf]))
    with job.attach(url, check_finite=True, keep_last=1, staging_bytes=staging_bytes) as saving:
        (good,) = train_and_save_at(job, saving, [0])
        job.train(1)
        table, head = job.model.items.weight, job.model.head[0].weight
        {
            "weight": table.data[row],
            "momentum1": job.optimizers[0].state[table]["sum"].data[row],
            "model/head": head.data[0],
            "optimizer-tensor": job.optimizers[1].state[head]["exp_avg"][0],
        }[where][1] = value
        with pytest.raises(InvalidInputError, match=where) as caught:
            saving.save(1)
            saving.wait()
        assert "-" in where or "/" in where or "'items' has" in str(caught.value)
        assert "-" in where or "/" in where or f"[{row}]" in str(caught.value)
        assert saving.restore().number == 1
        assert_same(job.state(), good)
        assert saving.save(1).result().number == 2


def ask_the_clock(url):
    now = [0.0]
    time.monotonic = lambda: now[0]
    with Checkpointer(nn.Linear(1, 1), url) as checkpointer:
        answers = []
        for step in range(8):
            now[0] += 1 + 2 * dist.get_rank()  # The second rank's clock is faster.
            answers.append(checkpointer.due(8))
            if answers[-1]:
                checkpointer.save(step)
        with pytest.raises(InvalidInputError, match="seconds"):
            checkpointer.due("8" if dist.get_rank() else 8)
    return answers


def test_due_turns_true_on_all_ranks_at_the_same_step(url):
    assert on_ranks(2, ask_the_clock, url) == [[False, False, True] * 2 + [False] * 2] * 2


def in_two_groups(url):
    rank, groups = dist.get_rank(), [dist.new_group([0]), dist.new_group([1, 2])]
    own, job = min(rank, 1), Job(seed=min(rank, 1))
    with pytest.raises(InvalidInputError, match="process_group"):
        job.attach(url, process_group=groups[1 - own])
    with job.attach(url / str(own), process_group=groups[own], handle_signals=True) as saving:
        states = train_and_save_at(job, saving, range(2 + own))
        assert not saving.due(1000) and not saving.stop_requested()
        saving.restore(1)
        assert_same(job.state(), states[0])
    with Publisher(job.model, url / f"stream{own}", process_group=groups[own]) as publisher:
        publisher.publish(0)
    with Checkpointer(nn.Linear(1, 1), url / "all") as everyone:  # They still find each other.
        everyone.save(0)


def test_groups_of_ranks_save_on_their_own(url):
    on_ranks(3, in_two_groups, url)
    found = {path.name: len(DeltaStore(path).versions()) for path in url.iterdir()}
    assert found == {"0": 2, "1": 3, "stream0": 1, "stream1": 1, "all": 1}
