import tarfile
from pathlib import Path

import pytest
import torch


@pytest.fixture
def golden(tmp_path):
    """A copy of the stores that format 1 was released with."""
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(tmp_path / "golden", filter="data")
    return tmp_path / "golden"


@pytest.fixture
def expected(golden):
    return torch.load(golden / "expected.pt")
