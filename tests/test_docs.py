import re
import subprocess
import sys
from pathlib import Path

import pytest

import deltastore
from tests.support.needs import needs_torchrec

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_the_examples_run_and_run_again(page, tmp_path):
    code = "\n".join(examples(page))
    subprocess.run([sys.executable, "-c", f"{code}\n{code}"], cwd=tmp_path, check=True)
    assert all(deltastore.DeltaStore(url).verify().ok for url in (tmp_path / "runs").iterdir())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@needs_torchrec("1.5", "TrackerStore needs it")
def test_the_api_page_names_every_export():
    text = (ROOT / "docs/api.md").read_text()
    assert [name for name in deltastore.__all__ if f"`{name}" not in text] == []
    assert all(getattr(deltastore, name).__doc__ for name in deltastore.__all__)
