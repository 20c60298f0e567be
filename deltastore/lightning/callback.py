"""Lightning's `ModelCheckpoint`, with a store behind its files."""

import logging
import posixpath
from typing import Any, get_args
from unittest import mock

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy

from deltastore.errors import DeltaStoreError, UnsupportedError
from deltastore.lightning.checkpoint_io import PointerIO
from deltastore.lightning.pointer import write_pointer
from deltastore.saving import Track
from deltastore.storage import Folder
from deltastore.store import DeltaStore, to_choice
from deltastore.tables import is_sharded

log = logging.getLogger("deltastore")


class DeltaCheckpoint(ModelCheckpoint):
    """Takes the place of `ModelCheckpoint`, with the same arguments.

    Each `.ckpt` file is a small pointer to a version of the store `<dirpath>/deltastore`. A version
    is durable before its pointer appears, and is dropped only after that has gone.

    Args:
        track: As for a `Checkpointer`.
    """

    def __init__(self, *args: Any, track: Track = "auto", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        to_choice(track, "track", get_args(Track))
        self._track = track
        self._after_exception = False

    @property
    def _store(self) -> str:
        name = "deltastore-weights" if self.save_weights_only else "deltastore"
        return posixpath.join(str(self.dirpath), name)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        strategy = trainer.strategy
        whole_models = isinstance(strategy, SingleDeviceStrategy | DDPStrategy)
        if not whole_models or isinstance(strategy, DeepSpeedStrategy):
            raise UnsupportedError(
                f"DeltaCheckpoint works on one device and under DDP, and not under "
                f"{type(strategy).__name__}. Use a Checkpointer in a callback of your own."
            )
        super().setup(trainer, pl_module, stage)
        PointerIO.of(trainer)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if any(map(is_sharded, pl_module.state_dict().values())):
            raise UnsupportedError(
                "DeltaCheckpoint needs the whole model on each rank, and this one is sharded. Use "
                "a Checkpointer in a callback of your own."
            )
        ours = [each for each in trainer.checkpoint_callbacks if isinstance(each, DeltaCheckpoint)]
        PointerIO.of(trainer).start_fit(trainer, {each._store: each._track for each in ours})

    def on_exception(self, *args: Any, **kwargs: Any) -> None:
        """Saves an ordinary file, since the other ranks may never get here."""
        with mock.patch.object(self, "_after_exception", True):
            super().on_exception(*args, **kwargs)

    def _save_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        # All ranks call the strategy, after the hooks have run. Only rank 0 would call a plugin.
        save_whole = trainer.strategy.save_checkpoint

        def save(checkpoint: dict[str, Any], path: str, **options: Any) -> None:
            if path == filepath and not self._after_exception:
                self._save(trainer, checkpoint, path)
            else:  # A signal handler may save meanwhile, as Lightning's does under Slurm.
                save_whole(checkpoint, path, **options)

        with mock.patch.object(trainer.strategy, "save_checkpoint", save):
            super()._save_checkpoint(trainer, filepath)

    def _save(self, trainer: Trainer, checkpoint: dict[str, Any], path: str) -> None:
        plugin, extra = PointerIO.of(trainer), self._extra(path)
        checkpointer = plugin.checkpointer(trainer, self._store, self.save_weights_only)
        version = checkpointer.save(trainer.global_step, extra=extra).result()
        if trainer.is_global_zero:
            live = trainer.lightning_module.state_dict()
            write_pointer(checkpoint, live, path, self._store, version.number)
            self._fs.invalidate_cache()
            self._drop_versions_of(path, but=version.number)

    def _remove_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        super()._remove_checkpoint(trainer, filepath)
        if trainer.is_global_zero and not self._fs.exists(filepath):
            folder, name = Folder(filepath).split()
            folder.sync([name])  # Or a power cut could bring the pointer back without its version.
            self._drop_versions_of(filepath)

    def _drop_versions_of(self, path: str, but: int | None = None) -> None:
        """All that were saved for that file, but for the store's newest and the tagged."""
        store, extra = DeltaStore(self._store), self._extra(path)
        try:
            older = [each for each in store.versions()[:-1] if each.number != but]
            stale = [each.number for each in older if each.extra == extra and not each.tags]
            if stale:
                store.drop(*stale)
        except DeltaStoreError as error:
            log.warning("The space of %s was not freed: %s", Folder(path), error)

    def _extra(self, path: str) -> dict[str, str]:
        return {"checkpoint": posixpath.relpath(path, str(self.dirpath))}

    def _find_last_checkpoints(self, trainer: Trainer) -> set[str]:
        """Lightning's own leaves out the protocol, and then looks on the local disk."""
        found = super()._find_last_checkpoints(trainer)
        if self.dirpath is None:
            return found
        return {posixpath.join(str(self.dirpath), posixpath.basename(path)) for path in found}
