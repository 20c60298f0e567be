"""What a table's optimizer keeps: columns with a row per id, and one dense entry for the rest.

A table may move between a fused kernel and a torch optimizer, so both write the same entry,
under the name of the table's weight.
"""

import enum
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from torch.optim import Optimizer

from deltastore.errors import MismatchError
from deltastore.store.format import DELETED, IDS, OPTIMIZER, WEIGHT, Column, Encoded
from deltastore.store.read import DenseState
from deltastore.tables.tensors import Action, is_dense_tensor, revive

# The column for each key of a torch optimizer's state. Any other key is its own column's name.
_COLUMNS = {
    "sum": "momentum1",
    "exp_avg": "momentum1",
    "momentum_buffer": "momentum1",
    "exp_avg_sq": "momentum2",
}
# These choose an implementation for the device at hand, and are no part of the state.
_NOT_OPTIONS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
_RATES = ("lr", "initial_lr")
_SET_BY_SCHEDULERS = {"initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"}
SCHEDULED = frozenset({"lr", "momentum", "betas", *_SET_BY_SCHEDULERS})


class Holder(NamedTuple):
    """A torch optimizer that steps a parameter, and the parameter's group in it."""

    parameter: Tensor
    optimizer: Optimizer
    group: dict[str, Any]

    @property
    def state(self) -> dict[Any, Any]:
        state: dict[Any, Any] = self.optimizer.state.get(self.parameter, {})
        return state

    def columns(self) -> dict[str, str]:
        """Maps column names to those keys of the state whose tensors have one row per id."""
        found: dict[str, str] = {}
        for key, value in self.state.items():
            shape = self.parameter.shape
            if is_dense_tensor(value) and value.shape in (shape, shape[:1], (shape[0], 1)):
                name = _COLUMNS.get(key, key)
                if isinstance(name, str) and name not in (WEIGHT, IDS, DELETED, *found):
                    found[name] = key
        return found


@dataclass(frozen=True)
class StatePlan:
    """Stored state that has been checked and fetched, and waits to be written.

    `allocate` runs before the tables' rows are loaded, and leaves a table with exactly the stored
    columns. `apply` runs after them. `converted` state comes from another kind of kernel, so in a
    parameter group that it shares, the options of the other state win.
    """

    apply: Action
    allocate: Action | None = None
    converted: bool = False


class OptimizerState(Protocol):
    """State that is saved under a name, beside the `state_dict`."""

    def capture(self, name: str) -> dict[str, Encoded]:
        """Everything but the table's columns, as dense entries."""

    def plan(self, name: str, dense: DenseState, columns: Mapping[str, Column]) -> StatePlan:
        """Checks and fetches the stored state. `columns` are the table's, less its weight."""


def optimizers_in_backward(parameter: Any) -> list[Any]:
    found = getattr(parameter, "_in_backward_optimizers", [])
    return [found] if isinstance(found, Optimizer) else list(found)  # DynamicEmb sets a bare one.


def stored_entry(name: str, dense: DenseState, kind: str) -> dict[str, Any]:
    """The entry for a parameter, which must come from that `kind` of optimizer."""
    entry: dict[str, Any] = dense.value(OPTIMIZER + name, revive)
    if entry["kind"] != kind:
        raise MismatchError(
            f"{name!r} has the optimizer {kind} in the model, but {entry['kind']} in the store. "
            "Use the same kind of optimizer."
        )
    return entry


def options_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """What is saved of a parameter group."""
    return {
        key: value.value if isinstance(value, enum.Enum) else value
        for key, value in group.items()
        if key not in _NOT_OPTIONS and not callable(value)
    }


def load_options(
    group: dict[str, Any],
    options: Mapping[str, Any],
    *,
    defaults: Collection[str] = (),
    converted: bool = False,
) -> None:
    """Makes a parameter group as it was saved. From another kind of kernel, only rates carry over.

    A key that the optimizer has added since, such as a step count, is removed. One that today's
    script needs stays: a label, a scheduler's setting, or one of the optimizer's `defaults`.
    """
    if converted:
        options = {key: value for key, value in options.items() if key in _RATES}
    else:
        for key in options_of(group).keys() - {*options, *defaults, *_SET_BY_SCHEDULERS}:
            if not isinstance(group[key], str):
                del group[key]
    set_options(group, options)


def set_options(group: dict[str, Any], options: Mapping[str, Any]) -> None:
    for key, value in options.items():
        own = group.get(key)
        if isinstance(own, enum.Enum):
            value = type(own)(value)
        elif isinstance(own, Tensor) and isinstance(value, Tensor):
            if key in _RATES and (own.shape, own.dtype) == (value.shape, value.dtype):
                value = own.copy_(value)  # A compiled step or a CUDA graph holds on to this tensor.
            else:
                value = value.to(own.device)
        group[key] = value
