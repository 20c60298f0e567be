import subprocess
import sys

import pytest
import s3fs

from deltastore import DeltaStore, StorageError
from deltastore.storage.drivers import check_release
from deltastore.storage.folder import Folder

FIX = "Run: pip install --upgrade 's3fs>=2025.3'"


def test_a_missing_backend_names_its_command():
    code = "import sys; sys.modules['s3fs'] = None; import deltastore.__main__"
    command = [sys.executable, "-c", code, "log", "s3://bucket/run"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr.strip().endswith(FIX)) == (1, True), done.stderr


def test_a_backend_too_old_for_exclusive_writes_is_refused(monkeypatch, s3_server):
    monkeypatch.setattr(s3fs, "__version__", "2024.10.0")
    with pytest.raises(StorageError, match=f"s3fs 2024.10.0 is too old.*{FIX}"):
        DeltaStore(s3_server.url(), storage_options=s3_server.options).versions()


def test_an_adlfs_that_cannot_delete_is_refused(monkeypatch):
    monkeypatch.setattr(adlfs := pytest.importorskip("adlfs"), "__version__", "2025.8.0")
    with pytest.raises(ImportError, match=r"adlfs 2025\.8\.0 is too old"):
        check_release(adlfs.AzureBlobFileSystem)


def test_removing_a_prefix_spares_an_object_that_came_after_the_listing(monkeypatch, s3_server):
    async def before_it_came(*_, **__):
        return []

    folder = Folder(s3_server.url(), s3_server.options)
    folder.put("layer/late", b"rows")
    with monkeypatch.context() as patch:
        patch.setattr(s3fs.S3FileSystem, "_lsdir", before_it_came)
        folder.remove("layer")
    assert folder.sizes() == {"layer/late": 4}
