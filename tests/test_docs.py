import ast
import re
from pathlib import Path

import pytest

import deltastore
from tests.support.manual import blocks, examples, run_page

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(examples(page.read_text()))], ids=lambda page: page.name
)
def test_the_examples_run_and_run_again_and_so_do_their_commands(page, tmp_path):
    run_page(page.read_text(), tmp_path)


def test_no_block_is_left_out_of_that():
    for text in (page.read_text() for page in PAGES):
        lines = {line for block in blocks(text, "sh") for line in block.splitlines()}
        assert all(e.startswith(("make ", "pip install ")) for e in lines - {*examples(text)[1]})
        assert set(re.findall(r"^```(\w+)", text, re.MULTILINE)) <= {"python", "sh", "text"}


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
