import itertools

import pytest

from deltastore import ConflictError, DeltaStore, Follower, InvalidInputError
from tests.support.plain import Job, Net, restored, train_and_save_at
from tests.support.states import assert_same
from tests.support.stores import applied, contents, rows, small_store


def test_a_restart_and_a_follower_go_to_it_and_a_running_trainer_is_stopped(url, each_format):
    job, server = Job(), Net()
    follower = Follower(server, url)
    with job.attach(url) as checkpointer:
        states = train_and_save_at(job, checkpointer, range(4))
        checkpointer.wait()
        follower.refresh()
        version = DeltaStore(url).rollback(step=1)
        assert (version.number, version.step, version.restored_from) == (5, 1, 2)
        with pytest.raises(ConflictError):
            checkpointer.save(4)
            checkpointer.wait()
    assert_same(restored(Job, url), states[1])
    assert follower.refresh() == version
    assert_same(dict(server.state_dict()), states[1][0])
    assert [v.abandoned for v in DeltaStore(url).versions()] == [False, False, True, True, False]


def test_abandoned_versions_do_not_push_out_the_good_ones(url):
    store, expected = small_store(url)
    for step in (30, 40, 50):
        store.commit({"user": rows([0], step)}, step=step)
    store.rollback(3)
    assert store.prune(keep_last=3).kept == [2, 3, 5, 6, 7]
    change = {"item": rows([3])}
    store.commit(change, step=21)
    assert contents(store) == applied(expected[3], change)
    store.rollback(6)  # Back to the other branch.
    assert [v.number for v in store.versions() if v.abandoned] == [7, 8]


def test_it_overtakes_a_writer_that_commits_during_every_full_copy(url):
    store, expected = small_store(url)
    writer, steps, stopped = DeltaStore(url), itertools.count(100), []

    def keep_writing(done, total):
        try:
            writer.commit({"user": rows([1])}, step=next(steps))
        except ConflictError:
            stopped.append(True)

    assert store.rollback(1, progress=keep_writing).restored_from == 1
    assert stopped and contents(store) == expected[1] and store.verify().ok
    *_, before, stopper, _ = store.versions()
    assert contents(store, stopper.number) == contents(store, before.number)


def test_it_needs_a_version(url):
    with pytest.raises(InvalidInputError, match="Name the version"):
        small_store(url)[0].rollback()
