import ast
import os
import subprocess
import sys
from pathlib import Path

import deltastore

TOOLS = Path(__file__).parents[2] / "tools"


def test_every_part_of_the_benchmark_runs_at_a_tiny_size(tmp_path):
    command = [sys.executable, "-m", "bench", "--smoke", "--plot", tmp_path / "plot.png"]
    environment = os.environ | {"PYTHONPATH": str(TOOLS)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    for title in ("Stall of a delta save", "One table of", "ten times the rows", "S3 on loopback"):
        assert title in done.stdout
    assert (tmp_path / "plot.png").stat().st_size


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
    timed = {"trackers.Tracker"}  # The benchmark times the spot check, which has no switch.
    assert ours and ours - timed <= set(deltastore.__all__)
