from functools import partial

from deltastore import DeltaStore
from tests.support.plain import Job, Net, restored
from tests.support.states import assert_same


def run(job, checkpointer, steps):
    for step in steps:
        job.train(step)
        checkpointer.save(step)


def test_keep_last_bounds_the_store(url, caplog):
    job = Job()
    with job.attach(url, keep_last=2) as checkpointer:
        run(job, checkpointer, range(40))
    assert [version.step for version in DeltaStore(url).versions()] == [38, 39]
    assert len(list(url.glob("layers/*"))) < 12
    assert DeltaStore(url).verify().ok
    assert_same(job.state(), restored(Job, url))
    assert not caplog.messages


def test_it_never_compacts_just_to_prune(url):
    job = Job(model=partial(Net, rows=100_000, dim=64))
    with job.attach(url, keep_last=1) as checkpointer:
        run(job, checkpointer, range(5))
    assert len(DeltaStore(url).versions()) == 1
    assert not (url / "full").exists()


def test_a_long_chain_logs_one_hint_and_nothing_is_deleted(url, caplog):
    job = Job()
    with job.attach(url) as checkpointer:
        run(job, checkpointer, range(70))
    (hint,) = caplog.messages
    assert "keep_last=" in hint
    assert len(list(url.glob("layers/*"))) == 70


def test_failing_upkeep_fails_no_save(disk, caplog):
    job = Job()
    disk.fail("put", "-full-")
    with job.attach(disk.url, keep_last=1) as checkpointer:
        run(job, checkpointer, range(6))
    assert "Compacting or pruning failed" in caplog.text
    assert_same(job.state(), restored(Job, disk.url))
