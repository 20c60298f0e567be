"""A program written against a release keeps working.

`api/` has one list per release, of its names, signatures and flags. Those lists never change, and
each must be a subset of what the package offers today. To start the list of a new release:

    python -m tests.promises.test_api > tests/promises/api/0.3.txt
"""

import dataclasses
import hashlib
import inspect
import json
import re
from pathlib import Path

import pytest

import deltastore
from deltastore import lightning
from deltastore.cli import build_parser, main
from tests.support.needs import needs_torchrec
from tests.support.stores import small_store

RELEASES = Path(__file__).with_name("api")
PROTOCOLS = ("__init__", "__enter__", "__exit__", "__iter__", "__next__", "__len__", "__bool__")


def signature(function):
    found = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    return str(inspect.Signature([each for each in bare if each.name != "self"]))


def members(name, kind):
    if dataclasses.is_dataclass(kind):  # Results, which users read and do not make.
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind))
    for key, value in sorted(vars(kind).items()):
        if key in getattr(kind.__base__, "__abstractmethods__", ()) and name == "DcpReader":
            continue  # Only torch calls these.
        callable_by_users = inspect.isroutine(value) and not dataclasses.is_dataclass(kind)
        if isinstance(value, property) and not key.startswith("_"):
            yield f"{name}.{key}"
        elif callable_by_users and (key in PROTOCOLS or not key.startswith("_")):
            yield f"{name}.{key}{signature(getattr(kind, key))}"


def python_names():
    yield "lightning.DeltaCheckpoint is a " + lightning.DeltaCheckpoint.__base__.__name__
    yield f"lightning.DeltaCheckpoint.__init__{signature(lightning.DeltaCheckpoint.__init__)}"
    yield f"lightning.load_from_checkpoint{signature(lightning.load_from_checkpoint)}"
    for name in sorted([*deltastore.__all__, "TrackerStore"]):
        value = getattr(deltastore, name)
        if not isinstance(value, type):
            yield f"{name}{signature(value)}"
            continue
        if issubclass(value, Exception):
            yield f"{name} is a {' and a '.join(base.__name__ for base in value.__bases__)}"
        yield from members(name, value)
    for made in (deltastore.Rows([], {}), deltastore.DamagedStoreError("")):
        yield from (f"{type(made).__name__}.{key}" for key in vars(made))
    for call, kind in {
        "DeltaStore.prune()": deltastore.Pruned,
        "DeltaStore.tables()[name]": deltastore.TableInfo,
        "DeltaStore.tables()[name].columns[name]": deltastore.ColumnInfo,
        "DeltaStore.turnover()": deltastore.Turnover,
        "DeltaStore.verify()": deltastore.Report,
        "DeltaStore.verify().problems[n]": deltastore.Problem,
    }.items():
        yield from members(call, kind)


def flags(command, parser):
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for name, subparser in action.choices.items():
                yield from flags(f"{command} {name}", subparser)
        elif action.dest != "help":
            value = "|".join(action.choices or ()) or action.metavar or ""
            default = f"(default {action.default})" if action.default else ""
            count = action.nargs if isinstance(action.nargs, str) else ""
            yield " ".join(filter(None, [command, *action.option_strings, value + count, default]))


def surface():
    return [*python_names(), *flags("deltastore", build_parser())]


def parameters(line):
    """A callable's name, its positional parameters and its keyword-only ones, or else None."""
    found = re.fullmatch(r"([\w.]+)\((.*)\)", line)
    if found is None:
        return None
    positional, _, keywords = found[2].partition("*, ")
    return found[1], *(
        [each for each in part.split(", ") if each] for part in (positional, keywords)
    )


def still_offered(promised, today):
    """A signature may have gained parameters with defaults, after the others."""
    flag, _, choices = promised.rpartition(" ")
    if "|" in choices:  # And a flag may have gained choices.
        return any(f"{line}|".startswith(f"{flag} {choices}|") for line in today)
    if promised in today or parameters(promised) is None:
        return promised in today
    name, positional, keywords = parameters(promised)
    for found in filter(None, map(parameters, today)):
        if found[0] == name:
            added = found[1][len(positional) :] + [k for k in found[2] if k not in keywords]
            kept = found[1][: len(positional)] == positional and set(keywords) <= set(found[2])
            return kept and all("=" in each for each in added)
    return False


@needs_torchrec("1.5", "TrackerStore needs it")
@pytest.mark.parametrize("release", sorted(RELEASES.iterdir()), ids=lambda path: path.stem)
def test_all_that_a_release_offered_is_still_offered(release):
    today = surface()
    # The default was a limit on memory, and no program could tell it from a larger one.
    promised = release.read_text().replace("staging_bytes=1073741824", "staging_bytes=None")
    promised = promised.splitlines()
    assert [line for line in promised if not still_offered(line, today)] == []


def test_the_lists_of_past_releases_are_unchanged():
    digests = {p.stem: hashlib.sha256(p.read_bytes()).hexdigest() for p in RELEASES.iterdir()}
    assert digests == {
        "0.1": "89cb249f4e447b1f74cead680b335de948f72009aecba68791f2f698b2c547f6",
        "0.2": "2b369d4269f33593b8db2541759873b1668d5d44e0ab6e7cfed47cc1bc132053",
    }


@pytest.mark.parametrize(
    ("today", "compatible"),
    [
        ("f(a, b=1, c=2, *, k=0, new=None)", True),
        ("f(a, b=1, *, new=None, k=0)", True),
        ("f(a, b=2, *, k=0)", False),
        ("f(a, c=2, b=1, *, k=0)", False),
        ("f(a, b=1)", False),
        ("f(a, *, b=1, k=0)", False),
        ("f(a, b=1, *, k=0, required)", False),
        ("g(a, b=1, *, k=0)", False),
    ],
)
def test_only_optional_additions_keep_a_signature(today, compatible):
    assert still_offered("f(a, b=1, *, k=0)", [today]) == compatible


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
    version += " abandoned tags"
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
        "show": f"kind lossy version({version}) dense_bytes restore(layers objects bytes)",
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


if __name__ == "__main__":
    print(*surface(), sep="\n")
