import ast
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import deltastore
from deltastore.cli import main
from tests.support.needs import has_torchrec
from tests.support.processes import context
from tests.support.s3 import free_ports

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_the_examples_run_and_run_again_and_so_do_their_commands(page, tmp_path, monkeypatch):
    for code in blocks(page, "python"):
        if named := re.match(r"# (\w+\.py)\n", code):
            (tmp_path / named[1]).write_text(code)
        elif "TrackerStore" not in code or has_torchrec("1.5"):
            for _ in range(2):
                process = context.Process(target=run, args=(code, tmp_path))
                process.start()
                process.join()
                assert process.exitcode == 0, code
    monkeypatch.chdir(tmp_path)
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("deltastore "):
            assert main(shlex.split(line)[1:]) == 0, line
        elif line.startswith("torchrun "):
            launcher = [sys.executable, "-m", "torch.distributed.run"]
            on_loopback = ["--master-addr", "127.0.0.1", "--master-port", str(free_ports(1)[0])]
            subprocess.run([*launcher, *on_loopback, *shlex.split(line)[1:]], check=True)
    stores = [path.parent for path in tmp_path.rglob("deltastore.json")]
    assert all(deltastore.DeltaStore(url).verify().ok for url in stores)


def run(code, folder):
    os.chdir(folder)
    exec(code, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists()
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


def test_the_troubleshooting_page_quotes_messages_that_exist():
    trees = [ast.parse(path.read_text()) for path in ROOT.glob("deltastore/**/*.py")]
    texts = [n.value for tree in trees for n in ast.walk(tree) if isinstance(n, ast.Constant)]
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    quotes = [quote for cell in cells for quote in re.findall("`(.*?)`", cell)]
    assert len(quotes) > 20
    assert [quote for quote in quotes if not any(quote in str(text) for text in texts)] == []


def test_the_api_page_names_every_export():
    text = (ROOT / "docs/api.md").read_text()
    assert [name for name in deltastore.__all__ if f"`{name}" not in text] == []
    assert all(getattr(deltastore, name).__doc__ for name in deltastore.__all__)
