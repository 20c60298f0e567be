"""Most tests run the same script with Lightning's own callback, and expect the same of both."""

import copy
import os
import posixpath
import shutil
import threading
import time
from unittest import mock

import fsspec
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

from deltastore import (
    ConflictError,
    DeltaStore,
    MismatchError,
    NoStoreError,
    NotFoundError,
    StorageError,
    UnsupportedError,
)
from deltastore.cli import main
from deltastore.lightning import DeltaCheckpoint, callback, load_from_checkpoint
from deltastore.store.maintenance import rollback
from deltastore.store.write import Committer
from tests.support.hash_table import HashTable
from tests.support.layers import flip, new_stores_in
from tests.support.lit import Module, state_of, trainer
from tests.support.processes import on_ranks
from tests.support.states import assert_same, whole

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

BEST = {"monitor": "score", "save_top_k": 2, "save_last": True}


def pointers(folder):
    filesystem, path = fsspec.url_to_fs(str(folder))
    filesystem.invalidate_cache()
    return sorted(posixpath.basename(each) for each in filesystem.glob(f"{path}/*.ckpt"))


def script(kind, folder, options, make_trainer=trainer, sparse=True):
    """Trains, resumes in a new Trainer, tests the best, and loads every file that is left."""
    make_trainer(kind(folder, **options), max_epochs=3).fit(Module(sparse=sparse))
    saver = kind(folder, **options)
    resumed = make_trainer(saver, max_epochs=5)
    resumed.fit(Module(seed=1, sparse=sparse), ckpt_path="last")
    state = state_of(resumed)
    tested = resumed.test(ckpt_path="best", verbose=False)
    loaded = {
        name: load_from_checkpoint(Module, f"{folder}/{name}").state_dict()
        for name in pointers(folder)
    }
    return state, posixpath.basename(saver.best_model_path), tested, whole(loaded)


@pytest.mark.parametrize(
    "options",
    [BEST, {"every_n_train_steps": 4, "save_top_k": -1, "save_last": "link"}, {"save_last": True}],
    ids=["best", "steps", "newest"],
)
def test_it_behaves_as_lightnings_own(tmp_path, options):
    ours = script(DeltaCheckpoint, tmp_path / "ours", options)
    assert_same(ours, script(ModelCheckpoint, tmp_path / "own", options))
    store = DeltaStore(tmp_path / "ours/deltastore")
    assert store.verify().ok
    files = [each for each in (tmp_path / "ours").glob("*.ckpt") if not each.is_symlink()]
    named = {torch.load(each)["deltastore"]["version"] for each in files}
    assert {each.number for each in store.versions()} == named
    assert max(each.stat().st_size for each in files) < 20_000


def test_deltas_are_small_also_after_a_resume(tmp_path):
    script(DeltaCheckpoint, tmp_path, {"save_top_k": -1, "save_last": True})
    first, *later = DeltaStore(tmp_path / "deltastore").versions()
    assert len(later) == 4 and all(each.bytes < first.bytes / 20 for each in later)


