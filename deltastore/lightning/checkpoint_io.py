"""The part of Lightning's checkpointing that all DeltaCheckpoints of one Trainer share."""

import contextlib
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn
from unittest import mock

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import CheckpointIO
from torch import Tensor

from deltastore.errors import UnsupportedError
from deltastore.lightning.pointer import POINTER, follow_pointer
from deltastore.model import get_generators, set_generators
from deltastore.saving import Track
from deltastore.storage import Folder
from deltastore.training import Checkpointer


@dataclass(frozen=True)
class _StoredOptimizers:
    """Stands for a loaded pointer's `optimizer_states`, until the optimizers exist."""

    store: str
    version: int

    def __getitem__(self, at: int) -> NoReturn:
        raise UnsupportedError(
            "Under DeltaCheckpoint, optimizer_states can be replaced but not read. Change the "
            "optimizers in on_train_start."
        )


class PointerIO(CheckpointIO):
    """Wraps the Trainer's own plugin, to follow pointers. It keeps one Checkpointer per store."""

    def __init__(self, inner: CheckpointIO) -> None:
        super().__init__()
        self._inner = inner
        self._checkpointers: dict[str, tuple[Checkpointer, list[Any] | None]] = {}
        self._tracking: dict[str, Track] = {}  # By store, for this fit.
        self._patches = contextlib.ExitStack()

    @staticmethod
    def of(trainer: Trainer) -> "PointerIO":
        plugin = trainer.strategy.checkpoint_io
        if not isinstance(plugin, PointerIO):
            plugin = trainer.strategy.checkpoint_io = PointerIO(plugin)
        return plugin

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._inner.save_checkpoint(*args, **kwargs)

    def remove_checkpoint(self, path: Any) -> None:
        self._inner.remove_checkpoint(path)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = self._inner.load_checkpoint(path, *args, **kwargs)
        if POINTER in checkpoint:
            has_optimizers = checkpoint[POINTER]["optimizers"]
            store, version = follow_pointer(checkpoint, path)
            if has_optimizers:
                checkpoint["optimizer_states"] = _StoredOptimizers(store, version)
        return checkpoint

    def start_fit(self, trainer: Trainer, tracking: Mapping[str, Track]) -> None:
        """`tracking` has each callback's store and its `track`."""
        self._tracking = {str(Folder(store)): track for store, track in tracking.items()}
        self._patches.close()
        strategy = trainer.strategy
        load = partial(self._load_optimizers, trainer, strategy.load_optimizer_state_dict)
        self._patches.enter_context(mock.patch.object(strategy, "load_optimizer_state_dict", load))

    def teardown(self) -> None:
        self._patches.close()
        with contextlib.ExitStack() as stack:
            stack.callback(self._inner.teardown)
            for store in list(self._checkpointers):
                stack.callback(self._close, store)

    def checkpointer(self, trainer: Trainer, store: str, weights_only: bool) -> Checkpointer:
        """Lightning's callbacks may swap the optimizers, and then a new one takes over."""
        store, optimizers = str(Folder(store)), None if weights_only else list(trainer.optimizers)
        if store in self._checkpointers and self._checkpointers[store][1] != optimizers:
            self._close(store)
        if store not in self._checkpointers:
            checkpointer = Checkpointer(
                trainer.lightning_module,
                store,
                optimizer=optimizers,
                keep_last=sys.maxsize,  # It compacts, and Lightning says what to drop.
                start_over=True,
                track=self._tracking.get(store, "auto"),
            )
            self._checkpointers[store] = checkpointer, optimizers
        return self._checkpointers[store][0]

    def _load_optimizers(
        self, trainer: Trainer, load_whole: Callable[..., None], checkpoint: Mapping[str, Any]
    ) -> None:
        """The weights and the random generators stay as Lightning and its hooks have left them."""
        stored = checkpoint["optimizer_states"]
        if not isinstance(stored, _StoredOptimizers):
            load_whole(checkpoint)
            return
        store, version = str(Folder(stored.store)), stored.version
        module, generators = trainer.lightning_module, get_generators()
        weights = {key: each.to("cpu", copy=True) for key, each in _tensors(module).items()}
        checkpointer = self.checkpointer(trainer, store, weights_only=False)
        checkpointer.restore(version, strict=module.strict_loading)
        set_generators(generators)
        for key, tensor in _tensors(module).items():
            if not torch.equal(tensor.cpu(), weights[key]):
                tensor.copy_(weights[key])
        if store not in self._tracking:
            self._close(store)

    def _close(self, store: str) -> None:
        self._checkpointers.pop(store)[0].close()


def _tensors(module: torch.nn.Module) -> dict[str, Tensor]:
    state = module.state_dict().items()
    return {k: v for k, v in state if isinstance(v, Tensor) and v.layout == torch.strided}
