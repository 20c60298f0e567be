"""The part of Lightning's checkpointing that all DeltaCheckpoints of one Trainer share."""

import contextlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn
from unittest import mock

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from torch import Tensor

from deltastore.errors import MismatchError, UnsupportedError
from deltastore.lightning.pointer import POINTER, state_dict_of, version_of
from deltastore.loading import load
from deltastore.model import LiveModel
from deltastore.saving import Track
from deltastore.storage import Folder
from deltastore.store.format import weight_key
from deltastore.tables import is_sharded, keyed_tables_in
from deltastore.training import (
    Checkpointer,
    check_undoes_no_edit,
    trainers_checkpointer,
    wait_for_all_pointers,
)


@dataclass(frozen=True)
class _StoredWeights:
    """Stands for the `state_dict` of a model that is loaded in place."""

    store: str
    version: int


@dataclass(frozen=True)
class _StoredOptimizers:
    """Stands for a loaded pointer's `optimizer_states`, until the optimizers exist."""

    store: str
    version: int
    groups: Mapping[int, list[dict[str, Any]]]

    def __getitem__(self, at: int) -> NoReturn:
        raise UnsupportedError(
            "Under DeltaCheckpoint, optimizer_states can be replaced but not read. Change the "
            "optimizers in on_train_start."
        )


