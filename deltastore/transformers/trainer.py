"""Hugging Face's `Trainer`, with a store behind its `checkpoint-N` folders."""

import contextlib
import inspect
import logging
import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

import transformers
from accelerate.utils import broadcast_object_list
from transformers import Trainer, TrainerCallback, trainer_utils

from deltastore.errors import UnsupportedError
from deltastore.loading import load
from deltastore.store import Version
from deltastore.tables import keyed_tables_in
from deltastore.training import (
    Checkpointer,
    PointerWriter,
    check_undoes_no_edit,
    prefixed_stats,
    trainers_checkpointer,
)
from deltastore.transformers.folders import (
    STAGING,
    STORE,
    drop_unused_versions,
    publish,
    read_pointer,
)

log = logging.getLogger("deltastore")

_TESTED = "5.27"
_PRIVATE = {
    "_save_checkpoint": ["model", "trial"],
    "_save": ["output_dir", "state_dict"],
    "_save_optimizer_and_scheduler": ["output_dir"],
    "_load_from_checkpoint": ["resume_from_checkpoint", "model"],
    "_load_optimizer_and_scheduler": ["checkpoint"],
    "_load_best_model": [],
    "_get_output_dir": ["trial"],
    "_finalize_training": ["trial", "num_train_samples", "start_time"],
}
# The attributes by which MLflow, Neptune, Flyte, W&B, DVCLive and ClearML upload each checkpoint.
_UPLOAD_FLAGS = ("_log_artifacts", "_should_upload_checkpoint", "sync_checkpoints", "_log_model")

_Base = Trainer if TYPE_CHECKING else object


