"""What users stored with a release opens, whole, in every later one. Never edit an archive."""

import json
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from deltastore import DeltaStore, Follower, Rows, load
from deltastore.cli import main
from tests.promises import golden_job, plain_reader
from tests.support.needs import needs_torchrec
from tests.support.processes import on_ranks
from tests.support.states import assert_same

STORES = ["checkpoints", "published", "rows"]
FORMAT_PAGE = Path(__file__).parents[2] / "docs/format.md"


def all_json(folder):
    """The text of every document, also of those in bundles."""
    text = "".join(path.read_text() for path in folder.rglob("*.json") if path.is_file())
    for path in folder.rglob("*.zip"):
        with zipfile.ZipFile(path) as bundle:
            names = [name for name in bundle.namelist() if name.endswith(".json")]
            text += "".join(bundle.read(name).decode() for name in names)
    return text


def assert_table(ids, columns, expected):
    expected = dict(expected)
    assert ids.tolist() == expected.pop("ids", torch.arange(len(ids))).tolist()
    assert {name: (a.shape, a.tobytes()) for name, a in columns.items()} == {
        name: (t.shape, t.contiguous().view(torch.uint8).numpy().tobytes())
        for name, t in expected.items()
    }


def assert_version(store, number, tables):
    assert store.tables(version=number).keys() == tables.keys()
    for name, table in tables.items():
        rows = store.read(name, version=number)
        assert_table(rows.ids, rows.columns, table)
        assert all(str(table[n].dtype) == f"torch.{a.dtype.name}" for n, a in rows.columns.items())


@pytest.mark.parametrize("name", STORES)
def test_every_version_holds_what_it_did_before_and_after_compaction(golden, expected, name):
    store, versions = DeltaStore(golden / name), expected["tables"][name]
    assert [version.number for version in store.versions()] == list(versions)
    for compact in (False, True):
        assert store.verify().ok
        for number, tables in versions.items():
            if compact:
                store.compact(version=number)
            assert_version(store, number, tables)


@pytest.mark.parametrize("name", STORES)
def test_an_upgrade_changes_no_version_and_allows_an_erasure(golden, expected, name):
    store, versions = DeltaStore(golden / name), expected["tables"][name]
    assert store.upgrade() == (golden.name != "format-3")
    for number, tables in versions.items():
        assert_version(store, number, tables)
    table = next(iter(tables))
    assert store.erase({table: [1]}).rows == {table: 1} and store.verify().ok


def test_the_history_reads_as_it_did(golden):
    store = DeltaStore(golden / "checkpoints")
    assert [(v.number, v.step, v.kind, v.restored_from) for v in store.versions()] == [
        *((2, 1, "delta", None), (3, 2, "delta", None)),
        *((4, 12, "full", 2), (5, 13, "delta", None), (6, 1, "full", 0)),
    ]
    assert all(version.extra == golden_job.EXTRA for version in store.versions())
    seen = {id for step in (1, 2) for rank in (0, 1) for id in raw_ids(step, rank)}
    admitted = store.turnover("sparse.zch._embedding_module.embedding_bags.mpzch", 2, 3).admitted
    assert len(admitted) > 9 and set(admitted.tolist()) <= seen


def raw_ids(step, rank):
    return golden_job.zch.raw_ids(step, rank).tolist()


def restore_all_and_go_on(url, numbers):
    job, states = golden_job.Job(seed=1), {}
    with job.attach(url) as checkpointer:
        for number in numbers:
            checkpointer.restore(number)
            states[number] = job.state()
            assert repr(job.box.value) == repr(golden_job.every_kind_of_value())
        job.train(2)
        assert checkpointer.save(2).result().kind == "delta"
    return states, job.tables()


@needs_torchrec("1.8", "the golden model has the buffers of that release")
def test_training_resumes_from_every_version(golden, expected):
    ranks = on_ranks(2, restore_all_and_go_on, golden / "checkpoints", list(expected["states"][0]))
    assert_same([states for states, _ in ranks], expected["states"])
    assert_version(DeltaStore(golden / "checkpoints"), 7, ranks[0][1])


def test_models_load_and_follow(golden, expected):
    model = torch.nn.Embedding(300, 16)
    load(model, golden / "imported", tables=[""], rename={"rest.plain": ""})
    assert model.weight.equal(expected["tables"]["checkpoints"][3]["rest.plain"]["weight"])
    model, table = torch.nn.Embedding(30, 8), "bags.embedding_bags.columns"
    follower = Follower(model, golden / "published", rename={table: ""})
    for number, tables in expected["tables"]["published"].items():
        follower.pin(number)
        follower.refresh()
        assert model.weight.equal(tables[table]["weight"])


def test_rows_take_more_commits_and_an_export_imports(golden, expected, url):
    store = DeltaStore(golden / "rows")
    store.commit({"": Rows([], {}, deleted=[1])}, step=4)
    store.prune(keep_last=1)
    assert store.read("").ids.tolist() == [-(1 << 63), 0, 7, (1 << 63) - 1]
    assert main(["import", str(golden / "export.zarr"), str(url)]) == 0
    assert_version(DeltaStore(url), 1, expected["tables"]["checkpoints"][3])


@needs_torchrec("1.5", "TrackerStore needs it")
def test_a_tracker_store_opens(golden):
    from torchrec.distributed.model_tracker.types import UpdateMode

    from deltastore import TrackerStore

    rows = TrackerStore(golden / "tracker", UpdateMode.LAST).get_unique()["t"]
    assert (rows.ids.tolist(), rows.states.tolist()) == ([1, 5, 9], [[1], [0], [1]])


def test_the_golden_stores_use_all_that_the_format_page_names(unpack):
    golden = unpack(1)
    documents = [json.loads(path.read_text()) for path in golden.rglob("*.json") if path.is_file()]
    text = json.dumps(documents)
    first_format, _ = FORMAT_PAGE.read_text().split("## What format 2 adds\n")
    cells = re.findall(r"^\| (`.*?) \|", first_format, re.MULTILINE)
    names = {name for cell in cells for name in re.findall("`(.*?)`", cell)}
    files = {name for name in names if name.endswith(".json")}
    assert len(names) > 45
    assert all(any(golden.glob(f"*/{name.replace('N', '*')}")) for name in files)
    starts = {re.sub(r"(<|\.\.\.).*", "", name + '"') for name in names - files}
    assert [start for start in starts if f'"{start}' not in text] == []
    for field, values in {
        "kind": ["checkpoints", "published", "rows", "tracker"],
        "codec": ["zstd", "lz4", "none"],
        "bits": [4, 8],
    }.items():
        assert all(f'"{field}": {json.dumps(value)}' in text for value in values)


def assert_the_plain_reader_agrees(root, expected):
    for name in STORES:
        assert plain_reader.kept_versions(root / name) == list(expected["tables"][name])
        for number, tables in expected["tables"][name].items():
            for table, columns in tables.items():
                assert_table(*plain_reader.table(root / name, number, table), columns)
    bias = plain_reader.dense_tensor(root / "checkpoints", 5, "model/rest.head.bias")
    assert np.array_equal(bias, expected["states"][0][5][1]["head.bias"])


def test_the_format_page_is_enough_to_read_the_golden_stores(golden, expected):
    assert_the_plain_reader_agrees(golden, expected)


@needs_torchrec("1.5", "TrackerStore needs it")
def test_the_format_page_is_enough_to_read_what_is_written_today(tmp_path):
    from tests.promises.golden_stores import write

    write(tmp_path)
    assert_the_plain_reader_agrees(tmp_path, torch.load(tmp_path / "expected.pt"))
