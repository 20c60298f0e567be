import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_the_whole_package_and_its_command(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT / "deltastore", source / "deltastore", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile"]
    install = [sys.executable, "-m", "pip", "install", "-q", *offline, "--target", site, source]
    subprocess.run(install, check=True)

    def files(folder):
        return {path.relative_to(folder) for path in (folder / "deltastore").rglob("*")}

    assert files(site) == files(source)
    assert (site / "deltastore/py.typed").exists()
    printed = subprocess.check_output(
        [site / "bin/deltastore", "--version"],
        env=os.environ | {"PYTHONPATH": str(site)},
        text=True,
    )
    assert printed.startswith("deltastore 0.")