def test_a_dirpath_on_s3(tmp_path, s3_server, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", s3_server.options)
    ours = script(DeltaCheckpoint, s3_server.url(), BEST)
    assert_same(ours, script(ModelCheckpoint, tmp_path, BEST))


def under_ddp(kind, folder):
    os.environ["LOCAL_RANK"] = str(dist.get_rank())

    def make(*callbacks, **options):
        strategy = DDPStrategy(cluster_environment=LightningEnvironment())
        return trainer(*callbacks, strategy=strategy, devices=2, **options)

    return script(kind, folder, BEST, make, sparse=False)


def test_under_ddp(tmp_path):
    ours = on_ranks(2, under_ddp, DeltaCheckpoint, tmp_path / "ours")
    assert_same(ours, on_ranks(2, under_ddp, ModelCheckpoint, tmp_path / "own"))


def test_the_space_of_dropped_checkpoints_is_freed(tmp_path):
    saver = DeltaCheckpoint(tmp_path, every_n_train_steps=1)
    trainer(saver, max_epochs=15, limit_val_batches=0).fit(Module(rows=500, sparse=False))
    store = DeltaStore(tmp_path / "deltastore")
    held = sum(each.stat().st_size for each in tmp_path.rglob("*") if each.is_file())
    assert len(store.versions()) == 1 and held < 8 * store.compact().bytes


def test_going_back_to_an_early_checkpoint_keeps_the_later_ones(tmp_path):
    def run(kind, folder):
        options = {"every_n_train_steps": 1, "save_top_k": -1}
        trainer(kind(folder, **options), max_steps=4).fit(Module(rows=500, sparse=False))
        again = trainer(kind(folder, **options), max_steps=16)
        again.fit(Module(rows=500, sparse=False), ckpt_path=folder / "epoch=0-step=1.ckpt")
        return [load_from_checkpoint(Module, folder / n).state_dict() for n in pointers(folder)]

    assert_same(run(DeltaCheckpoint, tmp_path / "ours"), run(ModelCheckpoint, tmp_path / "own"))


class Hooked(Module):
    def on_save_checkpoint(self, checkpoint):
        state = checkpoint["state_dict"]
        state["net.head.0.bias"] = state["net.head.0.bias"] + 1
        checkpoint["note"] = "kept"

    def on_load_checkpoint(self, checkpoint):
        assert checkpoint["note"] == "kept"
        checkpoint["state_dict"]["net.items.weight"] *= 2


def test_hooks_and_two_callbacks_and_a_moved_folder(tmp_path):
    def run(kind, folder):
        def savers(folder):
            return kind(folder, save_last=True), kind(
                folder, "best", monitor="score", save_weights_only=True
            )

        trainer(*savers(folder), max_epochs=3).fit(Hooked())
        moved = shutil.move(folder, f"{folder} moved")
        resumed = trainer(*savers(moved), max_epochs=4)
        resumed.fit(Hooked(seed=1), ckpt_path=f"{moved}/last.ckpt")
        state = state_of(resumed)
        return state, [
            load_from_checkpoint(Hooked, f"{moved}/{n}").state_dict() for n in pointers(moved)
        ]

    assert_same(run(DeltaCheckpoint, tmp_path / "ours"), run(ModelCheckpoint, tmp_path / "own"))


def test_a_run_goes_on_from_a_checkpoint_of_lightnings_own(tmp_path):
    trainer(ModelCheckpoint(tmp_path / "old", save_last=True), max_epochs=1).fit(Module())
    states = []
    for kind in (DeltaCheckpoint, ModelCheckpoint):
        resumed = trainer(kind(tmp_path / kind.__name__), max_epochs=2)
        resumed.fit(Module(seed=1), ckpt_path=tmp_path / "old/last.ckpt")
        states.append(state_of(resumed))
    assert_same(*states)


@pytest.mark.parametrize("fails", ["write_pointer", "drop_versions"])
def test_a_crash_around_the_pointer_leaves_it_a_version(tmp_path, monkeypatch, fails):
    trainer(DeltaCheckpoint(tmp_path, **BEST), max_epochs=2).fit(Module())

    def crash(*_):
        raise SystemError

    with monkeypatch.context() as patch, pytest.raises(SystemError):
        patch.setattr(callback, fails, crash)
        trainer(DeltaCheckpoint(tmp_path, **BEST), max_epochs=4).fit(Module(), ckpt_path="last")
    trainer(DeltaCheckpoint(tmp_path, **BEST), max_epochs=5).fit(Module(), ckpt_path="last")
    assert all(load_from_checkpoint(Module, tmp_path / name) for name in pointers(tmp_path))


def test_a_pointer_never_loads_as_an_empty_model(tmp_path, capsys):
    trainer(DeltaCheckpoint(tmp_path, save_last=True), max_epochs=1).fit(Module())
    path = tmp_path / "last.ckpt"
    for load in (
        lambda: Module.load_from_checkpoint(path),
        lambda: Module.load_from_checkpoint(path, strict=False),
        lambda: Module().load_state_dict(torch.load(path)["state_dict"], strict=False),
        lambda: trainer(enable_checkpointing=False, max_epochs=2).fit(Module(), ckpt_path=path),
    ):
        with pytest.raises(UnsupportedError, match="only points to its weights"):
            load()
    assert main(["import", str(path), str(tmp_path / "imported")]) != 0
    assert "only points" in capsys.readouterr().err
    shutil.rmtree(tmp_path / "deltastore")
    with pytest.raises(NoStoreError, match=f"points to version 1 of {tmp_path}/deltastore"):
        load_from_checkpoint(Module, path)
    trainer(DeltaCheckpoint(tmp_path, "other"), max_epochs=1).fit(Module(seed=3))
    with pytest.raises(NotFoundError, match="another run's"):
        load_from_checkpoint(Module, path)


class Resets(Module):
    def on_load_checkpoint(self, checkpoint):
        checkpoint["optimizer_states"] = []


class LoadsATeacher(Module):
    def on_fit_start(self):
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 2
        if self.trainer.ckpt_path:
            self.trainer.strategy.load_checkpoint(self.trainer.ckpt_path)


class ZeroesARow(Module):
    def on_train_batch_end(self, *_):
        self.net.items.weight.data[1000 + self.global_step] = 0


class LeavesOutATeacher(Module):
    def on_train_start(self):
        torch.manual_seed(0)
        self.teacher = torch.nn.Linear(2, 2)

    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["teacher.weight"], checkpoint["state_dict"]["teacher.bias"]


class SavesAnotherRate(Module):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] = 0.5


