"""What goes wrong between ranks reaches every rank, in bounded time, and commits nothing."""

import errno
import os
import signal
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

from deltastore import (
    Checkpointer,
    ConflictError,
    CoordinationError,
    DeltaStore,
    InvalidInputError,
    MismatchError,
    StorageError,
    UnsupportedError,
)
from deltastore.storage.local import LocalBackend
from tests.support.plain import Box, restored
from tests.support.processes import on_ranks
from tests.support.recommender import Job
from tests.support.states import assert_same, collect_warnings


def back_to_back(url):
    job = Job("row+column+data")
    with job.attach(url) as checkpointer:
        for step in range(12):
            job.train(step)
            futures = [checkpointer.save(step), checkpointer.save(step)]
            dist.all_reduce(torch.ones(1000))
    assert_same(job.state(), restored(partial(Job, "row+column+data"), url))
    return [future.result() for future in futures]


def test_saves_never_collide_with_the_collectives_of_training(url):
    first, second = on_ranks(2, back_to_back, url)
    assert first == second == DeltaStore(url).versions()[-2:]


def fail_writes_on_rank_one(url, budget):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    job, put = Job("row"), LocalBackend.put
    with job.attach(url, staging_bytes=budget) as checkpointer:
        checkpointer.save(0).result()
        job.train(1)
        if dist.get_rank() == 1:
            LocalBackend.put = full_disk
        error = checkpointer.save(1).exception()
        LocalBackend.put = put
        with pytest.raises(StorageError):
            checkpointer.save(1)
        checkpointer.wait()
        assert len(DeltaStore(url).versions()) == 2
        job.train(2)
        checkpointer.save(2)
    assert_same(job.state(), restored(partial(Job, "row"), url))
    return str(error)


@pytest.mark.parametrize("budget", [0, 1 << 30])
def test_one_ranks_failed_write_fails_everywhere_and_loses_nothing(url, budget):
    (message,) = set(on_ranks(3, fail_writes_on_rank_one, url, budget))
    assert message.startswith("Rank 1: Cannot write")
    assert len(list((url / "layers").iterdir())) == 3


def lose_a_rank(url, victim, hang):
    def stop(*_):
        time.sleep(hang)
        os.kill(os.getpid(), signal.SIGKILL)

    job = Job("row")
    checkpointer = Checkpointer(job.model, url, timeout=4 if hang else 600)
    checkpointer.save(0).result()
    job.train(1)
    if dist.get_rank() == victim:
        LocalBackend.put = stop
    assert isinstance(checkpointer.save(1).exception(), CoordinationError)
    for call in (checkpointer.wait, lambda: checkpointer.save(2)):
        with pytest.raises(CoordinationError, match="Restart the job"):
            call()
    return os.getpid()


@pytest.mark.parametrize(("victim", "hang"), [(0, 0), (2, 0), (1, 7)])
def test_a_rank_that_dies_or_hangs_is_an_error_on_the_others(url, victim, hang):
    results = on_ranks(3, lose_a_rank, url, victim, hang, may_die=[victim])
    assert [result is None for result in results] == [rank == victim for rank in range(3)]
    assert len(DeltaStore(url).versions()) == 1


def disagree(url):
    rank = dist.get_rank()
    for model, message in [
        (nn.ModuleDict({f"t{rank}": nn.Embedding(3, 2)}), "whether there is a table 't0'"),
        (nn.ModuleDict({"t": nn.Embedding(3 + rank, 2)}), "size of table 't'"),
    ]:
        with pytest.raises(MismatchError, match=message):
            Checkpointer(model, url)
    with pytest.raises(InvalidInputError, match="different stores"):
        Checkpointer(nn.Linear(1, 1), f"{url}{rank}")
    box = Box()
    with Job().attach(url, state={"box": box}) as checkpointer:
        with pytest.raises(MismatchError, match="step 5, and rank 1 step 6"):
            checkpointer.save(5 + rank)
        with pytest.raises(InvalidInputError, match="different versions"):
            checkpointer.restore(1 + rank)
        box.value = object() if rank else None
        with pytest.raises(UnsupportedError, match=r"Rank 1: state\['box'\]"):
            checkpointer.save(5)
    torch.manual_seed(rank)
    with (
        pytest.raises(MismatchError, match="different copies"),
        Checkpointer(nn.Embedding(3, 2), url) as c,
    ):
        c.save(0)


