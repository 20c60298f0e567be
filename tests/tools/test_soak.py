import os
import subprocess
import sys
from pathlib import Path

import pytest

SOAK = Path(__file__).parents[2] / "tools/soak.py"


@pytest.mark.parametrize("where", ["local", pytest.param("s3", marks=pytest.mark.long)])
def test_a_short_soak(where, tmp_path, request):
    url, faults, keys = tmp_path / "soak", 27, {"TMPDIR": str(tmp_path)}
    if where == "s3":
        server = request.getfixturevalue("s3_server")
        url, faults, keys = server.url(), 8, keys | server.environment
    command = [sys.executable, SOAK, url, "--faults", str(faults), "--per-store", "9"]
    result = subprocess.run(command, env=os.environ | keys, capture_output=True, text=True)
    assert f"{faults} faults, and nothing was wrong" in result.stdout, result.stdout + result.stderr
