import traceback
from pathlib import Path

import pytest

from deltastore import DeltaStore, InvalidInputError, StorageError
from deltastore.storage import folder
from tests.support.stores import contents, small_store


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(folder, "RETRY_DELAYS", (0, 0, 0, 0))


def test_transient_errors_are_retried(disk):
    def fail_twice(operation, path):
        if disk.log.count((operation, path)) % 3:
            raise ConnectionResetError

    disk.before = fail_twice
    store, expected = small_store(disk.url)
    disk.heal()
    assert contents(store) == expected[3]


def test_slow_failures_are_retried_only_once_the_server_has_answered(disk, monkeypatch, caplog):
    monkeypatch.setattr(folder, "SLOW_SECONDS", -1)
    store, _ = small_store(disk.url)
    disk.fail("get", error=ConnectionResetError())
    for reader, retries in ((DeltaStore(disk.url), 0), (store, 4)):
        with pytest.raises(StorageError):
            reader.versions()
        assert caplog.text.count("Retrying") == retries


def test_a_url_that_went_through_pathlib_is_not_taken_for_a_folder():
    with pytest.raises(InvalidInputError, match="starts with s3://"):
        DeltaStore(Path("s3://bucket/run"))


def test_lasting_errors_are_not_retried(disk):
    disk.fail("get", error=PermissionError("Access Denied"))
    with pytest.raises(StorageError, match="Access Denied"):
        DeltaStore(disk.url).versions()
    assert len(disk.log) == 1


def test_credentials_reach_neither_errors_nor_the_store(disk):
    secret = "-".join(["open", "sesame"])
    store, _ = small_store(disk.url, storage_options={"client_kwargs": {"secret": secret}})
    assert not any(secret.encode() in data for data in disk.objects.values())
    disk.fail("get", error=PermissionError(f"{secret} is bad: https://host/x?Signature={secret}2"))
    with pytest.raises(StorageError) as caught:
        store.versions()
    assert "sesame" not in "".join(traceback.format_exception(caught.value))
    assert "sesame" not in repr(DeltaStore(f"sftp://me:{secret}@127.0.0.1/x?token={secret}"))


def test_an_unknown_protocol_is_named():
    with pytest.raises(StorageError, match="nosuch"):
        DeltaStore("nosuch://bucket/run").versions()
