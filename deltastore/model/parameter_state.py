"""One parameter's state in a torch optimizer, saved under the parameter's name.

Names, unlike positions in an optimizer, stay the same when a table moves to another kernel.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from deltastore.errors import MismatchError
from deltastore.store.format import FUSED_STATE_KEYS, OPTIMIZER, OPTIMIZER_TENSOR, Column, Encoded
from deltastore.store.read import DenseState
from deltastore.tables import (
    Holder,
    StatePlan,
    encode_tensor,
    encode_value,
    is_dense_tensor,
    is_sharded,
    load_options,
    memory_order,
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
        keys, columns = list(state), {}
        if self.is_table:
            for column, key in self.holder.columns().items():
                value = state.pop(key)
                columns[column] = [key, None if value.shape == shape else list(value.shape[1:])]
        tensors = {}
        for key, value in list(state.items()):
            if isinstance(key, str) and shape and is_dense_tensor(value) and value.shape == shape:
                tensors[key] = state.pop(key)
        apart = [*tensors, *(key for key, _ in columns.values())]
        orders = {key: memory_order(self.holder.state[key]) for key in apart}
        entry = {
            "kind": self.kind,
            "options": options_of(self.holder.group),
            "state": state,
            "tensors": list(tensors),
            "columns": columns,
            "shared": self._shared(),
            "keys": keys,
            "orders": orders,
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
        if entry["columns"] and not self.is_table:
            raise MismatchError(f"{name!r} is a table only in the store. Make it an nn.Embedding.")
        state = {key: self._to_device(value) for key, value in entry["state"].items()}
        # Release 0.1 kept no `orders` and no `keys`. State is usually laid out as its parameter is.
        usual = None if is_lazy(parameter) else memory_order(parameter)
        copies, orders = [], entry.get("orders", dict.fromkeys(entry["tensors"], usual))
        for key in entry["tensors"]:
            stored = _tensor_key(key, name)
            dtype, shape = dense.tensor_type(stored) or ("", ())
            if not is_lazy(parameter):
                shape = parameter.shape
            state[key] = self._tensor(key, shape, dtype, orders.get(key))
            copies.append(plan_copy(dense, stored, state[key], f"{key} of {name!r}"))
        if not self.in_model:
            copies.append(plan_copy(dense, _tensor_key(_VALUE, name), parameter, name))
        for column, (key, row_shape) in entry["columns"].items():
            shape = parameter.shape if row_shape is None else (len(parameter), *row_shape)
            state[key] = self._tensor(key, shape, columns[column].dtype, orders.get(key))
            if state[key] is not self.holder.state.get(key):
                state[key].zero_()  # The table may have grown.
        state = {key: state[key] for key in entry.get("keys", state)}

        def apply() -> None:
            for copy in copies:
                copy()
            defaults = getattr(self.holder.optimizer, "defaults", ())
            load_options(
                self.holder.group, entry["options"], defaults=defaults, converted=converted
            )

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
        state = {"step": torch.tensor(float(entry["kernel"]["iter"]), device="cpu")} if keys else {}
        return {**entry, "state": state, "tensors": [], "columns": keys, "shared": {}}

    def _to_device(self, value: Any) -> Any:
        """As in torch's own loading, a step count stays on the CPU unless the group needs it."""
        group = self.holder.group
        if isinstance(value, Tensor) and (
            value.ndim or group.get("fused") or group.get("capturable")
        ):
            return value.to(self.holder.parameter.device)
        return value

    def _tensor(
        self, key: str, shape: tuple[int, ...], dtype_name: str, order: list[int] | None
    ) -> Tensor:
        """The state's own tensor if it fits, and else a new one. `order` is its `memory_order`."""
        parameter, own = self.holder.parameter, self.holder.state.get(key)
        dtype = getattr(torch, dtype_name)
        wanted = (shape, dtype, order)
        if isinstance(own, Tensor) and not own.is_sparse and _layout(own) == wanted:
            others = [value for name, value in self.holder.state.items() if name != key]
            if not any(_is_alias(own, other) for other in [*others, parameter, parameter.grad]):
                return own
        if is_sharded(parameter) and shape == parameter.shape:
            return torch.empty_like(parameter.detach(), dtype=dtype)
        order = order or list(range(len(shape)))
        return torch.empty_permuted(shape, order, dtype=dtype, device=parameter.device)

    def _shared(self) -> dict[Any, Any]:
        """State that belongs to no parameter is saved with the optimizer's first one."""
        optimizer = self.holder.optimizer
        first = next(p for group in optimizer.param_groups for p in group["params"])
        if first is not self.holder.parameter:
            return {}
        return {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}


def _is_alias(tensor: Tensor, other: Any) -> bool:
    """Two names for one tensor may have held different values when they were saved."""
    plain = (Tensor, torch.nn.Parameter)
    if type(tensor) not in plain or type(other) not in plain or other.is_sparse:
        return tensor is other
    return bool(tensor.data_ptr() == other.data_ptr())


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, memory_order(tensor)


def _tensor_key(key: str, parameter: str) -> str:
    return f"{OPTIMIZER_TENSOR}{key}/{parameter}"
