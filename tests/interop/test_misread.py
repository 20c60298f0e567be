"""Files that look whole and are not, and files that claim more than any machine holds."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import zarr
from safetensors.torch import save_model
from torch import nn

from deltastore import (
    Checkpointer,
    DeltaStore,
    Follower,
    InvalidInputError,
    MismatchError,
    Rows,
    load,
)
from tests.support.states import assert_same
from tests.support.stores import rows


def language_model(tied, first=nn.Embedding):
    model = nn.ModuleDict({"table": first(8, 8), "head": nn.Linear(8, 8, bias=False)})
    if tied:
        model.head.weight = model.table.weight
    return model


@pytest.mark.parametrize("first", [nn.Embedding, nn.Linear])
def test_a_tied_model_refuses_two_different_tensors(url, first):
    untied, tied = language_model(False, first), language_model(True, first)
    with Checkpointer(untied, url) as checkpointer:
        checkpointer.save(0).result()
        for attempt in (lambda: load(tied, url), Follower(tied, url, version=1).refresh):
            with pytest.raises(MismatchError, match=r"'head\.weight' is tied to 'table\.weight'"):
                attempt()
        assert Follower(tied, url).refresh() is None
        assert list(load(tied, url, strict=False).skipped) == ["head.weight"]
        untied.head.weight.data.copy_(untied.table.weight)
        checkpointer.save(1)
    load(tied, url)
    assert_same(tied.state_dict(), untied.state_dict())


def test_a_tied_model_from_save_model_loads(tmp_path, url, cli):
    save_model(saved := language_model(True), tmp_path / "model.safetensors")
    cli("import", tmp_path / "model.safetensors", url)
    load(model := language_model(True), url)
    assert_same(model.state_dict(), saved.state_dict())


@pytest.mark.parametrize("lost", ["@model", "@model/zarr.json", "table/weight/c.0.0"])
def test_an_export_that_was_copied_in_part_is_refused(tmp_path, url, cli, lost):
    with Checkpointer(language_model(False), url) as checkpointer:
        checkpointer.save(0)
    cli("restore", url, out := tmp_path / "out.zarr")
    shutil.rmtree(out / lost) if (out / lost).is_dir() else (out / lost).unlink()
    assert lost in cli("import", out, tmp_path / "new", code=4 if "table" in lost else 2)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shards": (40, 4)},
        {"shards": {"shape": (40, 4), "index_location": "start"}},
        {"zarr_format": 2},
    ],
)
def test_an_import_says_how_many_rows_it_fills(tmp_path, url, cli, caplog, options):
    group = zarr.open_group(tmp_path / "in.zarr", zarr_format=options.get("zarr_format", 3))
    shards = options.get("shards")
    array = group.create_array("t/weight", shape=(95, 4), chunks=(10, 2), shards=shards, dtype="f4")
    array[:20], array[30:90], array[90:, :2] = 1, 2, 3
    cli("import", tmp_path / "in.zarr", url)
    assert "15 of its 95 rows" in caplog.text
    assert np.array_equal(DeltaStore(url).read("t").columns["weight"], array[:])


@pytest.mark.parametrize(("shape", "limit"), [((10**11, 4), "4 GiB"), ((2, 10**11), "1 GiB")])
def test_an_empty_array_of_a_huge_shape_is_refused(tmp_path, url, cli, shape, limit):
    group = zarr.open_group(tmp_path / "in.zarr")
    group.create_array("t/weight", shape=shape, chunks=(2, 4), dtype="f4")
    assert limit in cli("import", tmp_path / "in.zarr", url, code=2)
    assert not url.exists()


def test_a_stray_files_name_stays_text(tmp_path, url):
    zarr.open_group(tmp_path / "in.zarr").create_array("t/weight", data=np.ones((3, 4), "f4"))
    (tmp_path / "in.zarr" / "\x1b[31mred").write_text("")
    command = [sys.executable, "-m", "deltastore", "import", tmp_path / "in.zarr", url]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "red" in output and "\x1b" not in output


def test_a_name_of_megabytes_is_refused(url):
    for name, columns in (("x" * 10**7, rows([1]).columns), ("t", {"x" * 10**7: [1]})):
        with pytest.raises(InvalidInputError, match="4,096 characters") as error:
            DeltaStore(url).commit({name: Rows([1], columns)}, step=0)
        assert len(str(error.value)) < 200
