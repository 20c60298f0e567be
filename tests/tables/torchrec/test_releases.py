import subprocess
import sys

import pytest
import torch

from deltastore import UnsupportedError
from deltastore.tables.torchrec import releases
from tests.support.recommender import Job


@pytest.fixture
def installed(monkeypatch):
    versions = {"torch": "2.13.0+cpu", "torchrec": "1.8.0", "fbgemm-gpu-cpu": "1.8.0"}
    monkeypatch.setattr(releases, "_version", lambda name: versions.get(name, ""))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    releases.check_releases.cache_clear()
    yield versions
    releases.check_releases.cache_clear()


@pytest.mark.parametrize("torchrec", ["1.8.0", "0.0.0+local", "2026.12.1"])
def test_a_matching_set_or_a_build_from_source_passes_in_silence(installed, caplog, torchrec):
    installed["torchrec"] = torchrec
    releases.check_releases()
    assert caplog.messages == []


def test_a_mixed_set_is_told_its_fix_once(installed, caplog, one_rank, url):
    installed["torch"] = "2.14.1"
    with Job().attach(url) as checkpointer:
        checkpointer.save(0)
    (message,) = [message for message in caplog.messages if "one set" in message]
    assert "Run: pip uninstall -y fbgemm-gpu-cpu && pip install 'torch==2.14.*'" in message
    assert message.endswith("&& pip install --no-deps 'torchrec==1.9.*'")


def test_an_old_torchrec_is_refused(installed, one_rank, url):
    installed["torchrec"] = "1.1.0"
    with pytest.raises(UnsupportedError, match=r"older than 1.4.*'torchrec==1.8.\*'"):
        Job().attach(url)


def test_trackers_need_a_later_torchrec_than_the_rest(installed):
    installed.update({"torch": "2.9.1", "torchrec": "1.4.0", "fbgemm-gpu-cpu": "1.4.2"})
    releases.import_torchrec()
    with pytest.raises(ImportError, match=r"1.5 or later.*'torch==2.13.\*'"):
        from deltastore import TrackerStore  # noqa: F401


WITHOUT = """
import sys
sys.modules[sys.argv[1]] = None
import deltastore
from deltastore import *
try:
    from deltastore import TrackerStore
except ImportError as error:
    print(isinstance(error, deltastore.DeltaStoreError), error)
"""


@pytest.mark.parametrize("package", ["torchrec", "fbgemm_gpu"])
def test_a_missing_package_names_its_command(package):
    done = subprocess.run([sys.executable, "-c", WITHOUT, package], capture_output=True, text=True)
    assert done.stdout.startswith("True TorchRec cannot be imported"), done.stderr
    assert "pip install 'torch==2." in done.stdout
