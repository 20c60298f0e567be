"""A package's `__init__.py` lists what other packages use of it: no less, and no more.

The order of the packages is checked by `make lint`.
"""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]
FILES = {
    ".".join(p.relative_to(ROOT).with_suffix("").parts): p for p in ROOT.glob("deltastore/**/*.py")
}
IMPORTS = [
    (module, node.module, alias.name)
    for module, path in FILES.items()
    for node in ast.walk(ast.parse(path.read_text()))
    if isinstance(node, ast.ImportFrom) and node.module.startswith("deltastore.")
    for alias in node.names
]
PUBLIC = (
    "deltastore.__init__",
    "deltastore.cli.__init__",
    "deltastore.lightning.__init__",
    "deltastore.transformers.__init__",
)


def test_no_package_reaches_into_another():
    reaching = [
        (importer, source)
        for importer, source, _ in IMPORTS
        if source in FILES and importer not in PUBLIC
        if not importer.startswith(source.rpartition(".")[0] + ".")
    ]
    assert len(IMPORTS) > 1000 and reaching == []


def test_a_package_lists_only_what_others_use():
    used = {(source, name) for _, source, name in IMPORTS}
    listed = {
        (importer.removesuffix(".__init__"), name)
        for importer, _, name in IMPORTS
        if importer.endswith(".__init__") and importer not in PUBLIC
    }
    assert listed - used == {("deltastore.tables.torchrec", "import_torchrec")}  # Imported lazily.
