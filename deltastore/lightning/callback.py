"""Lightning's `ModelCheckpoint`, with a store behind its files."""

import contextlib
import itertools
import logging
import posixpath
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, get_args
from unittest import mock

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    ModelParallelStrategy,
    SingleDeviceStrategy,
)

from deltastore.errors import UnsupportedError
from deltastore.lightning.checkpoint_io import PointerIO, loads_in_place
from deltastore.lightning.pointer import Unhooked, draft_pointer, write_pointer
from deltastore.saving import Track
from deltastore.storage import Folder
from deltastore.store import Version, to_choice
from deltastore.training import PointerWriter, drop_versions, prefixed_stats, wait_for_all_pointers

log = logging.getLogger("deltastore")

_STRATEGIES = SingleDeviceStrategy | DDPStrategy | ModelParallelStrategy


class DeltaCheckpoint(ModelCheckpoint):
    """Takes the place of `ModelCheckpoint`, with the same arguments.

    Each `.ckpt` file is a small pointer to a version of the store `<dirpath>/deltastore`. Training
    goes on while the version is written. The pointer appears once that is durable, and the version
    is dropped only after its pointers have gone.

    Args:
        track: As for a `Checkpointer`.
    """

    def __init__(self, *args: Any, track: Track = "auto", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        to_choice(track, "track", get_args(Track))
        self._track = track
        self._writes_whole = self._in_place = False
        self._pointers = PointerWriter()
        self._written: dict[str, int] = {}  # The version of each pointer that this run has written.
        self._for_last: tuple[str, Future[Version]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_for_last": None}

    @property
    def _store(self) -> str:
        name = "deltastore-weights" if self.save_weights_only else "deltastore"
        return posixpath.join(str(self.dirpath), name)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        strategy = trainer.strategy
        if not isinstance(strategy, _STRATEGIES) or isinstance(strategy, DeepSpeedStrategy):
            raise UnsupportedError(
                "DeltaCheckpoint works on one device, under DDP and under ModelParallelStrategy, "
                f"and not under {type(strategy).__name__}."
            )
        super().setup(trainer, pl_module, stage)
        ours = [each for each in trainer.checkpoint_callbacks if isinstance(each, DeltaCheckpoint)]
        if self is ours[0]:
            PointerIO.of(trainer).start(trainer, {_stock_key(e): e.state_key for e in ours})
        PointerIO.of(trainer).tracking[str(Folder(self._store))] = self._track

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._in_place = loads_in_place(pl_module)
        uploading = [type(e).__name__ for e in trainer.loggers if getattr(e, "_log_model", False)]
        self._writes_whole = bool(uploading)
        if uploading and self._in_place:
            raise UnsupportedError(
                f"{uploading[0]} would upload a pointer without its store, and this model fits in "
                f"no ordinary file. Pass log_model=False, and copy {self._store} instead."
            )
        if uploading:
            log.warning("%s uploads checkpoints, so they are written whole.", uploading[0])

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        self._pointers.wait()
        trainer.strategy.barrier()

    def on_exception(self, *args: Any, **kwargs: Any) -> None:
        """Saves an ordinary file, since the other ranks may never get here."""
        with contextlib.suppress(Exception):  # The one that ends the run matters more.
            self._pointers.wait()
        if not self._in_place:
            with mock.patch.object(self, "_writes_whole", True):
                super().on_exception(*args, **kwargs)

    def _save_topk_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        wait_for_all_pointers()  # Lightning chooses names by the files that exist.
        self._pointers.wait()
        self._for_last = None
        super()._save_topk_checkpoint(*args, **kwargs)

    def _save_last_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_last_checkpoint(*args, **kwargs)
        self._for_last = None

    def _save_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        if self._writes_whole:
            super()._save_checkpoint(trainer, filepath)
            return
        # All ranks call the strategy, after the hooks have run. Only rank 0 would call a plugin.
        strategy, save_whole = trainer.strategy, trainer.strategy.save_checkpoint
        live = Unhooked(trainer.lightning_module.state_dict())

        def save(checkpoint: dict[str, Any], path: str, **options: Any) -> None:
            if path == filepath:
                self._save(trainer, checkpoint, live, path)
            else:  # A signal handler may save meanwhile, as Lightning's does under Slurm.
                save_whole(checkpoint, path, **options)

        patches: dict[str, Any] = {"save_checkpoint": save}
        state_of: Callable[[Any], dict[str, Any]] = strategy.optimizer_state
        if self._in_place:  # The strategy would gather or copy all of it.
            patches["lightning_module_state_dict"], state_of = live.weights.copy, lambda _: {}
        patches["optimizer_state"] = lambda each: live.note(each, state_of(each))
        with mock.patch.multiple(strategy, **patches):
            super()._save_checkpoint(trainer, filepath)

    def _save(
        self, trainer: Trainer, checkpoint: dict[str, Any], live: Unhooked, path: str
    ) -> None:
        plugin, name = PointerIO.of(trainer), self._name(path)
        checkpointer = plugin.checkpointer(trainer, self._store, self.save_weights_only)
        draft = draft_pointer(checkpoint, trainer.lightning_module, live, in_place=self._in_place)
        if self._for_last is not None and self._for_last[0] == name:
            save = self._for_last[1]  # A second save would wait for the first.
        else:
            last = self._next_last_name(trainer) if self.save_last is True else name
            is_shared = name != last
            extra = {"checkpoint": name} | ({"also": last} if is_shared else {})
            save = checkpointer.save(trainer.global_step, extra=extra)
            self._for_last = (last, save) if is_shared else None
            for logger in trainer.loggers:
                logger.log_metrics(prefixed_stats(checkpointer), trainer.global_step)
        if trainer.is_global_zero:
            self._pointers.after(save, partial(self._write_pointer, draft, path))
            others = (e for e in trainer.checkpoint_callbacks if not isinstance(e, DeltaCheckpoint))
            if any(getattr(each, "dirpath", None) == self.dirpath for each in others):
                wait_for_all_pointers()  # Those would not wait before they choose a name.

    def _next_last_name(self, trainer: Trainer) -> str:
        """As Lightning will choose it: the `last.ckpt` of an earlier run is left alone."""
        path = self.last_model_path or self.format_checkpoint_name({}, self.CHECKPOINT_NAME_LAST)
        if not self.last_model_path and self._enable_version_counter:
            numbers = itertools.count(self.STARTING_VERSION)
            while self.file_exists(path, trainer):
                path = self.format_checkpoint_name({}, self.CHECKPOINT_NAME_LAST, next(numbers))
        return self._name(path)

    def _write_pointer(self, draft: bytes, path: str, version: Version) -> None:
        write_pointer(draft, path, self._store, version.number)
        self._written[self._name(path)] = version.number
        self._fs.invalidate_cache()
        self._drop_versions_of(path)

    def _link_checkpoint(self, trainer: Trainer, filepath: str, linkpath: str) -> None:  # type: ignore[override]
        alone = mock.Mock(is_global_zero=True)  # The thread must not meet the other ranks.
        link = partial(super()._link_checkpoint, alone, filepath, linkpath)
        if trainer.is_global_zero:
            link() if self._writes_whole else self._pointers.then(link)

    def _remove_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        remove_file = super()._remove_checkpoint

        def remove() -> None:
            remove_file(trainer, filepath)
            if not self._fs.exists(filepath) and self._fs.exists(self._store):
                folder, name = Folder(filepath).split()
                folder.sync([name])  # Or a power cut could bring it back without its version.
                self._written.pop(self._name(filepath), None)
                self._drop_versions_of(filepath)

        if trainer.is_global_zero:
            remove() if self._writes_whole else self._pointers.then(remove)

    def _drop_versions_of(self, path: str) -> None:
        """Those that were saved for that file, and that no other file may point to."""

        def may_point(name: str, version: int) -> bool:
            if name in self._written:  # A later one is waiting for its pointer.
                return self._written[name] == version or version > max(self._written.values())
            return bool(self._fs.exists(posixpath.join(str(self.dirpath), name)))

        def is_stale(version: Version) -> bool:
            names = version.extra.values() if isinstance(version.extra, dict) else ()
            in_use = (may_point(name, version.number) for name in names)
            return self._name(path) in names and not any(in_use)

        drop_versions(self._store, is_stale)

    def _name(self, path: str) -> str:
        return posixpath.relpath(path, str(self.dirpath))

    def _find_last_checkpoints(self, trainer: Trainer) -> set[str]:
        """Lightning's own leaves out the protocol, and then looks on the local disk."""
        found = super()._find_last_checkpoints(trainer)
        if self.dirpath is None:
            return found
        return {posixpath.join(str(self.dirpath), posixpath.basename(path)) for path in found}


def _stock_key(callback: DeltaCheckpoint) -> str:
    """Under which a `ModelCheckpoint` with the same arguments keeps its state."""
    return "ModelCheckpoint" + callback.state_key.removeprefix(type(callback).__qualname__)
