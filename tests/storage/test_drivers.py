import subprocess
import sys

import pytest
import s3fs

from deltastore import DeltaStore, StorageError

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
