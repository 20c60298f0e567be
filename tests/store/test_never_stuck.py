"""A cut upload, a damaged head, a full disk or a stale NFS cache does not stop a store."""

import contextlib
import socket
import threading

import pytest

from deltastore import DeltaStore, Follower, Publisher, StorageError
from tests.support.plain import Job, Net, restored
from tests.support.states import assert_same
from tests.support.stores import contents, rows, small_store


@contextlib.contextmanager
def cutting_proxy(port, fragment):
    """Passes requests on to a loopback port, but drops the first PUT of `fragment` halfway."""
    listener, cuts = socket.create_server(("127.0.0.1", 0)), []

    def pump(source, target):
        cutting = False
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                cutting |= not cuts and data.startswith(b"PUT") and fragment in data[:200]
                if cutting and not data.endswith(b"\r\n\r\n"):
                    cuts.append(target.sendall(data[:-20]))
                    break
                target.sendall(data)
        for each in (source, target):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=pump, args=pair, daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    with listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", cuts
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("fragment", [b"versions/", b"head.json"])
def test_an_upload_that_is_cut_leaves_nothing_behind(s3_server, fragment):
    url, options = s3_server.url(), s3_server.options
    store, _ = small_store(url, storage_options=options)
    with cutting_proxy(int(options["endpoint_url"].rpartition(":")[2]), fragment) as (proxy, cuts):
        writer = DeltaStore(url, storage_options=options | {"endpoint_url": proxy})
        assert writer.commit({"user": rows([1])}, step=30).number == 4
    assert cuts and store.verify().ok


@pytest.mark.parametrize("damage", [b"", b"{", b'{"number": 1}'])
def test_a_damaged_head_draws_a_warning_and_the_next_commit_mends_it(url, caplog, damage):
    _, expected = small_store(url)
    (url / "head.json").write_bytes(damage)
    store = DeltaStore(url)
    assert contents(store) == expected[3] and "head.json" in caplog.text
    assert [problem.path for problem in store.verify().problems] == ["head.json"]
    assert store.commit({}, step=30).number == 4
    assert store.verify().ok


def test_a_damaged_list_of_pruned_versions_is_mended_by_the_next_prune(url, caplog):
    store, expected = small_store(url)
    store.compact()
    store.prune(keep_last=1)
    min((url / "expired").iterdir()).write_bytes(b"")
    assert [contents(store, v.number) for v in store.versions()] == [expected[3]]
    assert "The next prune mends it" in caplog.text and not store.verify().ok
    store.prune(keep_last=1)
    assert store.verify().ok


def test_a_prune_frees_a_full_disk(disk):
    def used():
        return sum(map(len, disk.objects.copy().values()))

    def refuse_if_full(operation, _):
        if operation in ("put", "create") and used() >= quota:
            raise OSError(28, "No space left on device")

    job = Job()
    with job.attach(disk.url) as checkpointer:
        for step in range(3):
            job.train(step)
            checkpointer.save(step, full=True).result()
        quota, disk.before = used(), refuse_if_full
        with pytest.raises(StorageError, match="deltastore prune"):
            checkpointer.save(3)
            checkpointer.wait()
        assert DeltaStore(disk.url).prune(keep_last=1).dropped == [1, 2]
        assert used() < quota / 2
        checkpointer.save(3)
    assert [version.step for version in DeltaStore(disk.url).versions()] == [2, 3]
    assert DeltaStore(disk.url).verify().ok
    assert_same(job.state(), restored(Job, disk.url))


def test_a_follower_catches_up_although_nfs_remembers_an_absent_name(disk):
    absent = set()

    def remember(operation, path):
        if operation == "list":
            absent.clear()
        elif operation == "get" and (path in absent or f"store/{path}" not in disk.objects):
            absent.add(path)
            raise FileNotFoundError(path)

    job, follower = Job(), Follower(model := Net(), disk.url)
    with job.attach(disk.url) as checkpointer:
        for step in range(3):
            job.train(step)
            disk.heal()
            checkpointer.save(step).result()
            disk.before = remember
            assert follower.refresh().step == step
    assert_same(model.state_dict(), job.model.state_dict())


@pytest.mark.parametrize(("rows", "warnings"), [(500, 0), (700, 1)])
def test_a_publisher_of_another_model_is_warned(url, caplog, rows, warnings):
    for model in (Net(), Net(rows)):
        with Publisher(model, url, track="compare") as publisher:
            publisher.publish(0)
    assert caplog.text.count("changes in ['items.weight']") == warnings
    assert len(caplog.messages) == warnings
