"""One parameter's state in a torch optimizer, saved under the parameter's name.

Names, unlike positions in an optimizer, stay the same when a table moves to another kernel.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from deltastore.errors import MismatchError
from deltastore.store.format import FUSED_STATE_KEYS, OPTIMIZER, OPTIMIZER_TENSOR, Column, Encoded
from deltastore.store.read import DenseState
from deltastore.tables import (
    Holder,
    StatePlan,
    encode_tensor,
    encode_value,
    is_dense_tensor,
    load_options,
    options_of,
    plan_copy,
    stored_entry,
)

_VALUE = "@value"
# To take over a fused kernel's state. Per kind of optimizer and column: its key in torch's state,
# and the shape of its rows if that is not the weight's.
_FROM_FUSED: dict[str, dict[str, list[Any]]] = {
    "adagrad": {"momentum1": ["sum", None]},
    "rowwiseadagrad": {"momentum1": ["sum", [1]]},
    "adam": {"momentum1": ["exp_avg", None], "momentum2": ["exp_avg_sq", None]},
}


@dataclass(frozen=True)
class ParameterState:
    """The state goes to three places.

    - For a table, tensors with one row per id are its columns.
    - Other tensors that are shaped like the parameter are entries of their own, because they may
      be sharded as it is. So is the parameter itself, if it is not `in_model`.
    - The rest is one entry, along with the group's options.
    """

    holder: Holder
    is_table: bool
    in_model: bool

    @property
    def kind(self) -> str:
        return type(self.holder.optimizer).__name__.lower()

    def capture(self, name: str) -> dict[str, Encoded]:
        state, shape = dict(self.holder.state), self.holder.parameter.shape
        columns = {}
        if self.is_table:
            for column, key in self.holder.columns().items():
                value = state.pop(key)
                columns[column] = [key, None if value.shape == shape else list(value.shape[1:])]
        tensors = {}
        for key, value in list(state.items()):
            if isinstance(key, str) and shape and is_dense_tensor(value) and value.shape == shape:
                tensors[key] = state.pop(key)
        entry = {
            "kind": self.kind,
            "options": options_of(self.holder.group),
            "state": state,
            "tensors": list(tensors),
            "columns": columns,
            "shared": self._shared(),
        }
        if not self.in_model:
            tensors[_VALUE] = self.holder.parameter
        where = f"The optimizer state of {name!r}"
        entries = {OPTIMIZER + name: encode_value(entry, where)}
        for key, tensor in tensors.items():
            entries[_tensor_key(key, name)] = encode_tensor(tensor, where)
        return entries

    def plan(self, name: str, dense: DenseState, columns: Mapping[str, Column]) -> StatePlan:
        entry, parameter = stored_entry(name, dense, self.kind), self.holder.parameter
        converted = "kernel" in entry  # A fused kernel saved it.
        if converted:
            entry = self._from_fused(name, entry, columns)
        state = {key: self._to_device(value) for key, value in entry["state"].items()}
        copies = []
        for key in entry["tensors"]:
            dtype, _ = dense.tensor_type(_tensor_key(key, name)) or ("", ())
            state[key] = self._tensor(key, None, dtype)
            copies.append(
                plan_copy(dense, _tensor_key(key, name), state[key], f"{key} of {name!r}")
            )
        if not self.in_model:
            copies.append(plan_copy(dense, _tensor_key(_VALUE, name), parameter, name))
        for column, (key, row_shape) in entry["columns"].items():
            state[key] = self._tensor(key, row_shape, columns[column].dtype)

        def apply() -> None:
            for copy in copies:
                copy()
            load_options(self.holder.group, entry["options"], converted)

        return StatePlan(apply, partial(self._install, state, entry["shared"]), converted)

    def _install(self, state: Mapping[Any, Any], shared: Mapping[Any, Any]) -> None:
        # TorchRec's wrappers hold on to these dicts, so they are changed in place.
        optimizer, parameter = self.holder.optimizer, self.holder.parameter
        if state:
            own = optimizer.state.setdefault(parameter, {})
            own.clear()
            own.update(state)
        else:
            optimizer.state.pop(parameter, {}).clear()
        for key in self._shared():
            del optimizer.state[key]
        optimizer.state.update(shared)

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

    def _to_device(self, value: Any) -> Any:
        """As in torch's own loading, a step count stays on the CPU unless the group needs it."""
        group = self.holder.group
        if isinstance(value, Tensor) and (
            value.ndim or group.get("fused") or group.get("capturable")
        ):
            return value.to(self.holder.parameter.device)
        return value

    def _tensor(self, key: str, row_shape: list[int] | None, dtype_name: str) -> Tensor:
        """The state's own tensor if it fits, and else a new one."""
        parameter, own = self.holder.parameter.detach(), self.holder.state.get(key)
        shape = parameter.shape if row_shape is None else (len(parameter), *row_shape)
        dtype = getattr(torch, dtype_name)
        if own is not None and is_dense_tensor(own) and (own.shape, own.dtype) == (shape, dtype):
            return cast(Tensor, own)
        if row_shape is None:
            return torch.empty_like(parameter, dtype=dtype)
        return torch.empty(shape, dtype=dtype, device=parameter.device)

    def _shared(self) -> dict[Any, Any]:
        """State that belongs to no parameter is saved with the optimizer's first one."""
        optimizer = self.holder.optimizer
        first = next(p for group in optimizer.param_groups for p in group["params"])
        if first is not self.holder.parameter:
            return {}
        return {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}


def _tensor_key(key: str, parameter: str) -> str:
    return f"{OPTIMIZER_TENSOR}{key}/{parameter}"
