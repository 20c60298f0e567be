import itertools
import zipfile
from functools import partial

import pytest
from torch import nn

from deltastore import (
    Checkpointer,
    ConflictError,
    DamagedStoreError,
    DeltaStore,
    Follower,
    InvalidInputError,
)
from tests.promises import plain_reader
from tests.support.layers import flip, new_stores_in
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
    with new_stores_in(2):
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


def test_it_copies_no_table_and_outlives_every_prune(url):
    make = partial(Job, model=partial(Net, rows=50_000))
    job = make()
    with job.attach(url) as checkpointer:
        states = train_and_save_at(job, checkpointer, range(4))
    store = DeltaStore(url)
    version = store.rollback(2)
    assert version.rows == 0 and version.bytes < store.versions()[0].bytes / 20
    assert store.tags() == {}
    assert store.prune(keep_last=1).kept == [5]
    assert sorted(path.name[0] for path in url.glob("layers/*")) == ["1", "2", "5"]
    assert_same(restored(make, url), states[1])
    with job.attach(url) as checkpointer:
        checkpointer.restore()
        (state,) = train_and_save_at(job, checkpointer, [7])
    assert store.versions()[-1].kind == "delta"
    _, columns = plain_reader.table(url, 6, "items")
    assert (columns["weight"] == job.model.items.weight.detach().numpy()).all()
    assert store.copy(url.with_name("mirror")).number == 6
    for each in (url, url.with_name("mirror")):
        assert DeltaStore(each).verify().restorable == [5, 6]
        assert_same(restored(make, each), state)


def test_a_prune_cannot_take_the_layers_that_it_is_about_to_rest_on(disk):
    store, expected = small_store(disk.url)
    store.compact()

    def prune_first(operation, path):
        if (operation, path) == ("create", "versions/000000000004.json"):
            DeltaStore(disk.url).prune(keep_last=1)

    disk.before = prune_first
    store.rollback(1)
    assert contents(store) == expected[1] and store.verify().ok


def test_a_version_that_does_not_restore_is_refused(url):
    store, _ = small_store(url)
    flip(next(url.glob("layers/2-*/*.zip")), "user/weight/c.0.0")
    with pytest.raises(DamagedStoreError):
        store.rollback(2)
    assert len(store.versions()) == 3


def test_an_abandoned_version_stays_if_it_is_the_last_that_restores(url):
    model = nn.ModuleDict({"a": nn.Embedding(1000, 16), "b": nn.Embedding(4000, 16)})
    with Checkpointer(model, url) as checkpointer:
        checkpointer.save(0)
        model.a.weight.data += 1
        checkpointer.save(1)
    (store := DeltaStore(url)).rollback(1)
    (bundle,) = url.glob("layers/1-*/**/*.zip")
    with zipfile.ZipFile(bundle) as archive:
        chunk = next(each for each in archive.infolist() if each.filename.startswith("a/weight/c"))
    data = bytearray(bundle.read_bytes())
    data[chunk.header_offset + 1000] ^= 4
    bundle.write_bytes(data)
    store.prune(keep_last=1)
    assert store.verify().restorable == [2]