class SavesOtherSums(Module):
    def on_save_checkpoint(self, checkpoint):
        state = checkpoint["optimizer_states"][0]["state"]
        state[0] = state[0] | {"sum": state[0]["sum"] + 1}


@pytest.mark.parametrize(
    "module",
    [Resets, LoadsATeacher, ZeroesARow, LeavesOutATeacher, SavesAnotherRate, SavesOtherSums],
)
def test_hooks_meet_the_optimizers_in_lightnings_order(tmp_path, module):
    def run(kind, folder, **options):
        trainer(kind(folder, save_last=True, **options), max_epochs=2).fit(module())
        resumed = trainer(kind(folder, save_last=True, **options), max_epochs=3)
        resumed.fit(module(seed=1), ckpt_path="last")
        return state_of(resumed)

    ours = run(DeltaCheckpoint, tmp_path / "ours", track="compare")
    assert_same(ours, run(ModelCheckpoint, tmp_path / "own"))


def test_a_hook_that_reads_the_optimizers_is_told(tmp_path):
    class Reads(Module):
        def on_load_checkpoint(self, checkpoint):
            list(checkpoint["optimizer_states"])

    trainer(DeltaCheckpoint(tmp_path, save_last=True), max_epochs=1).fit(Module())
    with pytest.raises(UnsupportedError, match="on_train_start"):
        trainer(DeltaCheckpoint(tmp_path, save_last=True)).fit(Reads(), ckpt_path="last")


def test_a_save_inside_a_save_is_an_ordinary_file(tmp_path, monkeypatch):
    fitting, write = trainer(DeltaCheckpoint(tmp_path, "one"), max_epochs=1), callback.draft_pointer

    def interrupted(*arguments, **options):
        fitting.save_checkpoint(tmp_path / "requeue.ckpt")
        return write(*arguments, **options)

    monkeypatch.setattr(callback, "draft_pointer", interrupted)
    fitting.fit(Module())
    whole_file = Module.load_from_checkpoint(tmp_path / "requeue.ckpt").state_dict()
    assert_same(load_from_checkpoint(Module, tmp_path / "one.ckpt").state_dict(), whole_file)


@pytest.mark.skipif(
    not hasattr(ModelCheckpoint(), "save_on_exception"), reason="needs a later Lightning"
)
def test_an_exception_leaves_an_ordinary_file(tmp_path):
    class Fails(Module):
        def on_train_batch_end(self, *_):
            assert self.global_step < 6

    module = Fails()
    with pytest.raises(AssertionError):
        trainer(DeltaCheckpoint(tmp_path, save_last=True, save_on_exception=True)).fit(module)
    saved = Module.load_from_checkpoint(tmp_path / "last.ckpt")
    assert_same(saved.state_dict(), module.state_dict())


def test_a_job_that_moves_over_keeps_its_best_and_its_last(tmp_path):
    def run(kind, folder):
        trainer(ModelCheckpoint(folder, **BEST), max_epochs=3).fit(Module())
        trainer(saver := kind(folder, **BEST), max_epochs=5).fit(Module(), ckpt_path="last")
        last = load_from_checkpoint(Module, folder / "last.ckpt").state_dict()
        return pointers(folder), posixpath.basename(saver.best_model_path), last

    assert_same(run(DeltaCheckpoint, tmp_path / "ours"), run(ModelCheckpoint, tmp_path / "own"))


def test_training_goes_on_and_no_pointer_appears_until_the_version_is_durable(tmp_path):
    append, may_commit, seen = Committer.append, threading.Event(), []

    def slow(*arguments, **options):
        assert may_commit.wait(60)
        return append(*arguments, **options)

    class Looks(Module):
        def on_train_batch_end(self, *_):
            if self.global_step == 6:
                seen.append(pointers(tmp_path))
                may_commit.set()

    logger = CSVLogger(tmp_path / "logs")
    with mock.patch.object(Committer, "append", slow):
        trainer(DeltaCheckpoint(tmp_path, **BEST), max_epochs=2, logger=logger).fit(Looks())
    assert seen == [[]] and len(pointers(tmp_path)) == 3
    assert "deltastore/saves" in next(tmp_path.glob("logs/**/metrics.csv")).read_text()


