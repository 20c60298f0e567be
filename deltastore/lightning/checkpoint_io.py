"""The part of Lightning's checkpointing that all DeltaCheckpoints of one Trainer share."""

import contextlib
import sys
from collections.abc import Collection
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import CheckpointIO
from torch import Tensor

from deltastore.lightning.pointer import POINTER, follow_pointer
from deltastore.model import get_generators, set_generators
from deltastore.storage import Folder
from deltastore.training import Checkpointer


class PointerIO(CheckpointIO):
    """Wraps the Trainer's own plugin, to follow pointers. It keeps one Checkpointer per store."""

    def __init__(self, inner: CheckpointIO) -> None:
        super().__init__()
        self._inner = inner
        self._checkpointers: dict[str, tuple[Checkpointer, list[Any] | None]] = {}
        self._to_resume: tuple[str, int] | None = None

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
        checkpoint, self._to_resume = self._inner.load_checkpoint(path, *args, **kwargs), None
        if POINTER in checkpoint:
            source = follow_pointer(checkpoint, path)
            self._to_resume = source if "optimizer_states" in checkpoint else None
        return checkpoint

    def teardown(self) -> None:
        self._to_resume = None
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
                track="compare" if weights_only else "auto",
            )
            self._checkpointers[store] = checkpointer, optimizers
        return self._checkpointers[store][0]

    def restore_optimizers(self, trainer: Trainer, stores_in_use: Collection[str]) -> None:
        """Lightning has loaded the weights by now, and has made the optimizers.

        The weights and the random generators must stay as Lightning and its hooks have left them.
        """
        if self._to_resume is None:
            return
        (store, version), self._to_resume = self._to_resume, None
        module, generators = trainer.lightning_module, get_generators()
        weights = {key: each.to("cpu", copy=True) for key, each in _tensors(module).items()}
        checkpointer = self.checkpointer(trainer, store, weights_only=False)
        checkpointer.restore(version, strict=module.strict_loading)
        set_generators(generators)
        for key, tensor in _tensors(module).items():
            if not torch.equal(tensor.cpu(), weights[key]):
                tensor.copy_(weights[key])
        if str(Folder(store)) not in {str(Folder(each)) for each in stores_in_use}:
            self._close(str(Folder(store)))

    def _close(self, store: str) -> None:
        self._checkpointers.pop(store)[0].close()


def _tensors(module: torch.nn.Module) -> dict[str, Tensor]:
    state = module.state_dict().items()
    return {k: v for k, v in state if isinstance(v, Tensor) and v.layout == torch.strided}
