"""No crash, at any instant, loses or falsifies a version that was acknowledged."""

import contextlib
import itertools
import os
import random
import shutil
import threading
import time
from pathlib import Path

import pytest

from deltastore import DeltaStore, DeltaStoreError, NoStoreError, NotFoundError
from tests.support.plain import Job, restored
from tests.support.processes import context
from tests.support.states import assert_same
from tests.support.stores import applied, as_dict, contents, files, rows, small_store


class PowerCut:
    """Lets so many changes to a local folder through, and remembers which were synced."""

    def __init__(self, root, patch, allowed):
        self.root, self.left, self.lock = root, allowed, threading.Lock()
        self.data, self.names, self.held = {}, {}, []
        for path in [root, *root.rglob("*")]:
            self.sync(path)
        for name in ("fsync", "link", "replace", "rename", "unlink", "rmdir", "mkdir"):
            patch.setattr(os, name, self.guard(name, getattr(os, name)))

    def guard(self, name, real):
        def operation(*arguments, **options):
            with self.lock:
                self.left -= 1
                if self.left < 0:
                    raise OSError(5, "the power is off")
                if name == "fsync":
                    return self.sync(Path(os.readlink(f"/proc/self/fd/{arguments[0]}")))
                return real(*arguments, **options)

        return operation

    def sync(self, path):
        self.held.append(os.open(path, os.O_RDONLY))  # So that no inode number is used again.
        if path.is_dir():
            self.names[path.stat().st_ino] = {
                entry.name: entry.inode() for entry in os.scandir(path)
            }
        else:
            self.data[path.stat().st_ino] = path.read_bytes()

    def survivors(self, target, deletions):
        """Writes out only what was synced. Unsynced `deletions` may have reached the disk."""

        def write(inode, original, path):
            if deletions and not original.exists():
                return
            if inode in self.names or original.is_dir():
                path.mkdir()
                for name, child in self.names.get(inode, {}).items():
                    write(child, original / name, path / name)
            else:
                path.write_bytes(self.data.get(inode, b""))

        write(self.root.stat().st_ino, self.root, target)
        return target


@pytest.mark.parametrize("action", ["tag", "drop", "rollback", "copy"])
def test_a_power_cut_during_the_commands_of_a_stores_life(tmp_path, monkeypatch, action):
    original = tmp_path / "original"
    source, expected = small_store(tmp_path / "source", chunk_bytes=4096)
    source.copy(original)
    source.commit({}, step=30)
    source.commit({}, step=40)
    source.tag("a", 1)
    source.compact()
    source.prune(keep_last=1)
    expected |= {4: expected[1], 5: expected[3]}
    for allowed in itertools.count():
        url, done = shutil.copytree(original, tmp_path / f"run{allowed}"), False
        store = DeltaStore(url)
        with monkeypatch.context() as patch, contextlib.suppress(DeltaStoreError):
            cut = PowerCut(url, patch, allowed)
            {
                "tag": lambda: store.tag("a", 1),
                "drop": lambda: store.drop(2),
                "rollback": lambda: store.rollback(1),
                "copy": lambda: source.copy(url),
            }[action]()
            done = True
        for deletions in (False, True):
            image = DeltaStore(cut.survivors(tmp_path / f"{deletions}{allowed}", deletions))
            assert image.verify().ok, allowed
            numbers = [version.number for version in image.versions()]
            assert all(contents(image, number) == expected[number] for number in numbers)
            if done:
                wanted = {"drop": [1, 3], "rollback": [1, 2, 3, 4], "copy": [1, 5]}
                assert numbers == wanted.get(action, [1, 2, 3])
                assert bool(image.tags()) == (action in ("tag", "copy"))
        for descriptor in cut.held:
            os.close(descriptor)
        if cut.left >= 0:
            break
    assert done and allowed > 5


