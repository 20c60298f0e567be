"""The optimizer state of one parameter, saved under the parameter's name.

Names, unlike positions in an optimizer, stay the same when a table moves to another kernel.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from deltastore.errors import MismatchError
from deltastore.model.optimizers import Holder
from deltastore.store.format.schema import FUSED_STATE_KEYS, Column
from deltastore.store.format.tagged_json import Encoded
from deltastore.store.read.dense import DenseState
from deltastore.tables.tensors import (
    Action,
    encode_tensor,
    encode_value,
    is_dense_tensor,
    plan_copy,
    revive,
)

OPTIMIZER = "optimizer/"
_TENSOR = "optimizer-tensor/"
_VALUE = "@value"
_COLUMNS = {
    "sum": "momentum1",
    "exp_avg": "momentum1",
    "momentum_buffer": "momentum1",
    "exp_avg_sq": "momentum2",
}
# Per kind of optimizer: each column's key in the state, and its rows' shape if not the weight's.
_FROM_FUSED: dict[str, dict[str, list[Any]]] = {
    "adagrad": {"momentum1": ["sum", None]},
    "rowwiseadagrad": {"momentum1": ["sum", [1]]},
    "adam": {"momentum1": ["exp_avg", None], "momentum2": ["exp_avg_sq", None]},
}
_RESERVED = ("weight", "ids", "deleted")
# These choose an implementation for the device at hand, and are no part of the state.
_NOT_OPTIONS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
_RATES = ("lr", "initial_lr")


@dataclass(frozen=True)
class Plan:
    """`moved` state comes from another kind of kernel. It yields to others in a shared group."""

    apply: Action
    moved: bool = False


class OptimizerState(Protocol):
    def capture(self, name: str) -> dict[str, Encoded]:
        """Everything but the table's columns, as dense entries."""

    def plan(self, name: str, dense: DenseState, columns: Mapping[str, Column]) -> Plan:
        """Checks the stored state. Once applied, the table has exactly the stored `columns`."""


