"""Skips what an older TorchRec does not have."""

from importlib import metadata
from importlib.util import find_spec

import pytest
from packaging.version import Version


def has_torchrec(release):
    return bool(find_spec("torchrec")) and Version(metadata.version("torchrec")) >= Version(release)


def needs_torchrec(release, why):
    return pytest.mark.skipif(not has_torchrec(release), reason=f"needs TorchRec {release}: {why}")
