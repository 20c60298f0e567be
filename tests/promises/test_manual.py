"""A program that follows the last release's manual keeps working.

The archive has that release's `README.md` and `docs/*.md`. A page whose examples are still today's
is left to `tests/test_docs.py`.
"""

import ast
import inspect
import json
import re
import tarfile
from pathlib import Path

import pytest

import deltastore
from deltastore import lightning
from deltastore.cli import build_parser, main
from tests.support.manual import examples, run_page
from tests.support.needs import needs_torchrec
from tests.support.stores import small_store

ROOT = Path(__file__).parents[2]
with tarfile.open(Path(__file__).with_name("manual-0.2.tar.xz")) as archive:
    PAGES = {m.name: archive.extractfile(m).read().decode() for m in archive if m.isfile()}
API, COMMAND_LINE = PAGES["docs/api.md"].split("## The command line")


@pytest.mark.parametrize("name", [name for name, text in PAGES.items() if examples(text)[0]])
def test_its_examples_run(name, tmp_path):
    if (ROOT / name).exists() and examples((ROOT / name).read_text()) == examples(PAGES[name]):
        pytest.skip("today's manual has the same")
    run_page(PAGES[name], tmp_path)


def public_objects():
    """Each public name, and each public member of those, as pairs of name and value."""
    found = [(name, getattr(deltastore, name)) for name in [*deltastore.__all__, "TrackerStore"]]
    found += [(name, getattr(lightning, name)) for name in lightning.__all__]
    for kind in [value for _, value in found if isinstance(value, type)]:
        found += [*vars(kind).items(), *getattr(kind, "__dataclass_fields__", {}).items()]
    return [(name, value) for name, value in found if not name.startswith("_")]


def takes(function, shown):
    """Whether it has the arguments that are shown, in their order and with their defaults."""
    parameters = dict(inspect.signature(function).parameters)
    parameters.pop("self", None)
    words = [word.partition("=") for word in shown.split(", ") if word not in ("", "...")]
    names = [name for name, _, _ in words]
    positional = names[: names.index("*")] if "*" in names else []
    return list(parameters)[: len(positional)] == positional and all(
        name.lstrip("*") in parameters
        and (not default or parameters[name].default == ast.literal_eval(default))
        for name, _, default in words
        if name != "*"
    )


@needs_torchrec("1.5", "TrackerStore needs it")
def test_its_calls_take_the_arguments_that_it_shows():
    text = API.replace("DeltaCheckpoint(dirpath, ", "DeltaCheckpoint(")  # That is Lightning's own.
    calls, public = re.findall(r"`(\w+)\(([^`]*)\)`", text), public_objects()
    missing = [
        (name, shown)
        for name, shown in calls
        if name != "len" and name != "help"
        if not any(
            takes(value, shown) for each, value in public if each == name and callable(value)
        )
    ]
    assert len(calls) > 40 and missing == []


@needs_torchrec("1.5", "TrackerStore needs it")
def test_its_options_and_results_have_the_names_that_it_shows():
    public = public_objects()
    offered = {name for name, _ in public} | {"deltastore", "True", "False", "None"}
    for _, value in public:
        if inspect.isfunction(value) or inspect.isfunction(getattr(value, "__init__", None)):
            offered |= set(inspect.signature(value).parameters)
    not_ours = {"state_dict", "load_state_dict", "storage_reader", "timedelta", "with"}
    assert set(re.findall(r"`(\w+)`", API)) - offered <= not_ours


def test_its_commands_and_flags_exist():
    (commands,) = [each.choices for each in build_parser()._actions if each.choices]
    assert set(re.findall(r"^\| `(\w+) ", COMMAND_LINE, re.MULTILINE)) <= commands.keys()
    offered = {flag for parser in commands.values() for flag in parser._option_string_actions}
    pages = ("api", "operating", "daily", "from-dcp", "change-feed", "troubleshooting")
    shown = {f for page in pages for f in re.findall(r"`(--[a-z-]+)", PAGES[f"docs/{page}.md"])}
    assert len(shown) > 15 and shown - offered == set()


def keys(value):
    """A JSON value's keys, and in brackets those below them. Of a list, the first item's."""
    if isinstance(value, list):
        return keys(value[0]) if value else ""
    items = value.items() if isinstance(value, dict) else ()
    return " ".join(f"{key}({keys(item)})".removesuffix("()") for key, item in items)


def test_the_commands_keep_their_json_keys(url, tmp_path, capsys):
    def run(*arguments):
        main([*map(str, arguments), "--json"])
        return json.loads(capsys.readouterr().out)

    small_store(url)
    version, out = "number step time kind rows bytes restored_from extra", tmp_path / "out.zarr"
    version += " abandoned tags stall duration not_finite"
    show, diff = run("show", url), run("diff", url, 1)
    table = show.pop("tables")["user"]
    columns = table.pop("columns")
    found = {
        "log": run("log", url),
        "show": show,
        "a table": table,
        "a column": columns["weight"],
        "a difference": diff.pop("tables")["user"],
        "diff": diff,
        "get": run("get", url, "user", 0, 1),
        "turnover": run("turnover", url, "user", 1),
        "compact": run("compact", url),
        "restore": run("restore", url, out),
        "import": run("import", out, tmp_path / "copy"),
        "tag": run("tag", url, "best"),
        "tags": run("tag", url),
        "untag": run("tag", url, "best", "--delete"),
        "rollback": run("rollback", url, "--version", 2),
        "copy": run("copy", url, tmp_path / "mirror"),
        "upgrade": run("upgrade", url),
        "prune": run("prune", url),
        "an error": run("log", tmp_path / "nothing"),
    }
    next(url.glob("layers/1-*/*.zip")).unlink()
    found["verify"] = run("verify", url)
    assert {name: keys(value) for name, value in found.items()} == {
        "log": version,
        "show": f"kind lossy version({version}) dense dense_bytes restore(layers objects bytes)",
        "a table": "keyed rows bytes stored_bytes",
        "a column": "dtype shape",
        "diff": "since until",
        "a difference": "added changed deleted top(id distance)",
        "get": "rows(id columns(weight momentum1)) absent",
        "turnover": "admitted evicted",
        "compact": f"version({version})",
        "restore": f"version({version}) out format",
        "import": f"version({version})",
        "tag": f"tag version({version})",
        "tags": f"best({version})",
        "untag": "tag version",
        "rollback": f"version({version})",
        "copy": f"version({version}) destination",
        "upgrade": "format upgraded",
        "prune": "dry_run dropped kept layers bytes compact_version compact_bytes",
        "an error": "error message",
        "verify": "ok newest_restorable problems(path reason) restorable broken objects bytes",
    }
