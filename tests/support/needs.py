"""Skips what an older TorchRec or torch does not have."""

from importlib import metadata
from importlib.util import find_spec

import pytest
from packaging.version import Version
from torch.utils import backend_registration


def has_torchrec(release):
    return bool(find_spec("torchrec")) and Version(metadata.version("torchrec")) >= Version(release)


def needs_torchrec(release, why):
    return pytest.mark.skipif(not has_torchrec(release), reason=f"needs TorchRec {release}: {why}")


needs_fake_device = pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="needs a torch that can register a device from Python",
)