class DeltaTrainerMixin(_Base):  # type: ignore[misc, valid-type]
    """Goes before a subclass of `Trainer`: `class Ours(DeltaTrainerMixin, Seq2SeqTrainer)`.

    A `checkpoint-N` folder appears once its version is durable. The version is dropped once the
    folder has gone.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _check_release()
        self._checkpointer: Checkpointer | None = None
        self._pointers = PointerWriter()
        self._run: Path | None = None
        super().__init__(*args, **kwargs)
        refused = {
            "DeepSpeed": self.is_deepspeed_enabled,
            "FSDP": self.is_fsdp_enabled,
            "save_on_each_node": self.args.save_on_each_node,
        }
        for name in (name for name, is_used in refused.items() if is_used):
            raise UnsupportedError(f"DeltaTrainer works on one device and under DDP, not {name}.")

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._must_save_whole()  # If that is impossible, now is the time to say so.
        with contextlib.ExitStack() as stack:
            stack.callback(self._close)
            return super().train(*args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._checkpointer is not None and logs.keys() & {"loss", "train_loss"}:
            logs = logs | prefixed_stats(self._checkpointer)
        super().log(logs, *args, **kwargs)

    def _save(self, *args: Any, **kwargs: Any) -> None:
        if keyed := keyed_tables_in(self.model):
            log.warning(
                "A saved model lacks the rows of %s. Export them from the store.", list(keyed)
            )
        super()._save(*args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        run = self._run = Path(self._get_output_dir(trial))
        self._pointers.wait()
        if self.args.should_save:
            shutil.rmtree(run / STAGING, ignore_errors=True)
        if self._must_save_whole():
            log.info("This checkpoint is whole, since it is to be uploaded.")
            super()._save_checkpoint(model, trial)
            return
        staged = self._stage_the_rest(model, trial, run)
        # Whoever has made the folder, as a just-in-time checkpoint does, takes it for done next.
        (is_awaited,) = broadcast_object_list([(run / staged.name).exists()])
        save = self._attached(run).save(self.state.global_step)
        has_optimizer, best = not self.args.save_only_model, self.state.best_model_checkpoint

        def finish(version: Version) -> None:
            publish(staged, version, has_optimizer=has_optimizer)
            trainer_utils.rotate_checkpoints(str(run), self.args.save_total_limit, best, True)
            drop_unused_versions(run)

        if self.args.should_save:
            self._pointers.after(save, finish)
        if is_awaited or any(map(_expects_the_folder, self.callback_handler.callbacks)):
            self._finish_saving()

    def _stage_the_rest(self, model: Any, trial: Any, run: Path) -> Path:
        """Has the Trainer write all but the weights and the optimizer, where no resume looks."""
        state, best = self.state, self.state.best_model_checkpoint
        staged = run / STAGING / f"checkpoint-{state.global_step}"
        staged.mkdir(parents=True, exist_ok=True)
        with mock.patch.multiple(
            self,
            _get_output_dir=lambda trial: str(run / STAGING),
            _save=lambda *_, **__: None,
            _save_optimizer_and_scheduler=lambda _: None,
        ):
            super()._save_checkpoint(model, trial)
        candidate = os.path.join(
            self._get_output_dir(trial), f"checkpoint-{state.best_global_step}"
        )
        exists = state.best_global_step == state.global_step or os.path.isdir(candidate)
        state.best_model_checkpoint = candidate if exists else best
        if self.args.should_save:
            state.save_to_json(str(staged / "trainer_state.json"))
        return staged

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        pointer = read_pointer(resume_from_checkpoint)
        if pointer is None:
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        elif not (self.is_in_train and pointer.optimizer and not self.args.save_only_model):
            load(self.model if model is None else model, pointer.store, version=pointer.version)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """It loads the weights too, so that they are read only once."""
        pointer = checkpoint and read_pointer(checkpoint)
        if not pointer:
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        run = Path(self._get_output_dir(self._trial)).resolve()
        if pointer.store == str(run / STORE):
            check_undoes_no_edit(pointer.store, pointer.version)
        if pointer.optimizer and self.args.save_only_model:
            with self._attach(pointer.store, with_optimizer=True) as checkpointer:
                checkpointer.restore(pointer.version)
        elif pointer.optimizer:
            self._close()
            self._attached(run).restore(pointer.version, source=pointer.store)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._finish_saving()
        return super()._finalize_training(*args, **kwargs)

    def _load_best_model(self) -> None:
        pointer = read_pointer(self.state.best_model_checkpoint)
        if pointer is None:
            super()._load_best_model()
        else:
            load(self.model, pointer.store, version=pointer.version)
        self.accelerator.wait_for_everyone()  # Rank 0 goes on to remove folders.

    def _attached(self, run: Path) -> Checkpointer:
        if self._checkpointer is None:
            store = str(run.resolve() / STORE)
            self._checkpointer = self._attach(store, with_optimizer=not self.args.save_only_model)
        return self._checkpointer

    def _attach(self, store: str, *, with_optimizer: bool) -> Checkpointer:
        optimizer = self.optimizer if with_optimizer else None
        state = {"scheduler": self.lr_scheduler} if with_optimizer else None
        return trainers_checkpointer(self.model, store, optimizer, "auto", state)

    def _finish_saving(self) -> None:
        if self._checkpointer is not None:
            self._checkpointer.wait()
            self._pointers.wait()
            self.accelerator.wait_for_everyone()

    def _close(self) -> None:
        checkpointer, self._checkpointer = self._checkpointer, None
        with checkpointer or contextlib.nullcontext():
            self._pointers.wait()
            if self._run is not None and self.args.should_save:
                drop_unused_versions(self._run)

    def _must_save_whole(self) -> bool:
        (uploads,) = broadcast_object_list([self._uploads_checkpoints()])  # Only rank 0 knows.
        if uploads and (keyed := keyed_tables_in(self.model)):
            raise UnsupportedError(
                f"Checkpoints are to be uploaded, and no ordinary one has the rows of "
                f"{list(keyed)}. Turn the uploads off, and copy the store in {STORE} instead."
            )
        return bool(uploads)

    def _uploads_checkpoints(self) -> bool:
        callbacks = self.callback_handler.callbacks
        flags = (getattr(each, name, None) for each in callbacks for name in _UPLOAD_FLAGS)
        pushes = self.args.push_to_hub and self.args.hub_strategy != "end"
        return bool(pushes) or any(flag in (True, "checkpoint", "all") for flag in flags)


class DeltaTrainer(DeltaTrainerMixin, Trainer):  # type: ignore[misc]
    """Takes the place of `Trainer`, with the same arguments."""


def _expects_the_folder(callback: Any) -> bool:
    on_save = type(callback).on_save
    is_stock = on_save.__module__.startswith("transformers.")
    return on_save is not TrainerCallback.on_save and not is_stock


def _check_release() -> None:
    for name, arguments in _PRIVATE.items():
        method = getattr(Trainer, name, None)
        if method is None or list(inspect.signature(method).parameters)[1:] != arguments:
            raise UnsupportedError(
                f"Transformers {transformers.__version__} has another Trainer.{name} than "
                f"deltastore relies on. Use Transformers {_TESTED}."
            )