def test_a_failed_save_removes_no_older_checkpoint(tmp_path):
    append = Committer.append

    def fails_later(*arguments, **options):
        if pointers(tmp_path):
            raise StorageError("No space.")
        return append(*arguments, **options)

    with mock.patch.object(Committer, "append", fails_later), pytest.raises(StorageError):
        trainer(DeltaCheckpoint(tmp_path), max_epochs=3).fit(Module())
    (name,) = pointers(tmp_path)
    assert name == "epoch=0-step=4.ckpt" and load_from_checkpoint(Module, tmp_path / name)


def test_a_logger_that_uploads_gets_a_file_that_loads_by_itself(tmp_path):
    class Uploads(CSVLogger):
        _log_model = "all"  # As the loggers of W&B and MLflow keep it.

        def after_save_checkpoint(self, saver):
            shutil.copy(saver.best_model_path, tmp_path / "uploaded.ckpt")

    module, logger = Module(), Uploads(tmp_path / "logs")
    trainer(DeltaCheckpoint(tmp_path / "run"), max_epochs=2, logger=logger).fit(module)
    shutil.rmtree(tmp_path / "run")
    uploaded = Module.load_from_checkpoint(tmp_path / "uploaded.ckpt")
    assert_same(uploaded.state_dict(), module.state_dict())


ALL = {"save_top_k": -1, "save_last": True}


def resumed(folder, module, path="last", epochs=2):
    trainer(DeltaCheckpoint(folder, **ALL), max_epochs=epochs).fit(module, ckpt_path=path)
    return module


class SavesCopies(Module):
    def on_save_checkpoint(self, checkpoint):
        checkpoint |= copy.deepcopy({k: checkpoint[k] for k in ("state_dict", "optimizer_states")})


@pytest.mark.parametrize("module", [Module, SavesCopies, SavesAnotherRate])
def test_a_resume_keeps_a_revert(tmp_path, module):
    resumed(tmp_path, module())
    DeltaStore(tmp_path / "deltastore").revert({"net.items": range(20_000)}, 1)
    first = load_from_checkpoint(Module, tmp_path / "epoch=0-step=4.ckpt")
    assert_same(resumed(tmp_path, module(seed=1)).net.items.weight, first.net.items.weight)
    assert (tmp_path / "last.ckpt").stat().st_size < 20_000


def test_a_resume_that_would_undo_a_revert_or_a_rollback_is_refused(tmp_path):
    resumed(tmp_path, Module(), epochs=3)
    store, second = DeltaStore(tmp_path / "deltastore"), tmp_path / "epoch=1-step=8.ckpt"
    rollback._stop_writer(store._open())  # As an erasure beside a running job does.
    store.erase({"net.items": [17]})
    assert not resumed(tmp_path, Module(), second).net.items.weight[17].any()
    store.revert({"net.items": range(20_000)}, 1)
    store.erase({"net.items": [18]})
    with pytest.raises(ConflictError, match=r"step=12.ckpt.*rollback .* --version 2"):
        resumed(tmp_path, Resets(), second)


@pytest.mark.parametrize("format", [2, 3])
def test_after_a_rollback_only_that_checkpoint_resumes_and_it_gets_reverts(tmp_path, format):
    with new_stores_in(format):
        resumed(tmp_path, Module(), epochs=3)
    store, second = DeltaStore(tmp_path / "deltastore"), tmp_path / "epoch=1-step=8.ckpt"
    store.rollback(2)
    with pytest.raises(ConflictError, match="at step 8"):
        resumed(tmp_path, Module())
    store.revert({"net.items": range(20_000)}, 1)
    first = load_from_checkpoint(Module, tmp_path / "epoch=0-step=4.ckpt")
    assert_same(resumed(tmp_path, Module(), second).net.items.weight, first.net.items.weight)


