import pytest

from deltastore import ConflictError, DeltaStore, StorageError
from tests.support.stores import contents, rows, small_store


def test_a_commit_whose_reply_is_lost_succeeds_once(disk):
    store, _ = small_store(disk.url)
    disk.fail("create", "versions/", ConnectionResetError(), when="after")
    assert store.commit({"user": rows([99])}, step=30).number == 4
    assert len(store.versions()) == 4


def test_a_commit_in_doubt_is_not_taken_for_a_second_writer(disk):
    store, _ = small_store(disk.url)

    def go_dark(operation, path):
        if operation == "create":
            disk.fail("get", error=PermissionError())
            raise PermissionError

    disk.after = go_dark
    with pytest.raises(StorageError):
        store.commit({"user": rows([98])}, step=30)
    disk.heal()
    assert store.commit({"user": rows([99])}, step=40).number == 5
    assert store.read("user", [98, 99]).ids.tolist() == [98, 99]


def test_a_writer_that_loses_a_commit_is_stopped_for_good(url):
    first, expected = small_store(url)
    DeltaStore(url).commit({}, step=30)
    for _ in range(2):
        with pytest.raises(ConflictError, match="Another writer"):
            first.commit({"user": rows([99])}, step=30)
    assert contents(first) == expected[3]
    assert len(list((url / "layers").iterdir())) == 4


def test_a_full_disk_says_so_and_leaves_no_debris(disk):
    store, expected = small_store(disk.url)
    before = dict(disk.objects)
    disk.fail("put", ".zip")
    with pytest.raises(StorageError, match=r"No space left.*Free some space"):
        store.commit({"user": rows([99])}, step=30)
    assert disk.objects == before
    disk.heal()
    assert store.commit({}, step=30).number == 4
    assert contents(store) == expected[3]


def test_readers_look_past_a_head_that_could_not_be_written(disk, caplog):
    store, _ = small_store(disk.url)
    disk.fail("put", "head.json")
    store.commit({}, step=30)
    store.commit({}, step=40)
    assert [version.step for version in DeltaStore(disk.url).versions()][-2:] == [30, 40]
    assert "is saved, but" in caplog.text
