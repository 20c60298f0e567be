import pickle
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import zarr
from torch import nn

from deltastore import DeltaStore
from deltastore.cli import main
from deltastore.interop import state_dict
from tests.support import plain, recommender, zch
from tests.support.plain import restored, trained_and_saved
from tests.support.processes import on_ranks
from tests.support.states import assemble, assert_same
from tests.support.stores import small_store

FORMATS = ["zarr", "safetensors", "torch", "dcp"]
READERS = {"safetensors": safetensors.torch.load_file, "torch": torch.load}


def cli(*arguments):
    return main([str(argument) for argument in arguments])


def save(make, url):
    job = trained_and_saved(make, url)
    return job.state(), assemble(job.model.state_dict())


def tied():
    model = plain.Net().to(torch.bfloat16)
    model.out = nn.Linear(8, plain.ROWS, bias=False)
    model.out.weight = model.items.weight
    return model


MAKERS = {
    "plain": (1, partial(plain.Job, torch.optim.SGD, model=tied)),
    "sharded": (2, partial(recommender.Job, "column+row+table")),
    "mpzch": (2, zch.Job),
    "mch": (2, partial(zch.Job, zch.mch)),
}


@pytest.mark.parametrize("model", MAKERS)
def test_single_files_hold_the_state_dict_and_import_again(url, tmp_path, monkeypatch, model):
    monkeypatch.setattr(state_dict, "PIECE_BYTES", 3000)
    size, make = MAKERS[model]
    _, expected = on_ranks(size, save, make, url)[0]
    for form, read in READERS.items():
        assert cli("restore", url, tmp_path / form, "--format", form) == 0
        assert_same(read(tmp_path / form), expected)
        assert cli("import", tmp_path / form, tmp_path / f"{form}-store") == 0
        assert_same(on_ranks(size, resume_imported, make, tmp_path / f"{form}-store")[0], expected)


def resume_imported(make, url):
    job = make(seed=5)
    with job.attach(url) as checkpointer:
        checkpointer.restore()
        state = assemble(job.model.state_dict())
        job.train(9)
        assert checkpointer.save(9).result().kind == "full"
    assert_same(job.state(), restored(make, url))
    return state


def fused_only(state):
    return {
        key: value for key, value in state.items() if not key.startswith("head") or "/" not in key
    }


def stock_dcp(action, plan, path):
    job = recommender.Job(plan, seed=3)
    job.train(0)
    state = {"model": job.model.state_dict(), "optimizer": job.model.fused_optimizer.state_dict()}
    action({**state, "step": 77} if action is dcp.save else state, checkpoint_id=path)
    return fused_only(job.state())


@pytest.mark.parametrize(
    ("saved", "loaded"), [("column+row+table", "column+table+row"), ("row", "table")]
)
def test_stock_dcp_loads_an_export_with_its_fused_state(url, tmp_path, monkeypatch, saved, loaded):
    monkeypatch.setattr(state_dict, "PIECE_BYTES", 3000)
    expected, _ = on_ranks(2, save, partial(recommender.Job, saved), url)[0]
    assert cli("restore", url, tmp_path / "out", "--format", "dcp") == 0
    assert_same(on_ranks(2, stock_dcp, dcp.load, loaded, tmp_path / "out")[0], fused_only(expected))


def test_a_dcp_job_moves_over_with_its_fused_state(url, tmp_path):
    expected = on_ranks(2, stock_dcp, dcp.save, "column+row+table", tmp_path / "dcp")[0]
    assert cli("import", tmp_path / "dcp", url) == 0
    assert DeltaStore(url).versions()[0].step == 77
    found = on_ranks(3, restored, partial(recommender.Job, "column+table+row"), url)[0]
    assert_same(fused_only(found), expected)


def test_a_zarr_export_imports_exactly_and_its_damage_is_caught(url, tmp_path):
    expected, _ = save(plain.Job, url)
    assert (
        cli("restore", url, tmp_path / "out.zarr")
        == cli("import", tmp_path / "out.zarr", tmp_path / "new")
        == 0
    )
    assert_same(restored(plain.Job, tmp_path / "new"), expected)
    (tmp_path / "out.zarr/items/weight/c.0.0").unlink()
    assert cli("import", tmp_path / "out.zarr", tmp_path / "other") == 4


def test_any_zarr_group_imports(url, tmp_path):
    group, model = zarr.open_group(tmp_path / "in.zarr", mode="w"), plain.Net()
    for key, tensor in model.state_dict().items():
        group.create_array(key.replace(".", "/"), data=tensor.numpy())
    assert cli("import", tmp_path / "in.zarr", url, "--step", 5) == 0
    assert sorted(DeltaStore(url).tables()) == ["bags", "items"]
    assert_same(restored(plain.Job, url)[0], dict(model.state_dict()))


