"""A program written against a release keeps working. Lines of api.txt may be added, never lost.

A signature may gain optional arguments. After such a change, write the file again:

    python -m tests.promises.test_api > tests/promises/api.txt
"""

import dataclasses
import inspect
import json
from pathlib import Path

import deltastore
from deltastore.cli import build_parser, main
from tests.support.needs import needs_torchrec
from tests.support.stores import small_store

PROTOCOLS = ("__init__", "__enter__", "__exit__", "__iter__", "__next__", "__len__", "__bool__")


def signature(function):
    found = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    return str(inspect.Signature([each for each in bare if each.name != "self"]))


def members(name, kind):
    if dataclasses.is_dataclass(kind):  # Results, which users read and do not make.
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind))
    for key, value in sorted(vars(kind).items()):
        callable_by_users = inspect.isroutine(value) and not dataclasses.is_dataclass(kind)
        if isinstance(value, property) and not key.startswith("_"):
            yield f"{name}.{key}"
        elif callable_by_users and (key in PROTOCOLS or not key.startswith("_")):
            yield f"{name}.{key}{signature(getattr(kind, key))}"


def python_names():
    from deltastore.store.maintenance import pruning, verification
    from deltastore.store.read import raw_ids, table_info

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
        "DeltaStore.prune()": pruning.Pruned,
        "DeltaStore.tables()[name]": table_info.TableInfo,
        "DeltaStore.tables()[name].columns[name]": table_info.ColumnInfo,
        "DeltaStore.turnover()": raw_ids.Turnover,
        "DeltaStore.verify()": verification.Report,
        "DeltaStore.verify().problems[n]": verification.Problem,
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


@needs_torchrec("1.5", "TrackerStore needs it")
def test_the_names_signatures_and_flags_are_the_promised_ones():
    assert surface() == Path(__file__).with_name("api.txt").read_text().splitlines()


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
        "prune": run("prune", url),
        "an error": run("log", tmp_path / "nothing"),
    }
    next(url.glob("layers/1-*/user/weight/c*")).unlink()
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
        "prune": "dry_run dropped kept layers bytes compact_version compact_bytes",
        "an error": "error message",
        "verify": "ok newest_restorable problems(path reason) restorable broken objects bytes",
    }


if __name__ == "__main__":
    print(*surface(), sep="\n")
