import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

SOAK = Path(__file__).parents[2] / "tools/soak.py"


@pytest.mark.parametrize("where", ["local", "s3"])
def test_a_short_soak(where, tmp_path, request):
    url, options, keys = tmp_path, ["--kills", "30"], {}
    if where == "s3":
        server = request.getfixturevalue("s3_server")
        url, options = server.url(), ["--kills", "8", "--interval", "1"]
        keys = {f"FSSPEC_S3_{name.upper()}": value for name, value in server.options.items()}
    command = [sys.executable, SOAK, url, *options]
    printed = subprocess.check_output(command, env=os.environ | keys, text=True)
    assert int(re.search(r"All (\d+) acknowledged versions were exact", printed)[1]) > 1


@pytest.mark.parametrize("options", [[], ["--keep-last", "3"]], ids=["default", "keep_last"])
def test_a_short_soak_of_flipped_bits_nans_and_full_disks(tmp_path, options):
    command = [sys.executable, SOAK, tmp_path, "--faults", "4", *options]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "4 faults, and every resume was exact" in result.stdout, result.stderr