class PointerIO(CheckpointIO):
    """Wraps the Trainer's own plugin, to follow pointers. It keeps one Checkpointer per store."""

    def __init__(self, strategy: Strategy) -> None:
        super().__init__()
        self._inner, self._strategy = strategy.checkpoint_io, strategy
        self._checkpointers: dict[str, tuple[Checkpointer, list[Any] | None]] = {}
        self.tracking: dict[str, Track] = {}  # By the store of each callback.
        self._patches = contextlib.ExitStack()

    @staticmethod
    def of(trainer: Trainer) -> "PointerIO":
        plugin = trainer.strategy.checkpoint_io
        if not isinstance(plugin, PointerIO):
            plugin = trainer.strategy.checkpoint_io = PointerIO(trainer.strategy)
        return plugin

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        module = self._strategy.lightning_module
        if "state_dict" in checkpoint and module and (keyed := keyed_tables_in(module)):
            raise UnsupportedError(
                f"An ordinary checkpoint file would lack the rows of {list(keyed)}. Save through "
                "DeltaCheckpoint alone, with no Tuner or OnExceptionCheckpoint, and export from "
                "its store."
            )
        self._inner.save_checkpoint(checkpoint, *args, **kwargs)

    def remove_checkpoint(self, path: Any) -> None:
        self._inner.remove_checkpoint(path)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self._followed(self._read(path, *args, **kwargs), path, in_place=False)

    def start(self, trainer: Trainer, state_keys: Mapping[str, str]) -> None:
        """`state_keys` maps that of a `ModelCheckpoint` to that of the callback in its place."""
        self._patches.close()
        self.tracking, strategy = {}, trainer.strategy
        patches: dict[str, Callable[..., Any]] = {
            "load_checkpoint": partial(self._load, state_keys),
            "load_model_state_dict": self._load_weights,
            "load_optimizer_state_dict": self._load_optimizers,
        }
        for name, method in patches.items():
            patch = partial(method, trainer, getattr(strategy, name))
            self._patches.enter_context(mock.patch.object(strategy, name, patch))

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
            track = self.tracking.get(store, "auto")
            checkpointer = trainers_checkpointer(trainer.lightning_module, store, optimizers, track)
            self._checkpointers[store] = checkpointer, optimizers
        return self._checkpointers[store][0]

    def _read(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        wait_for_all_pointers()
        return self._inner.load_checkpoint(path, *args, **kwargs)

    def _followed(self, checkpoint: dict[str, Any], path: Any, *, in_place: bool) -> dict[str, Any]:
        if POINTER in checkpoint:
            store, snapshot = version_of(checkpoint, path)
            pointer, number = checkpoint.pop(POINTER), snapshot.record.number
            if self._resumes_from(path) and str(Folder(store)) in self.tracking:
                check_undoes_no_edit(store, number)
            if in_place and any(map(torch.is_tensor, pointer["values"].values())):
                raise UnsupportedError(f"A hook has changed weights in {path}. Load it unsharded.")
            checkpoint["state_dict"] = (
                _StoredWeights(store, number) if in_place else state_dict_of(pointer, snapshot)
            )
            if pointer["optimizers"]:
                groups = pointer.get("groups", {})
                checkpoint["optimizer_states"] = _StoredOptimizers(store, number, groups)
        return checkpoint

    def _resumes_from(self, path: Any) -> bool:
        trainer = getattr(self._strategy.lightning_module, "_trainer", None)
        return bool(trainer and trainer.state.fn == "fit" and str(trainer.ckpt_path) == str(path))

    def _load(
        self,
        state_keys: Mapping[str, str],
        trainer: Trainer,
        load_whole: Callable[..., dict[str, Any]],
        path: Any,
        *args: Any,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """ModelParallelStrategy loads its own files into the model as it reads them."""
        is_parallel = isinstance(trainer.strategy, ModelParallelStrategy)
        in_place = is_parallel or loads_in_place(trainer.lightning_module)
        read = self._read(path, *args, **kwargs) if in_place and not os.path.isdir(path) else {}
        if POINTER in read:
            checkpoint = self._followed(read, path, in_place=True)
        else:
            checkpoint = load_whole(path, *args, **kwargs)
        states, in_use = checkpoint.get("callbacks", {}), {e.state_key for e in trainer.callbacks}  # type: ignore[attr-defined]
        for stock, own in state_keys.items():
            if stock in states and stock not in in_use and own not in states:
                states[own] = states.pop(stock)
        return checkpoint

    def _load_weights(
        self,
        trainer: Trainer,
        load_whole: Callable[..., None],
        checkpoint: Mapping[str, Any],
        strict: bool = True,
    ) -> None:
        stored = checkpoint.get("state_dict")
        if not isinstance(stored, _StoredWeights):
            load_whole(checkpoint, strict=strict)
            return
        optimizers = checkpoint.get("optimizer_states")
        is_last_call = (
            trainer.state.fn == "fit" and not trainer.strategy.lightning_restore_optimizer
        )
        if is_last_call and isinstance(optimizers, _StoredOptimizers):
            self._restore(trainer, optimizers)
        else:
            load(trainer.lightning_module, stored.store, version=stored.version, strict=strict)

    def _load_optimizers(
        self, trainer: Trainer, load_whole: Callable[..., None], checkpoint: Mapping[str, Any]
    ) -> None:
        """An unsharded model's weights stay as Lightning and its hooks have left them."""
        stored, module = checkpoint["optimizer_states"], trainer.lightning_module
        if not isinstance(stored, _StoredOptimizers):
            load_whole(checkpoint)
        elif isinstance(checkpoint["state_dict"], _StoredWeights):
            self._restore(trainer, stored)
        else:
            weights = {key: each.to("cpu", copy=True) for key, each in _tensors(module).items()}
            self._restore(trainer, stored, has_weights=True)
            for key, tensor in _tensors(module).items():
                if not torch.equal(tensor.cpu(), weights[key]):
                    tensor.copy_(weights[key])

    def _restore(
        self, trainer: Trainer, stored: _StoredOptimizers, *, has_weights: bool = False
    ) -> None:
        store = str(Folder(stored.store))
        checkpointer = self.checkpointer(trainer, store, weights_only=False)
        try:
            checkpointer.restore(stored.version, strict=trainer.lightning_module.strict_loading)
        except MismatchError:
            if not has_weights:
                raise
            _restore_optimizers(trainer, checkpointer, stored.version)
        for at, groups in stored.groups.items():
            for group, saved in zip(trainer.optimizers[at].param_groups, groups, strict=True):
                group.update({key: value for key, value in saved.items() if key != "params"})
        if store not in self.tracking:
            self._close(store)

    def _close(self, store: str) -> None:
        self._checkpointers.pop(store)[0].close()


def _restore_optimizers(trainer: Trainer, checkpointer: Checkpointer, version: int) -> None:
    """Hooks may have dealt with weights that do not fit. Only the trained ones matter here."""
    restored = checkpointer.restore(version, strict=False)
    assert restored is not None
    trained = LiveModel(trainer.lightning_module, trainer.optimizers).stepped
    for key in restored.skipped:
        if key.startswith("optimizer") or key in trained or weight_key(key) in trained:
            raise MismatchError(
                f"The optimizers do not fit the checkpoint, at {key!r}. Their state goes by the "
                "parameters' names. Keep those, or empty optimizer_states in on_load_checkpoint."
            ) from None


def loads_in_place(module: torch.nn.Module) -> bool:
    """Whether no rank's `state_dict` has all of the model."""
    return bool(keyed_tables_in(module)) or any(map(is_sharded, module.state_dict().values()))


def _tensors(module: torch.nn.Module) -> dict[str, Tensor]:
    state = module.state_dict().items()
    return {k: v for k, v in state if isinstance(v, Tensor) and v.layout == torch.strided}
