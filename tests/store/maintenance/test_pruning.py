import threading
from datetime import timedelta

import pytest
import torch

from deltastore import Checkpointer, DamagedStoreError, DeltaStore, InvalidInputError, NotFoundError
from deltastore.storage import Encoding, Folder, local
from deltastore.store.write import Draft
from deltastore.store.write.committer import Committer
from tests.support.faults import Disk
from tests.support.layers import flip
from tests.support.plain import Job, restored
from tests.support.states import assert_same
from tests.support.stores import contents, files, rows, small_store


def grow(url, steps):
    store = DeltaStore(url)
    for step in steps:
        store.commit({"t": rows([step, 0], step)}, step=step)
    return store


def paused_at(disk, operation, fragment, action):
    """Starts an action, and returns the way to finish it once it has reached that operation."""
    reached, go, results = threading.Event(), threading.Event(), []

    def pause(seen, path):
        if seen == operation and fragment in path and not reached.is_set():
            reached.set()
            go.wait()

    def run():
        try:
            results.append(action())
        except Exception as error:
            results.append(error)

    disk.before = pause
    (thread := threading.Thread(target=run, daemon=True)).start()
    assert reached.wait(20)
    return lambda: (go.set(), thread.join(), results[0])[-1]


@pytest.mark.parametrize(
    ("policy", "steps"),
    [
        ({"keep_last": 2}, [89, 99]),
        ({"keep_every": 30}, [9, 39, 69, 99]),
        ({"keep_every": 50, "keep_last": 2}, [9, 59, 89, 99]),
        ({"keep_within": timedelta(0)}, [99]),
        ({"keep_within": timedelta(hours=1), "keep_last": 1}, list(range(9, 100, 10))),
        ({}, list(range(9, 100, 10))),
    ],
)
def test_each_rule_keeps_its_versions_whole(url, policy, steps):
    store = grow(url, range(9, 100, 10))
    store.compact(version=5)
    expected, before = {v.step: contents(store, v.number) for v in store.versions()}, files(url)
    planned = store.prune(**policy, dry_run=True)
    assert files(url) == before
    assert store.prune(**policy) == planned
    assert planned.bytes == sum(
        len(data) for path, data in before.items() if not (url / path).exists()
    )
    assert {v.step: contents(store, v.number) for v in store.versions()} == {
        s: expected[s] for s in steps
    }
    assert store.verify().restorable == planned.kept
    assert store.prune(**policy).dropped == []


def test_it_says_what_a_compaction_would_free(url):
    store = grow(url, range(1, 21))
    pruned = store.prune(keep_last=2)
    assert (pruned.bytes, pruned.compact_version) == (0, 19)
    before = sum(map(len, files(url / "layers").values()))
    store.compact(version=19)
    assert store.prune().compact_version is None
    freed = before - sum(map(len, files(url / "layers").values()))
    assert freed == pytest.approx(pruned.compact_bytes, rel=0.05)
    for wish in ({"version": 3}, {"step": 3}):
        with pytest.raises(NotFoundError, match="was pruned"):
            store.read("t", **wish)


@pytest.mark.parametrize("policy", [{"keep_last": 0}, {"keep_every": 1.5}, {"keep_within": 60}])
def test_bad_rules_are_refused(url, policy):
    with pytest.raises(InvalidInputError, match=next(iter(policy))):
        grow(url, [1]).prune(**policy)


def test_a_save_in_flight_is_left_alone(disk):
    store = grow(disk.url, [1, 2])
    finish = paused_at(disk, "create", "versions/", lambda: store.commit({"t": rows([9])}, step=3))
    DeltaStore(disk.url).compact()
    DeltaStore(disk.url).prune(keep_last=1)
    assert finish().number == 3
    assert store.verify().restorable == [2, 3]


def test_a_compaction_under_way_outlives_its_version(disk):
    store = grow(disk.url, [1, 2, 3])
    finish = paused_at(disk, "create", "full/", lambda: DeltaStore(disk.url).compact(version=2))
    store.prune(keep_last=1)
    assert finish().number == 2
    assert store.prune().layers == 2
    assert store.verify().ok
    assert store.read("t").ids.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("fragment", ["zarr.json", ".zip"])
def test_a_reader_that_loses_a_layer_plans_again(disk, fragment):
    store, expected = small_store(disk.url)
    finish = paused_at(disk, "get", fragment, lambda: DeltaStore(disk.url).read("user", version=3))
    store.compact()
    assert store.prune(keep_last=1).layers == 2
    assert finish().ids.tolist() == sorted(expected[3]["user"])


def test_a_reader_of_a_pruned_version_is_told_so(disk):
    store, _ = small_store(disk.url)
    finish = paused_at(disk, "get", ".zip", lambda: DeltaStore(disk.url).read("user", version=1))
    store.compact()
    store.prune(keep_last=1)
    assert "was pruned" in str(finish())