def test_a_tag_on_a_revert_keeps_a_copied_pointer_alive(tmp_path):
    trainer(DeltaCheckpoint(tmp_path, "one"), max_epochs=1).fit(module := Module())
    store = DeltaStore(tmp_path / "deltastore")
    store.tag("kept", store.revert({"net.items": [3]}, 1).number)
    shutil.copy(tmp_path / "one.ckpt", tmp_path / "copy.ckpt")
    again = trainer(DeltaCheckpoint(tmp_path, "one"), max_epochs=3)
    again.fit(Module(), ckpt_path=tmp_path / "one.ckpt")
    loaded = load_from_checkpoint(Module, tmp_path / "copy.ckpt")
    assert_same(loaded.state_dict(), module.state_dict())


def test_a_damaged_later_record_keeps_no_pointer_from_loading(tmp_path):
    resumed(tmp_path, Module(), epochs=3)
    first = load_from_checkpoint(Module, tmp_path / "epoch=0-step=4.ckpt").state_dict()
    flip(tmp_path / "deltastore/versions/000000000003.json")
    assert_same(load_from_checkpoint(Module, tmp_path / "epoch=0-step=4.ckpt").state_dict(), first)


def test_a_table_inside_a_pointer_is_named_after_an_erasure(tmp_path, caplog):
    class Doubles(SavesOtherSums):
        def on_save_checkpoint(self, checkpoint):
            super().on_save_checkpoint(checkpoint)
            checkpoint["state_dict"]["net.items.weight"] = self.net.items.weight * 2

    resumed(tmp_path, Doubles())
    load_from_checkpoint(Module, tmp_path / "epoch=0-step=4.ckpt")
    assert "own copy" not in caplog.text
    DeltaStore(tmp_path / "deltastore").erase({"net.items": [17]})
    load_from_checkpoint(Module, tmp_path / "epoch=0-step=4.ckpt")
    assert "own copy of ['net.items', 'optimizer_states']" in caplog.text


@pytest.mark.parametrize("kinds", [(0, 0), (0, 1), (1, 0)])
def test_callbacks_in_one_folder_do_not_take_one_name(tmp_path, kinds):
    def run(first, second, folder):
        best = first(folder, monitor="score", mode="max", save_on_train_epoch_end=True)
        trainer(best, second(folder), max_epochs=3).fit(Module())
        return pointers(folder), load_from_checkpoint(Module, best.best_model_path).state_dict()

    def slowly(*arguments, write=callback.write_pointer):
        time.sleep(0.05)
        write(*arguments)

    with mock.patch.object(callback, "write_pointer", slowly):
        ours = run(*((DeltaCheckpoint, ModelCheckpoint)[at] for at in kinds), tmp_path / "ours")
    assert_same(ours, run(ModelCheckpoint, ModelCheckpoint, tmp_path / "own"))


def test_a_second_run_in_a_folder_keeps_only_versions_that_have_files(tmp_path):
    for _ in range(2):
        trainer(DeltaCheckpoint(tmp_path, save_last=True), max_epochs=3).fit(Module())
    assert "last-v1.ckpt" in pointers(tmp_path)
    assert [each.number for each in DeltaStore(tmp_path / "deltastore").versions()] == [3, 6]


def test_a_renamed_parameter_does_not_lose_its_optimizer_state_unnoticed(tmp_path):
    class Renamed(Module):
        def __init__(self):
            super().__init__()
            self.net.top = self.net._modules.pop("head")

        def on_load_checkpoint(self, checkpoint):
            state = checkpoint["state_dict"].items()
            checkpoint["state_dict"] = {key.replace("head", "top"): each for key, each in state}

    resumed(tmp_path, Module())
    with pytest.raises(MismatchError, match=r"at 'net\.top.*empty optimizer_states"):
        resumed(tmp_path, Renamed())


def test_the_rows_of_a_registered_table_are_loaded_and_never_left_out(tmp_path):
    class Hashed(Module):
        def __init__(self):
            super().__init__()
            self.users = HashTable()

        def on_train_batch_end(self, *_):
            self.users.update([self.global_step])

        def on_save_checkpoint(self, checkpoint):
            checkpoint["optimizer_states"][0]["note"] = "no change to the state"

    (fitting := trainer(DeltaCheckpoint(tmp_path, "one"), max_epochs=1)).fit(module := Hashed())
    loaded = load_from_checkpoint(Hashed, tmp_path / "one.ckpt").users.contents(counts=False)
    assert len(loaded) == 4 and loaded == module.users.contents(counts=False)
    again = resumed(tmp_path, Hashed(), tmp_path / "one.ckpt", epochs=1)
    assert again.users.contents() == module.users.contents()
    with pytest.raises(UnsupportedError, match=r"would lack the rows of \['users'\]"):
        fitting.save_checkpoint(tmp_path / "whole.ckpt")