@dataclass(frozen=True)
class ParameterState:
    """State in a torch optimizer. That of a `table` is in columns, where it has one row per id."""

    holder: Holder
    table: bool
    outside: bool = False
    """The model does not hold the parameter, so its value is saved here."""

    @property
    def kind(self) -> str:
        return type(self.holder.optimizer).__name__.lower()

    def columns(self) -> dict[str, str]:
        """Maps column names to keys of the state."""
        shape, found = self.holder.parameter.shape, {}
        for key, value in self._state().items() if self.table else ():
            if is_dense_tensor(value) and value.shape in (shape, shape[:1], (shape[0], 1)):
                name = _COLUMNS.get(key, key)
                if isinstance(name, str) and name not in found and name not in _RESERVED:
                    found[name] = key
        return found

    def tensors(self) -> dict[str, Tensor]:
        state = self._state()
        return {name: state[key] for name, key in self.columns().items()}

    def capture(self, name: str) -> dict[str, Encoded]:
        state, shape = dict(self._state()), self.holder.parameter.shape
        columns = {}
        for column, key in self.columns().items():
            value = state.pop(key)
            columns[column] = [key, None if value.shape == shape else list(value.shape[1:])]
        tensors = {
            key: state.pop(key)
            for key, value in list(state.items())
            if isinstance(key, str) and shape and is_dense_tensor(value) and value.shape == shape
        }
        entry = {
            "kind": self.kind,
            "options": options_of(self.holder.group),
            "state": state,
            "tensors": list(tensors),
            "columns": columns,
            "shared": self._shared(),
        }
        if self.outside:
            tensors[_VALUE] = self.holder.parameter
        where = f"The optimizer state of {name!r}"
        return {
            OPTIMIZER + name: encode_value(entry, where),
            **{f"{_TENSOR}{key}/{name}": encode_tensor(t, where) for key, t in tensors.items()},
        }

    def plan(self, name: str, dense: DenseState, columns: Mapping[str, Column]) -> Plan:
        entry = stored_entry(name, dense, self.kind)
        parameter, optimizer, group = (
            self.holder.parameter,
            self.holder.optimizer,
            self.holder.group,
        )
        moved = "kernel" in entry
        if moved:
            entry = self._from_fused(name, entry, columns)
        on_device = group.get("fused") or group.get("capturable")
        state = {
            key: value.to(parameter.device)
            if isinstance(value, Tensor) and (value.ndim or on_device)
            else value
            for key, value in entry["state"].items()
        }
        copies = []
        for key in entry["tensors"]:
            stored = f"{_TENSOR}{key}/{name}"
            state[key] = self._tensor(key, None, (dense.tensor_type(stored) or ("",))[0])
            copies.append(plan_copy(dense, stored, state[key], f"{key} of {name!r}"))
        if self.outside:
            copies.append(plan_copy(dense, f"{_TENSOR}{_VALUE}/{name}", parameter, name))
        for column, (key, shape) in entry["columns"].items():
            state[key] = self._tensor(key, shape, columns[column].dtype)

        def apply() -> None:
            # TorchRec's wrappers hold on to these dicts, so they are changed in place.
            if state:
                own = optimizer.state.setdefault(parameter, {})
                own.clear()
                own.update(state)
            else:
                optimizer.state.pop(parameter, {}).clear()
            for key in self._shared():
                del optimizer.state[key]
            optimizer.state.update(entry["shared"])
            for copy in copies:
                copy()
            load_options(group, entry["options"], moved)

        return Plan(apply, moved)

    def _from_fused(
        self, name: str, entry: dict[str, Any], columns: Mapping[str, Column]
    ) -> dict[str, Any]:
        keys = _FROM_FUSED.get(self.kind, {})
        if keys.keys() != columns.keys() & FUSED_STATE_KEYS:
            raise MismatchError(
                f"{name!r} has the optimizer columns {list(columns)} in the store, and "
                f"{type(self.holder.optimizer).__name__} has {list(keys)}. Use a fused kernel."
            )
        state = {"step": torch.tensor(float(entry["kernel"]["iter"]))} if keys else {}
        return {**entry, "state": state, "tensors": [], "columns": keys, "shared": {}}

    def _tensor(self, key: str, row_shape: list[int] | None, dtype: str) -> Tensor:
        """The state's own tensor if it fits, and else a new one."""
        parameter, own = self.holder.parameter.detach(), self._state().get(key)
        shape = parameter.shape if row_shape is None else (len(parameter), *row_shape)
        kind = getattr(torch, dtype)
        if own is not None and is_dense_tensor(own) and (own.shape, own.dtype) == (shape, kind):
            return own  # type: ignore[no-any-return]
        if row_shape is None:
            return torch.empty_like(parameter, dtype=kind)
        return torch.empty(shape, dtype=kind, device=parameter.device)

    def _shared(self) -> dict[Any, Any]:
        """State that belongs to no parameter goes with the optimizer's first."""
        optimizer = self.holder.optimizer
        first = next(p for group in optimizer.param_groups for p in group["params"])
        state = optimizer.state.items() if first is self.holder.parameter else ()
        return {key: value for key, value in state if not isinstance(key, Tensor)}

    def _state(self) -> dict[Any, Any]:
        state: dict[Any, Any] = self.holder.optimizer.state.get(self.holder.parameter, {})
        return state


def stored_entry(name: str, dense: DenseState, kind: str) -> dict[str, Any]:
    entry: dict[str, Any] = dense.value(OPTIMIZER + name, revive)
    if entry["kind"] != kind:
        raise MismatchError(
            f"{name!r} has the optimizer {kind} in the model, but {entry['kind']} in the store. "
            "Use the same kind of optimizer."
        )
    return entry


def options_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in group.items() if k not in _NOT_OPTIONS and not callable(v)}


def load_options(group: dict[str, Any], options: Mapping[str, Any], moved: bool) -> None:
    for key, value in options.items():
        if moved and key not in _RATES:
            continue
        if isinstance(group.get(key), Tensor) and isinstance(value, Tensor):
            group[key].copy_(value)
        else:
            group[key] = value