@pytest.mark.parametrize("action", ["save", "compact", "prune"])
def test_a_power_cut_at_each_operation_in_turn(tmp_path, monkeypatch, action, each_format):
    original, job, expected = tmp_path / "original", Job(), {}
    with job.attach(original) as checkpointer:
        for step in range(3):
            job.train(step)
            checkpointer.save(step)
            expected[step + 1] = job.state()
    DeltaStore(original).compact(version=2)
    checked = []  # Many cuts leave the same on the disk.
    for allowed in itertools.count():
        url, done = shutil.copytree(original, tmp_path / f"run{allowed}"), False
        checkpointer = job.attach(url)
        checkpointer.restore()
        job.train(3)
        expected[4] = job.state()
        with monkeypatch.context() as patch, contextlib.suppress(DeltaStoreError):
            cut = PowerCut(url, patch, allowed)
            with checkpointer:
                {
                    "save": lambda: checkpointer.save(3),
                    "compact": DeltaStore(url).compact,
                    "prune": lambda: DeltaStore(url).prune(keep_last=1),
                }[action]()
            done = True
        for image in (
            url,
            cut.survivors(tmp_path / f"a{allowed}", False),
            cut.survivors(tmp_path / f"b{allowed}", True),
        ):
            if (outcome := (done, files(image))) in checked:
                continue
            checked.append(outcome)
            report = DeltaStore(image).verify()
            assert report.ok, (allowed, report)
            assert set(report.restorable) >= ({3} if action == "prune" else {1, 2, 3})
            assert not (done and action == "save") or report.newest_restorable == 4
            assert_same(restored(Job, image), expected[report.newest_restorable])
        for descriptor in cut.held:
            os.close(descriptor)
        if cut.left >= 0:
            break
    assert done
    assert allowed > 10


def test_prune_sweeps_a_lost_compaction_that_is_still_writing(url, monkeypatch):
    store = DeltaStore(url)
    for step in (1, 2):
        store.commit(change_at(step), step=step)
    store.compact()
    (loser := url / "layers/2-full-0123456789abcdef").mkdir()
    late, rmdir = ["chunk"], os.rmdir

    def write_first(path, **options):
        if late and str(path) == str(loser):
            (loser / late.pop()).touch()
        rmdir(path, **options)

    monkeypatch.setattr(os, "rmdir", write_first)
    store.prune(keep_last=2)
    assert not late and not loser.exists()
    assert store.verify().ok


def change_at(number):
    choose = random.Random(number)
    ids = choose.sample(range(60), 10)
    return {"t": rows(ids[:7], number, ids[7:])}


def write_for_ever(url, acknowledged):
    store = DeltaStore(url, chunk_bytes=64)
    try:
        number = max([version.number for version in store.versions()], default=0)
    except NoStoreError:
        number = 0
    for step in itertools.count(number + 1):
        acknowledged.value = store.commit(change_at(step), step=step).number


def maintain_for_ever(url, rounds):
    while True:
        with contextlib.suppress(NotFoundError):
            DeltaStore(url).compact()
        DeltaStore(url).prune(keep_last=3)
        rounds.value += 1


def expected_at(number):
    tables = {}
    for step in range(1, number + 1):
        tables = applied(tables, change_at(step))
    return tables


def read_for_ever(url, reads):
    store = DeltaStore(url)
    while True:
        number = store.versions()[-1].number
        with contextlib.suppress(NotFoundError):
            assert as_dict(store.read("t", version=number)) == expected_at(number)["t"]
            reads.value += 1


def test_a_writer_maintainers_and_a_reader_under_random_sigkill(url, each_format):
    DeltaStore(url).commit(change_at(1), step=1)
    roles = [write_for_ever, maintain_for_ever, maintain_for_ever, read_for_ever]
    counters = [context.RawValue("i", 0) for _ in roles]

    def start(at):
        (process := context.Process(target=roles[at], args=(url, counters[at]))).start()
        return process

    processes, choose = [start(at) for at in range(len(roles))], random.Random(0)
    try:
        for kills in range(400):
            time.sleep(choose.uniform(0.05, 0.3))
            assert all(process.is_alive() for process in processes)
            if kills >= 25 and min(counter.value for counter in counters) >= 5:
                break
            processes[at := choose.randrange(len(roles))].kill()
            processes[at].join()
            processes[at] = start(at)
    finally:
        for process in processes:
            process.kill()
            process.join()
    store = DeltaStore(url)
    assert min(counter.value for counter in counters) >= 5
    assert store.versions()[-1].number >= counters[0].value
    assert store.verify().ok
    assert all(contents(store, v.number) == expected_at(v.number) for v in store.versions())
    store.commit({}, step=0)
    store.compact()
    store.prune(keep_last=1)
    assert len(list(url.glob("layers/*"))) == 2
