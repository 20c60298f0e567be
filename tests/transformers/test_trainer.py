import os
import shutil
import signal
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import Seq2SeqTrainer, Trainer, TrainerCallback, TrainingArguments
from transformers.integrations.integration_utils import WandbLogModel
from transformers.trainer_jit_checkpoint import CheckpointManager

from deltastore import ConflictError, DeltaStore, NoStoreError, StorageError, UnsupportedError
from deltastore.store.write import Committer
from deltastore.transformers.trainer import DeltaTrainer, DeltaTrainerMixin
from tests.support.hash_table import HashTable
from tests.support.hugging_face import state_of, trainer
from tests.support.processes import on_ranks
from tests.support.states import assert_same

BEST = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}


def folders(folder):
    return sorted(int(path.name.partition("-")[2]) for path in folder.glob("checkpoint-*"))


class Kills(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 9:
            if dist.is_initialized():
                dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)


def job(runs):
    rank, size = dist.get_rank(), dist.get_world_size()
    if size > 1:
        os.environ.update(
            RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2"
        )
        os.environ.update(MASTER_ADDR="127.0.0.1")
    else:
        dist.destroy_process_group()
    states = []
    for kind, folder, how in runs:
        made = trainer(
            kind,
            folder,
            *[Kills()] * (how == "killed"),
            seed=how == "resumed",
            save_total_limit=2,
            **BEST,
        )
        made.train(resume_from_checkpoint=how == "resumed")
        states.append(state_of(made))
    if size == 1:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return states


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_killed_run_resumes_to_the_same_end_and_keeps_the_best(tmp_path, ranks):
    ours, own = tmp_path / "ours", tmp_path / "own"
    on_ranks(ranks, job, [(DeltaTrainer, ours, "killed")], may_die=range(ranks))
    assert folders(ours) in ([4, 6], [4, 6, 8], [4, 8])
    for resumed, unbroken in on_ranks(
        ranks, job, [(DeltaTrainer, ours, "resumed"), (Trainer, own, "")]
    ):
        assert_same(resumed, unbroken)
    assert folders(ours) == folders(own) == [4, 12]
    store = DeltaStore(ours / "_deltastore")
    assert [version.step for version in store.versions()] == [4, 12] and store.verify().ok
    assert sum(path.stat().st_size for path in ours.glob("checkpoint-4/*")) < 60_000


def test_deltas_stats_and_an_ordinary_final_model(tmp_path):
    class Ours(DeltaTrainerMixin, Seq2SeqTrainer):
        pass

    with mock.patch.object(TrainingArguments, "generation_config", None, create=True):
        made = trainer(Ours, tmp_path)
    made.train()
    first, *later = DeltaStore(tmp_path / "_deltastore").versions()
    assert len(later) == 5 and all(each.bytes < first.bytes / 20 for each in later)
    assert made.state.log_history[-1]["deltastore/saves"] == 6
    made.save_model(tmp_path / "final")
    assert_same(load_file(tmp_path / "final/model.safetensors"), dict(made.model.state_dict()))


@pytest.mark.parametrize(
    ("first", "options"),
    [(Trainer, {}), (DeltaTrainer, {}), (DeltaTrainer, {"save_only_model": True})],
)
def test_it_resumes_from_another_folder_as_the_trainer_does(tmp_path, first, options):
    states = []
    for name, before, after in (("ours", first, DeltaTrainer), ("own", Trainer, Trainer)):
        trainer(before, tmp_path / name, **options).train()
        resumed = trainer(after, tmp_path / f"{name}-2", seed=1, **options)
        resumed.train(str(tmp_path / name / "checkpoint-6"))
        states.append(state_of(resumed))
    assert_same(*states)


