"""Checkpoints as other programs write them. An import is whole, or it fails."""

import argparse
import datetime
import os
import pathlib

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from torch import nn

import deltastore
from deltastore import DeltaStore
from deltastore.cli import main
from deltastore.interop import format_by_name
from tests.support import lit, plain
from tests.support.states import assert_same


def cli(*arguments):
    return main([str(argument) for argument in arguments])


def assert_imports(model, source, url, *options, fresh=plain.Net):
    assert cli("import", source, url, *options) == 0
    other = fresh()
    deltastore.load(other, url)
    assert_same(other.state_dict(), model.state_dict())
    return DeltaStore(url).versions()[-1].step


@pytest.fixture
def refused(url, capsys):
    def refused(source, *options):
        assert cli("import", source, url, *options) != 0 and not (url / "versions").exists()
        return capsys.readouterr().err

    return refused


@pytest.mark.parametrize("safe", [True, False], ids=["safetensors", "bin"])
def test_a_model_in_several_files_by_any_of_its_paths(tmp_path, refused, safe):
    model, folder = plain.Net(), tmp_path / "model"
    Accelerator(cpu=True).save_model(model, folder, "10KB", safe_serialization=safe)
    (folder / "config.json").write_text("{}")
    *shards, index = sorted(each for each in folder.iterdir() if each.name != "config.json")
    assert len(shards) > 1
    for at, path in enumerate([folder, index, *shards]):
        assert_imports(model, path, tmp_path / f"store {at}")
    saved = shards[1].read_bytes()
    shards[1].unlink()
    assert all(shards[1].name in refused(path) for path in (folder, index, shards[0]))
    index.unlink()
    assert shards[1].name in refused(shards[0])
    shards[1].write_bytes(saved)
    assert_imports(model, shards[0], tmp_path / "no index")


def test_weights_among_other_things(tmp_path, url):
    job = plain.Job()
    job.train(0)
    beside = {
        "optimizers": [each.state_dict() for each in job.optimizers],
        "args": argparse.Namespace(lr=0.1, out=pathlib.Path("out")),
        "best": np.float64(0.5),
        "losses": np.arange(3.0),
        "when": datetime.datetime.now(datetime.UTC),
        "rng": torch.get_rng_state(),
        "global_step": np.int64(70),
    }
    torch.save({"model_state": job.model.state_dict(), **beside}, tmp_path / "a.pth.tar")
    assert assert_imports(job.model, tmp_path / "a.pth.tar", url) == 70


def test_several_candidates_are_listed_for_key(tmp_path, url, refused):
    first, second = plain.Net(), plain.Net()
    torch.save({"student": first.state_dict(), "teacher": second.state_dict()}, tmp_path / "a.pt")
    assert "['student', 'teacher']" in refused(tmp_path / "a.pt")
    assert "['student', 'teacher']" in refused(tmp_path / "a.pt", "--key", "ema")
    assert_imports(second, tmp_path / "a.pt", url, "--key", "teacher")
    torch.save({"model": first.state_dict(), "ema": second.state_dict()}, tmp_path / "b.pt")
    assert_imports(first, tmp_path / "b.pt", tmp_path / "usual")


def test_a_checkpoint_of_lightnings(tmp_path, url):
    trainer, module = lit.trainer(max_epochs=1, enable_checkpointing=False), lit.Module(seed=4)
    trainer.fit(module)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert assert_imports(module, tmp_path / "a.ckpt", url, fresh=lit.Module) == lit.STEPS


class Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_code_runs_even_from_inside_a_harmless_value(tmp_path, refused):
    code = Runs(tmp_path / "ran")
    for value in (code, argparse.Namespace(a=code), np.array([code], object)):
        torch.save({"model": plain.Net().state_dict(), "args": value}, tmp_path / "a.pt")
        assert "--allow-pickle" in refused(tmp_path / "a.pt")
    assert not code.path.exists()


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(5, 2)
        self.items.register_buffer("ids", torch.randperm(1000)[:5])
        self.extra = {"seen": torch.rand(2), "names": [str(torch.rand(1))]}

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_extra_state_and_a_buffer_named_ids_and_the_step_survive(tmp_path):
    model = Odd()
    torch.save(model.state_dict(), tmp_path / "a.pt")
    dcp.save({"model": model.state_dict(), "global_step": 8}, checkpoint_id=tmp_path / "dcp")
    assert assert_imports(model, tmp_path / "a.pt", tmp_path / "one", fresh=Odd) == 0
    assert assert_imports(model, tmp_path / "dcp/__0_0.distcp", tmp_path / "two", fresh=Odd) == 8
    for name in ("again.pt", "again.distcp"):
        assert cli("restore", tmp_path / "two", tmp_path / name) == 0
        assert assert_imports(model, tmp_path / name, tmp_path / f"{name}.store", fresh=Odd) == 8


def test_other_writers_metadata_and_dtypes(tmp_path, url, refused):
    model, path = plain.Net(), tmp_path / "a.safetensors"
    safetensors.torch.save_model(model, path, {"a": "b"})
    path.write_bytes(path.read_bytes().replace(b'{"a":"b"}', b"null     ", 1))
    assert safetensors.safe_open(path, "pt").metadata() is None
    assert_imports(model, path, tmp_path / "null")
    scales = torch.ones(2).to(torch.float8_e8m0fnu)
    safetensors.torch.save_file({**model.state_dict(), "scales": scales}, path)
    assert "F8_E8M0" in refused(path)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_quantized_embedding_is_refused_by_name(tmp_path, refused):
    model = nn.ModuleDict({"table": torch.ao.nn.quantized.Embedding(8, 4), "head": nn.Linear(4, 1)})
    torch.save(model.state_dict(), tmp_path / "a.pt")
    message = refused(tmp_path / "a.pt")
    assert "table." in message and "quantized" in message


def test_the_usual_suffixes():
    names = {"a.PT": "torch", "a.pth.tar": "torch", "a.sft": "safetensors", "a.pq": "parquet"}
    names |= {"a.parquet/": "parquet", "a.distcp": "dcp", "a": "zarr", "v1.2": "zarr"}
    assert {name: format_by_name(name) for name in names} == names


def test_a_folder_with_a_second_model_is_refused(tmp_path, url, refused):
    accelerator, folder = Accelerator(cpu=True), tmp_path / "state"
    model = accelerator.prepare(plain.Net())
    accelerator.prepare(torch.optim.Adam(model.parameters()))
    accelerator.save_state(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    assert_imports(model, folder, tmp_path / "one")
    accelerator.prepare(plain.Net())
    accelerator.save_state(folder)
    assert "['model.safetensors', 'model_1.safetensors']" in refused(folder)


def test_files_that_are_numbered_from_zero_to_their_count(tmp_path, url):
    model = plain.Net()
    for at in range(3):
        some = dict(list(model.state_dict().items())[at::3])
        safetensors.torch.save_file(some, tmp_path / f"model-0000{at}-of-00002.safetensors")
    assert_imports(model, tmp_path / "model-00001-of-00002.safetensors", url)


def test_an_averaged_copy_is_never_taken_for_the_model(tmp_path, refused):
    state = plain.Net().state_dict()
    for model in (state, {"model": {"user": state, "item": state}}):
        torch.save({**model, "ema": {"module": state}}, tmp_path / "a.pt")
        assert "ema.module" in refused(tmp_path / "a.pt")


def test_key_takes_that_models_row_state(tmp_path, url):
    def job(momentum):
        state = {"t.weight": {"t.momentum1": torch.full([3], momentum)}}
        return {"model": {"t.weight": torch.ones(3, 2)}, "optimizer": {"state": state}}

    torch.save({"student": job(1.0), "teacher": job(2.0)}, tmp_path / "a.pt")
    assert cli("import", tmp_path / "a.pt", url, "--key", "teacher.model") == 0
    assert DeltaStore(url).read("t").columns["momentum1"].tolist() == [2, 2, 2]
