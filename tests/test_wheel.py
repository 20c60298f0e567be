import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
JOB = """
import sys, torch, deltastore
model = torch.nn.Embedding(1000, 16)
with deltastore.Checkpointer(model, "store") as checkpointer:
    checkpointer.save(0)
    model.weight.data[7] = 0
    assert checkpointer.save(1).result().rows == 1
assert deltastore.__file__.startswith(sys.argv[1]) and "llvmlite.binding" in sys.modules
"""


def test_the_wheel_is_whole_and_needs_no_compiler_and_no_cache(tmp_path):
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

    (home := tmp_path / "home").mkdir()
    before = files(site)
    bare = {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": "1", "HOME": str(home), "PATH": ""}
    subprocess.run([sys.executable, "-c", JOB, site], env=bare, cwd=tmp_path, check=True)
    assert files(site) == before and not any(home.iterdir())