def test_training_goes_on_and_no_folder_appears_until_the_version_is_durable(tmp_path):
    append, may_commit, seen = Committer.append, threading.Event(), []

    def slow(*arguments, **options):
        assert may_commit.wait(60)
        return append(*arguments, **options)

    class Looks(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 3:
                seen.append(folders(tmp_path))
                may_commit.set()

    class Uploads(TrainerCallback):
        def on_save(self, args, state, control, **_):
            assert Path(args.output_dir, f"checkpoint-{state.global_step}").is_dir()

    with mock.patch.object(Committer, "append", slow):
        trainer(DeltaTrainer, tmp_path, Looks(), max_steps=4).train()
    assert seen == [[]] and folders(tmp_path) == [2, 4]
    trainer(DeltaTrainer, tmp_path / "second", Uploads(), max_steps=4).train()


def test_a_failed_save_removes_no_older_folder(tmp_path):
    trainer(DeltaTrainer, tmp_path, max_steps=2).train()
    failing = mock.patch.object(Committer, "append", side_effect=StorageError("No space."))
    with failing, pytest.raises(StorageError):
        trainer(DeltaTrainer, tmp_path, save_total_limit=1).train(True)
    assert folders(tmp_path) == [2]
    shutil.rmtree(tmp_path / "_deltastore")
    with pytest.raises(NoStoreError, match=f"points to version 1 of {tmp_path}/_deltastore"):
        trainer(DeltaTrainer, tmp_path).train(True)


@pytest.mark.parametrize(
    ("flag", "value", "is_whole"),
    [
        ("_log_model", WandbLogModel.CHECKPOINT, True),
        ("_log_model", WandbLogModel.END, False),
        ("_log_artifacts", True, True),
        ("hub_strategy", "every_save", True),
        ("hub_strategy", "end", False),
    ],
)
def test_what_is_uploaded_loads_by_itself(tmp_path, flag, value, is_whole):
    setattr(callback := TrainerCallback(), flag, value)
    made = trainer(DeltaTrainer, tmp_path, callback, max_steps=2)
    if flag == "hub_strategy":
        made.args.push_to_hub, made.args.hub_strategy = True, value
    with mock.patch.object(made, "_push_from_checkpoint"):
        made.train()
    assert (tmp_path / "checkpoint-2/model.safetensors").exists() == is_whole
    assert all(path.name.startswith(("_", "checkpoint-")) for path in tmp_path.iterdir())


def test_another_release_is_refused_at_the_start(tmp_path):
    changed = mock.patch.object(Trainer, "_load_best_model", lambda self, path: None)
    with changed, pytest.raises(UnsupportedError, match=r"_load_best_model.*Use Transformers"):
        trainer(DeltaTrainer, tmp_path)


def test_a_checkpoint_keeps_a_revert_for_as_long_as_it_lasts(tmp_path):
    trainer(DeltaTrainer, tmp_path, max_steps=4).train()
    store = DeltaStore(tmp_path / "_deltastore")
    store.revert({"items": range(20_000)}, 1)
    trainer(DeltaTrainer, tmp_path, max_steps=6).train(True)
    assert not any(version.abandoned for version in store.versions())
    (made := trainer(DeltaTrainer, tmp_path))._load_from_checkpoint(str(tmp_path / "checkpoint-4"))
    assert (
        store.read("items", version=1).columns["weight"] == made.model.items.weight.data.numpy()
    ).all()


def test_a_resume_that_would_undo_a_rollback_is_refused(tmp_path):
    trainer(DeltaTrainer, tmp_path, max_steps=4).train()
    (store := DeltaStore(tmp_path / "_deltastore")).rollback(1)
    with pytest.raises(ConflictError, match="rollback, at step 2"):
        trainer(DeltaTrainer, tmp_path, max_steps=6).train(True)
    trainer(DeltaTrainer, tmp_path, max_steps=4).train(str(tmp_path / "checkpoint-2"))
    assert store.versions()[-1].step == 4


def test_users_own_files_stay_in_a_folder_and_old_weights_do_not(tmp_path):
    class Ours(DeltaTrainer):
        def save_model(self, folder, **options):
            super().save_model(folder, **options)
            Path(folder, "ema").write_text("kept")

    class Predicts(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            (folder := tmp_path / f"checkpoint-{state.global_step}").mkdir(exist_ok=True)
            (folder / "predictions").write_text("kept")

    trainer(Trainer, tmp_path, max_steps=1).train()
    (tmp_path / "checkpoint-1/trainer_state.json").unlink()  # It was killed.
    trainer(Ours, tmp_path, Predicts(), max_steps=2, save_steps=1).train()
    assert not (tmp_path / "checkpoint-1/model.safetensors").exists()
    assert all(
        (tmp_path / "checkpoint-2" / n).read_text() == "kept" for n in ("ema", "predictions")
    )


def test_a_just_in_time_checkpoint_is_done_when_its_marker_goes(tmp_path):
    class Preempted(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 1:
                CheckpointManager(made).execute_jit_checkpoint()
                seen.extend(path.name for path in (tmp_path / "checkpoint-1").iterdir())

    made, seen = trainer(DeltaTrainer, tmp_path, Preempted(), max_steps=2), []
    made.train()
    assert "deltastore-pointer.json" in seen and "checkpoint-is-incomplete.txt" not in seen


def test_the_rows_of_a_registered_table_are_never_left_out_unnoticed(tmp_path, caplog):
    (uploader := TrainerCallback())._log_artifacts = True
    made = trainer(DeltaTrainer, tmp_path, uploader)
    made.model.users = HashTable()
    with pytest.raises(UnsupportedError, match=r"rows of \['users'\]"):
        made.train()
    assert made.state.global_step == 0
    made.save_model(tmp_path / "final")
    assert "lacks the rows of ['users']" in caplog.text
