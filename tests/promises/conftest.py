import tarfile
from pathlib import Path

import pytest
import torch


@pytest.fixture
def unpack(tmp_path):
    """Makes a copy of the stores that a format was released with."""

    def unpack(number):
        with tarfile.open(Path(__file__).with_name(f"format-{number}.tar.xz")) as archive:
            archive.extractall(tmp_path / f"format-{number}", filter="data")
        return tmp_path / f"format-{number}"

    return unpack


@pytest.fixture(params=[1, 2, 3], ids=["format1", "format2", "format3"])
def golden(unpack, request):
    return unpack(request.param)


@pytest.fixture
def expected(golden):
    return torch.load(golden / "expected.pt")