def test_a_writer_that_has_rolled_back_loses_nothing(url):
    job = Job()
    with job.attach(url) as checkpointer:
        for step in range(4):
            job.train(step)
            checkpointer.save(step)
        checkpointer.restore(2)
        DeltaStore(url).compact()
        DeltaStore(url).prune(keep_last=1)
        job.train(7)
        checkpointer.save(2)
    assert DeltaStore(url).prune(keep_every=2).kept == [5]
    assert_same(job.state(), restored(Job, url))


def test_debris_goes_once_it_is_known_to_be_debris(url):
    store = grow(url, [1, 2])
    store.compact()
    debris = [
        f"layers/2-{'0' * 16}/t/c.0",
        f"layers/2-full-{'0' * 16}/c.0",
        f"versions/.tmp-{'0' * 32}000000000002.json",
    ]
    live = [
        f"layers/3-{'0' * 16}/c.0",
        f"layers/1-full-{'0' * 16}/c.0",
        f"versions/.tmp-{'0' * 32}000000000003.json",
        "layers/notes",
    ]
    for path in debris + live:
        (url / path).parent.mkdir(parents=True, exist_ok=True)
        (url / path).write_bytes(b"x")
    assert store.prune().bytes == 2
    assert [path for path in debris + live if (url / path).exists()] == live


def test_a_damaged_compaction_does_not_cost_the_chain_behind_it(url):
    store, expected = small_store(url)
    store.compact()
    next(url.glob("layers/3-full-*/*.zip")).unlink()
    with pytest.raises(DamagedStoreError, match=r"3-full.*\.zip"):
        store.prune(keep_last=1)
    (url / "full/000000000003.json").unlink()
    assert contents(store) == expected[3]


def requests_in_a_store_of(versions):
    with Disk() as disk:
        grow(disk.url, [1]).commit({}, step=2)
        committer = Committer(Folder(disk.url), "rows")
        committer.sync()
        for step in range(3, versions + 1):  # Only records are added: they share one empty delta.
            delta = Draft("", 3, Encoding(), {}, frozenset(), full=False)
            record = committer.next_record(committer.parent.layer, delta, step=step, extra=None)
            committer.append(record)
        DeltaStore(disk.url).compact()
        counts = []
        for action in (
            lambda s: s.tables(),
            lambda s: s.read("t"),
            lambda s: s.commit({"t": rows([5])}, step=0),
        ):
            disk.log.clear()
            action(DeltaStore(disk.url))
            counts.append(len(disk.log))
        return counts


def test_requests_do_not_grow_with_the_history():
    assert requests_in_a_store_of(10_000) == requests_in_a_store_of(10)


def test_the_newest_version_that_restores_is_never_dropped(url):
    store = grow(url, range(1, 7))
    expected = contents(store, 2)
    flip(next(url.glob("layers/3-*/*.zip")), "t/weight/c.0.0")
    with pytest.raises(InvalidInputError, match="2 is the newest that restores"):
        store.drop(1, 2)
    assert store.prune(keep_last=2, dry_run=True).kept == [2, 5, 6]
    assert store.prune(keep_last=2).kept == [2, 5, 6]
    assert contents(store, 2) == expected


def test_it_tells_of_deleted_rows_that_only_a_compaction_removes(url):
    store = DeltaStore(url, codec="none")
    secret = rows([1, 2])
    store.commit({"t": secret}, step=0)
    store.commit({"t": rows([], deleted=[2])}, step=1)

    def holds_it():
        return any(secret.columns["weight"][1].tobytes() in data for data in files(url).values())

    assert store.prune(keep_last=1).compact_version == 2 and holds_it()
    store.compact()
    assert store.prune().compact_version is None and not holds_it()


@pytest.mark.parametrize("removals", range(5))
def test_a_prune_that_is_killed_on_a_full_disk_leaves_a_store_that_verifies(
    url, monkeypatch, removals
):
    job, write, remove, done = Job(), local._write, local.LocalBackend.remove, []
    with job.attach(url, maintain=False) as checkpointer:
        for step in range(5):
            job.train(step)
            checkpointer.save(step, full=True)

    def write_if_room(path, pieces):
        if any(pieces) and len(done) < 3:
            raise OSError(28, "No space left on device")
        return write(path, pieces)

    def remove_until_killed(self, path):
        if len(done) == removals:
            raise KeyboardInterrupt
        done.append(remove(self, path))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(local, "_write", write_if_room)
        patch.setattr(local.LocalBackend, "remove", remove_until_killed)
        DeltaStore(url).prune(keep_last=1)
    assert DeltaStore(url).verify().ok
    DeltaStore(url).prune(keep_last=1)
    assert len(list(url.glob("layers/*"))) == 1 and not list(url.glob("expired-*"))
    assert DeltaStore(url).verify().restorable == [5]


def test_if_the_last_version_before_a_nan_is_damaged_the_one_before_that_stays(url):
    model = torch.nn.Embedding(9, 2)
    with Checkpointer(model, url, maintain=False) as checkpointer:
        for step, value in enumerate([1, 2, torch.nan, torch.nan]):
            model.weight.data[5] = value
            checkpointer.save(step, full=True)
    flip(*url.glob("layers/2-*/zarr.json"))
    assert DeltaStore(url).prune(keep_last=1).kept == [1, 2, 4]
