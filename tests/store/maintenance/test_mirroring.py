import contextlib
import itertools

import pytest

from deltastore import (
    ConflictError,
    DamagedStoreError,
    DeltaStore,
    DeltaStoreError,
    InvalidInputError,
    NoStoreError,
)
from deltastore.cli import main
from tests.support.faults import Disk
from tests.support.layers import spoil
from tests.support.plain import Job, restored, train_and_save_at
from tests.support.processes import on_ranks
from tests.support.states import assert_same
from tests.support.stores import contents, files, rows, small_store


def everything(store):
    return [(v, v.tags, contents(store, v.number)) for v in store.versions()]


def move_on(store, step=30):
    """So that the mirror's next versions are pruned ones, and the rest need a new full layer."""
    for step_now in range(step, step + 4):
        store.commit({"user": rows([step_now], step_now)}, step=step_now)
    store.compact(step=step + 2)
    store.prune(keep_last=2)


def test_a_mirror_follows_saves_prunes_and_an_upgrade_and_takes_only_what_is_new(
    url, disk, each_format
):
    (store, _), mirror, shown = small_store(url), DeltaStore(disk.url), []
    assert store.copy(mirror, progress=lambda *pair: shown.append(pair)).number == 3
    assert shown[-1][0] == shown[-1][1] > 0
    assert {f"store/{path}": data for path, data in files(url).items()} == disk.objects
    store.upgrade()
    store.tag("old", 2)
    move_on(store)
    disk.log.clear()
    store.copy(mirror)
    assert everything(mirror) == everything(store) and mirror.verify().ok
    layers = {
        path.split("/")[1].partition("-")[0] for path in disk.paths("put") if "layers" in path
    }
    assert layers == {"6", "7"}
    assert {path.split("/")[2] for path in disk.objects if "layers" in path} == {
        path.name for path in url.glob("layers/*")
    }
    disk.log.clear()
    store.copy(mirror)
    assert not [path for path in disk.paths("put") if "layers" in path]


def save_on_ranks(url):
    job = Job()
    with job.attach(url) as checkpointer:
        checkpointer.save(0)
    return job.state()


def test_to_s3_and_back_with_the_indexes_of_two_ranks(url, tmp_path, s3_server, capsys):
    state, remote = on_ranks(2, save_on_ranks, url)[0], s3_server.url()
    DeltaStore(url).copy(DeltaStore(remote, storage_options=s3_server.options))
    DeltaStore(remote, storage_options=s3_server.options).copy(tmp_path / "back")
    assert files(tmp_path / "back") == files(url)
    assert main(["copy", str(tmp_path / "back"), str(tmp_path / "again")]) == 0
    assert_same(restored(Job, tmp_path / "again"), state)


@pytest.mark.parametrize("first", [True, False], ids=["a new mirror", "an update"])
def test_a_copy_that_dies_at_any_operation_leaves_a_sound_mirror(url, first):
    store, expected = small_store(url, chunk_bytes=4096)
    with Disk() as start:
        if not first:
            store.copy(start.url)
    store.tag("old", 2)
    move_on(store)
    expected |= {number: contents(store, number) for number in (6, 7)}
    for position in itertools.count():
        with Disk() as disk:
            disk.objects |= start.objects
            count, mirror = itertools.count(), DeltaStore(disk.url)

            def die(operation, path):
                if operation not in ("get", "list") and next(count) >= position:
                    raise PermissionError("killed")

            disk.before = die
            with contextlib.suppress(DeltaStoreError):
                store.copy(disk.url)
            disk.heal()
            with contextlib.suppress(NoStoreError):
                for version in mirror.versions():
                    assert contents(mirror, version.number) == expected[version.number]
                assert mirror.verify().ok and (first or mirror.versions())
            if "store/copying.json" in disk.objects:
                for write in (lambda: mirror.commit({}, step=0), mirror.prune):
                    with pytest.raises(ConflictError, match="has not finished"):
                        write()
            store.copy(disk.url)
            assert everything(mirror) == everything(store) and mirror.verify().ok
            if next(count) <= position:
                break
    assert position > 15


def test_the_source_may_be_saved_to_compacted_and_pruned_at_any_moment():
    for position in itertools.count(0, 2):
        with Disk() as source, Disk() as target:
            (store, expected), count = small_store(source.url, 4096), itertools.count()

            def hook(operation, path):
                if next(count) == position:
                    source.heal()
                    move_on(store)
                    expected.update({number: contents(store, number) for number in (6, 7)})

            source.before = hook
            DeltaStore(source.url).copy(target.url)
            mirror = DeltaStore(target.url)
            assert mirror.verify().ok and mirror.versions()
            assert all(contents(mirror, v.number) == expected[v.number] for v in mirror.versions())
            if next(count) <= position:
                break


@pytest.mark.parametrize(
    "write",
    [
        lambda mirror: mirror.commit({}, step=9),
        lambda mirror: mirror.tag("mine", 1),
        lambda mirror: mirror.prune(keep_last=1),
        lambda mirror: mirror.rollback(1),
    ],
)
def test_a_mirror_that_was_written_to_is_refused_untouched(url, tmp_path, write):
    (store, _), path = small_store(url), tmp_path / "mirror"
    store.copy(path)
    write(DeltaStore(path))
    store.commit({}, step=30)
    before = files(path)
    with pytest.raises(ConflictError, match="since it was a mirror"):
        store.copy(path)
    assert files(path) == before


def test_a_mirror_may_be_compacted(url, tmp_path):
    (store, _), mirror = small_store(url), DeltaStore(tmp_path / "mirror")
    store.copy(mirror)
    for each in (mirror, store):
        each.compact()
    store.commit({}, step=30)
    store.prune(keep_last=1)
    store.copy(mirror)
    assert everything(mirror) == everything(store) and mirror.verify().ok


def test_a_destination_that_holds_anything_else_is_refused(url, tmp_path):
    (store, _), other = small_store(url), tmp_path / "other"
    small_store(other)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/a.txt").write_text("mine")
    before = files(tmp_path)
    refusals = {other: ConflictError, tmp_path / "notes": NoStoreError}
    for place, error in (refusals | dict.fromkeys([url, url / "in"], InvalidInputError)).items():
        for version in (None, 1):
            with pytest.raises(error):
                store.copy(place, version=version)
    assert files(tmp_path) == before


def test_damage_is_not_copied_into_a_version(url, tmp_path):
    (store, _), path = small_store(url), tmp_path / "mirror"
    spoil(url, "layers/2-*/user/weight/c.*")
    with pytest.raises(DamagedStoreError, match=f"in {url}"):
        store.copy(path)
    assert DeltaStore(path).versions() == []
    spoil(url, "layers/2-*/user/weight/c.*")
    store.copy(path)
    assert files(path) == files(url)


def test_a_fork_is_a_new_store_that_trains_on(url, tmp_path):
    job, fork = Job(), tmp_path / "fork"
    with job.attach(url) as checkpointer:
        states = train_and_save_at(job, checkpointer, range(3))
    version = DeltaStore(url).copy(fork, version=2)
    assert (version.number, version.step) == (1, 1)
    with job.attach(fork) as checkpointer:
        checkpointer.restore()
        assert_same(train_and_save_at(job, checkpointer, [2]), states[2:])
    assert len(DeltaStore(url).versions()) == 3