def test_a_wrong_guess_at_the_tables_costs_nothing(url, tmp_path):
    model = plain.Net()
    torch.save(
        {"model": {f"module.{k}": v for k, v in model.state_dict().items()}, "epoch": 3},
        tmp_path / "m.pt",
    )
    assert cli("import", tmp_path / "m.pt", url, "--table", "head.0") == 0
    assert_same(restored(plain.Job, url)[0], dict(model.state_dict()))


def test_committed_rows_export_every_column(url, tmp_path):
    store, _ = small_store(url)
    assert cli("restore", url, tmp_path / "out.safetensors") == 0
    found = safetensors.torch.load_file(tmp_path / "out.safetensors")
    assert np.array_equal(found["user.ids"], store.read("user").ids)
    assert np.array_equal(found["item.momentum1"], store.read("item").columns["momentum1"])
    assert cli("import", tmp_path / "out.safetensors", tmp_path / "again") == 0
    assert np.array_equal(DeltaStore(tmp_path / "again").read("user").ids, store.read("user").ids)


def test_not_even_force_replaces_what_is_no_export(url, tmp_path):
    small_store(url)
    (tmp_path / "folder").mkdir()
    (tmp_path / "empty").mkdir()
    (tmp_path / "folder/best").symlink_to(tmp_path / "empty")
    for out in (tmp_path / "folder", tmp_path / "folder/best"):
        assert cli("restore", url, out, "--force") == 1
    assert (tmp_path / "folder/best").is_symlink()


def test_an_earlier_export_comes_back_if_its_replacement_fails(url, disk):
    small_store(url)
    assert cli("restore", url, disk.url, "--format", "torch") == 0
    before, failures = dict(disk.objects), [OSError(28, "No space left on device")]

    def fail_once(operation, path):
        if (operation, path) == ("put", "store") and failures:
            raise failures.pop()

    disk.before = fail_once
    assert cli("restore", url, disk.url, "--version", 1, "--format", "torch", "--force") == 1
    assert disk.objects == before


class Arguments:
    """Stands for the configuration objects that people pickle into checkpoints."""


@pytest.mark.parametrize("form", ["torch", "dcp"])
def test_pickled_objects_need_the_flag(url, tmp_path, capsys, form):
    source = tmp_path / "source"
    if form == "torch":
        torch.save({"model": plain.Net().state_dict(), "arguments": Arguments()}, source)
    else:
        dcp.save({"model": plain.Net().state_dict()}, checkpoint_id=source)
        metadata = pickle.loads((source / ".metadata").read_bytes())
        metadata.storage_meta = Arguments()
        (source / ".metadata").write_bytes(pickle.dumps(metadata))
    assert cli("import", source, url) == 1
    assert "--allow-pickle" in capsys.readouterr().err
    assert not url.exists()
    assert cli("import", source, url, "--allow-pickle") == 0
    assert cli("import", source, url, "--allow-pickle") == 1


@pytest.mark.parametrize("form", FORMATS[1:])
def test_a_truncated_source_is_refused(url, tmp_path, capsys, form):
    save(plain.Job, url)
    cli("restore", url, tmp_path / "out", "--format", form)
    path = tmp_path / "out" / ("__0_0.distcp" if form == "dcp" else "")
    path.write_bytes(path.read_bytes()[:-300])
    assert cli("import", tmp_path / "out", tmp_path / "new") == 2
    assert capsys.readouterr().err.count("\n") == 1
    assert not list(tmp_path.glob("new/*/*"))


@pytest.mark.parametrize("form", FORMATS)
def test_a_failed_export_leaves_the_old_output_alone(url, tmp_path, form):
    save(plain.Job, url)
    (tmp_path / "out").write_text("precious")
    next(url.glob("layers/3-*/*.zip")).unlink()
    assert cli("restore", url, tmp_path / "out", "--format", form, "--force") == 4
    assert (tmp_path / "out").read_text() == "precious"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "store"]


def test_a_mistyped_suffix_is_not_taken_for_zarr(url, tmp_path, capsys):
    small_store(url)
    assert cli("restore", url, tmp_path / "model.safetensor") == 2
    assert "Did you mean .safetensors?" in capsys.readouterr().err
    assert cli("restore", url, tmp_path / "model.v2") == 0
    assert (tmp_path / "model.v2/zarr.json").exists()
