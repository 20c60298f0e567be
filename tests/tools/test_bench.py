import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

import deltastore
from tests.support.needs import needs_torchrec

TOOLS = Path(__file__).parents[2] / "tools"


@needs_torchrec("1.5", "its own tracker is a peer")
@pytest.mark.parametrize(
    ("part", "title", "picture"),
    [
        pytest.param("criteo", "Stall of a delta save", "against-dcp.png", marks=pytest.mark.long),
        ("scan table growth ranks gpu", "ten times the rows", "performance.png"),
        pytest.param("history serving", "Default maintenance", "", marks=pytest.mark.long),
        pytest.param("s3", "S3 on loopback", "", marks=pytest.mark.long),
    ],
)
def test_the_benchmark_runs_at_a_tiny_size(tmp_path, part, title, picture):
    command = [sys.executable, "-m", "bench", "--smoke", "--plots", tmp_path]
    command += [f"--only={name}" for name in part.split()]
    environment = os.environ | {"PYTHONPATH": str(TOOLS)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert title in done.stdout
    assert "".join(path.name for path in tmp_path.iterdir()) == picture


def test_the_tools_use_public_names_only():
    used = set()
    for path in set(TOOLS.rglob("*.py")) - {TOOLS / "bench/ranks.py"}:  # That one plays our part.
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                used |= {f"{node.module}.{alias.name}" for alias in node.names}
            elif isinstance(node, ast.Import):
                used |= {alias.name for alias in node.names}
            elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                used.add(f"{node.value.id}.{node.attr}")
    ours = {name.removeprefix("deltastore.") for name in used if name.startswith("deltastore.")}
    timed = {"trackers.Scan", "storage.codecs", "storage.parallel.CORES"}  # Each by itself.
    assert ours and ours - timed <= set(deltastore.__all__)
