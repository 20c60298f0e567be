import subprocess
import sys

import pytest

from deltastore import UnsupportedError
from deltastore.tables.torchrec import releases
from tests.support.recommender import Job


@pytest.fixture
def installed(monkeypatch):
    versions = {"torch": "2.13.0+cpu", "torchrec": "1.8.0", "fbgemm-gpu-cpu": "1.8.0"}
    monkeypatch.setattr(releases, "_version", lambda name: versions.get(name, ""))
    releases.check_releases.cache_clear()
    yield versions
    releases.check_releases.cache_clear()


@pytest.mark.parametrize("torchrec", ["1.8.0", "0.0.0+local", "2026.12.1"])
def test_a_matching_set_or_a_build_from_source_passes_in_silence(installed, caplog, torchrec):
    installed["torchrec"] = torchrec
    releases.check_releases()
    assert caplog.messages == []


def test_a_mixed_set_is_named_once(installed, caplog, one_rank, url):
    installed["torch"] = "2.14.1"
    with Job().attach(url) as checkpointer:
        checkpointer.save(0)
    (message,) = [message for message in caplog.messages if "one set" in message]
    assert "torch 2.14.1, torchrec 1.8.0, fbgemm-gpu-cpu 1.8.0. See docs/install.md" in message


def test_an_old_torchrec_is_refused(installed, one_rank, url):
    installed["torchrec"] = "1.1.0"
    with pytest.raises(UnsupportedError, match=r"older than 1.4.*torchrec 1.1.0.*install.md"):
        Job().attach(url)


def test_trackers_need_a_later_torchrec_than_the_rest(installed):
    installed.update({"torch": "2.9.1", "torchrec": "1.4.0", "fbgemm-gpu-cpu": "1.4.2"})
    releases.check_releases()
    with pytest.raises(ImportError, match=r"1.5 or later.*torchrec 1.4.0.*install.md"):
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
def test_a_missing_package_leads_to_the_install_page(package):
    done = subprocess.run([sys.executable, "-c", WITHOUT, package], capture_output=True, text=True)
    assert done.stdout.startswith("True TorchRec cannot be imported"), done.stderr
    assert "Installed: torch 2." in done.stdout
    assert "docs/install.md" in done.stdout
