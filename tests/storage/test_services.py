"""Services that differ from plain S3. What cannot run here is a stand-in for the driver's call."""

import pytest

from deltastore import DeltaStore, UnsupportedError
from deltastore.storage import Folder, remote
from deltastore.storage.failures import explain
from tests.support.faults import FaultyFileSystem
from tests.support.stores import contents, small_store


@pytest.fixture
def no_delays(monkeypatch):
    for module in ("deltastore.storage.folder", "deltastore.interop.formats"):
        monkeypatch.setattr(f"{module}.RETRY_DELAYS", (0, 0))


def drop_connections(disk, operation, fragment, count):
    left = [count]

    def drop(seen, path):
        if seen == operation and fragment in path and left[0]:
            left[0] -= 1
            raise EOFError("closed while sending hunter2-secret")

    disk.before = drop


@pytest.mark.parametrize("name", ["out.safetensors", "out.pt"])
def test_a_dropped_connection_in_an_export_or_an_import(tmp_path, url, disk, cli, no_delays, name):
    _, expected = small_store(url)
    out, secret = f"{disk.url}/{name}", ("--storage-option", "secret=hunter2-secret")
    drop_connections(disk, "put", ".tmp-", 99)
    message = cli("restore", url, out, *secret, code=1)
    assert "Cannot write" in message and "hunter2" not in message
    drop_connections(disk, "put", ".tmp-", 2)
    cli("restore", url, out)
    drop_connections(disk, "get", name, 99)
    message = cli("import", out, tmp_path / "new", *secret, code=1)
    assert "Cannot read" in message and "hunter2" not in message
    drop_connections(disk, "get", name, 2)
    cli("import", out, tmp_path / "new")
    assert DeltaStore(tmp_path / "new").read("user").ids.tolist() == sorted(expected[3]["user"])


def test_a_server_that_refuses_content_md5_gets_another_checksum(s3_server, monkeypatch):
    from botocore.exceptions import ClientError
    from s3fs import S3FileSystem

    call, checksums = S3FileSystem._call_s3, []

    async def as_a_directory_bucket(self, method, *arguments, **options):
        if "ContentMD5" in options:
            answer = {
                "Error": {"Code": "NotImplemented"},
                "ResponseMetadata": {"HTTPStatusCode": 501},
            }
            raise OSError(38, "Not implemented") from ClientError(answer, method)
        if options.get("Key", "").endswith("01.json") and method == "put_object":
            checksums.append(options["ChecksumSHA256"])
        return await call(self, method, *arguments, **options)

    monkeypatch.setattr(S3FileSystem, "_call_s3", as_a_directory_bucket)
    store, expected = small_store(s3_server.url(), storage_options=s3_server.options)
    assert checksums and contents(store) == expected[3]


def test_a_huge_file_takes_fewer_parts_than_s3_allows(s3_server, monkeypatch):
    from s3fs import S3FileSystem

    copy, blocks = S3FileSystem._copy_managed, []
    monkeypatch.setattr("s3fs.core.MANAGED_COPY_THRESHOLD", 0)
    monkeypatch.setattr(remote, "_MOST_PARTS", 2)
    monkeypatch.setattr(remote, "_PART_BYTES", 5 << 20)
    monkeypatch.setattr(
        S3FileSystem, "_copy_managed", lambda *a, **k: blocks.append(k["block"]) or copy(*a, **k)
    )
    place = Folder(s3_server.url(), s3_server.options)
    with place.open("a", "wb") as file:
        file.write(bytes(12 << 20))
        with monkeypatch.context() as patch:
            parts = written = 0
            while written < 5 << 40:
                patch.setattr(file.file, "loc", written)
                file.write(b"")
                parts, written = parts + 1, written + file.file.blocksize
    assert parts < 10_000
    place.move("a", "b")
    assert blocks == [6 << 20] and place.sizes() == {"b": 12 << 20}


@pytest.fixture
def gcs_bucket(monkeypatch):
    """Says what kind it is, as gcsfs would."""
    from fsspec.asyn import get_loop

    def make(kind):
        async def yes(self, bucket):
            return True

        gcsfs = pytest.importorskip("gcsfs")
        assert hasattr(gcsfs.GCSFileSystem, kind)
        monkeypatch.setattr(FaultyFileSystem, kind, yes, raising=False)
        monkeypatch.setattr(FaultyFileSystem, "loop", get_loop(), raising=False)

    return make


def test_a_zonal_gcs_bucket_is_refused(disk, gcs_bucket):
    gcs_bucket("_is_zonal_bucket")
    with pytest.raises(UnsupportedError, match="zonal"):
        small_store(disk.url)
    assert not disk.objects


def test_real_folders_in_a_gcs_bucket_go_with_their_layer(disk, gcs_bucket, monkeypatch):
    gcs_bucket("_is_bucket_hns_enabled")
    find, removed = FaultyFileSystem.find, []

    def with_folders(self, path, detail=True, withdirs=False):
        folders = {f"{path}{below}": {"type": "directory"} for below in ("", "/t") if withdirs}
        return find(self, path) | folders

    monkeypatch.setattr(FaultyFileSystem, "find", with_folders)
    monkeypatch.setattr(
        FaultyFileSystem, "rmdir", lambda _, path: removed.append(path), raising=False
    )
    Folder(disk.url).remove("layers/1")
    assert [path.partition("store/")[2] for path in removed] == ["layers/1/t", "layers/1"]


def test_a_secret_of_one_letter_leaves_the_error_readable():
    message = explain(OSError("Access denied for key=e"), "s3://bucket", {"secret": "e"})
    assert "Access denied for key=***" in message