def test_ranks_that_disagree_all_get_the_error(url):
    on_ranks(2, disagree, url)
    assert DeltaStore(url).versions() == []


def two_jobs(url):
    with Job("row").attach(url) as first, Job("row").attach(url) as second:
        first.save(0).result()
        with pytest.raises(ConflictError, match="already has versions"):
            second.save(0)
        second.restore()
        first.save(1).result()
        second.save(7)
        for call in (second.wait, lambda: second.save(8), second.restore, second.restore):
            with pytest.raises(ConflictError, match="Another writer"):
                call()


def test_a_second_job_is_stopped_on_every_rank(url):
    on_ranks(2, two_jobs, url)
    assert [version.step for version in DeltaStore(url).versions()] == [0, 1]


def with_state(url, save):
    warnings, rank = collect_warnings(), dist.get_rank()
    state = {"same": Box(7 if save else None), "own": Box(rank if save else None)}
    with Job(seed=int(save)).attach(url, state=state) as checkpointer:
        checkpointer.save(0) if save else checkpointer.restore()
    return state["same"].value, state["own"].value, torch.rand(1).item(), warnings


def test_per_rank_state_follows_its_rank_or_is_reported(url):
    saved = on_ranks(2, with_state, url, True)
    assert on_ranks(2, with_state, url, False) == saved
    grown = on_ranks(3, with_state, url, False)
    assert [result[:2] for result in grown] == [(7, None)] * 3
    assert [result[2] for result in grown[:2]] == [result[2] for result in saved]
    assert len({result[2] for result in grown}) == 3
    assert all("'state/own' differed between ranks" in result[3][0] for result in grown)


def audit_everywhere(url):
    job = Job("row+column+table")
    with job.attach(url, track="marks") as checkpointer:
        checkpointer.save(0)
        for name in "ab":
            for shard in job.model.state_dict()[
                f"sparse.embedding_bags.{name}.weight"
            ].local_shards():
                shard.tensor.data[:3] += 1
        checkpointer.mark_dirty("sparse.embedding_bags.a", [0, 501, 502])
        missed = checkpointer.audit()
        checkpointer.save(1)
    assert_same(job.state(), restored(partial(Job, "row+column+table"), url))
    return missed


def test_audit_counts_rows_across_ranks(url):
    expected = {"sparse.embedding_bags.a": 3, "sparse.embedding_bags.b": 3}
    assert on_ranks(2, audit_everywhere, url) == [expected] * 2


def preempt(url):
    with Job().attach(url, handle_signals=True) as checkpointer:
        for step in range(10):
            if step == 4 and dist.get_rank() == 1:
                signal.raise_signal(signal.SIGTERM)
            checkpointer.save(step)
            if checkpointer.stop_requested():
                break
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    return step


def test_sigterm_on_one_rank_stops_all_at_the_same_step(url):
    assert on_ranks(3, preempt, url) == [4, 4, 4]


def leave_early(url):
    put = LocalBackend.put
    LocalBackend.put = lambda *arguments: time.sleep(0.1) or put(*arguments)
    future = Job("row").attach(url).save(0)
    dist.destroy_process_group()
    return future.result().number


def test_a_pending_save_outlives_the_process_group(url):
    assert on_ranks(2, leave_early, url) == [1, 1]


def own_experts(url):
    saved, fresh = (nn.ModuleDict({f"expert{dist.get_rank()}": nn.Linear(2, 2)}) for _ in range(2))
    with Checkpointer(saved, url) as checkpointer:
        checkpointer.save(0)
    with Checkpointer(fresh, url) as checkpointer:
        checkpointer.restore()
    assert_same(fresh.state_dict(), saved.state_dict())
    return list(fresh)


def test_ranks_may_have_dense_modules_of_their_own(url):
    assert on_ranks(2, own_experts, url) == [["expert0"], ["expert1"]]


def test_state_from_a_single_rank_is_handed_to_all_with_a_warning(url):
    on_ranks(1, with_state, url, True)
    _, own, _, warnings = on_ranks(2, with_state, url, False)[1]
    assert own == 0
    assert "saved by one rank" in warnings[0]
