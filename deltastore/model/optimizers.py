"""Finds the optimizers that do the work, under however many wrappers."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from deltastore.errors import InvalidInputError
from deltastore.tables.classes import is_a

_STOCK_STATE_DICTS = {
    "Optimizer.state_dict",
    "KeyedOptimizer.state_dict",
    "OptimizerWrapper.state_dict",
}


@dataclass(frozen=True)
class Holder:
    """An optimizer that steps a parameter, and the parameter's group in it."""

    parameter: Tensor
    optimizer: Optimizer
    group: dict[str, Any]


@dataclass
class Optimizers:
    """`holders` is keyed by `id(parameter)`. Fused optimizers are found through their tables.

    An `opaque` optimizer has a `state_dict` of its own making, which is all that can be trusted.
    """

    holders: dict[int, list[Holder]] = field(default_factory=dict)
    wrappers: list[Any] = field(default_factory=list)
    opaque: list[Any] = field(default_factory=list)


def find_optimizers(given: Iterable[Any], parameters: Iterable[Tensor]) -> Optimizers:
    found, seen = Optimizers(), set()

    def visit(optimizer: Any) -> None:
        if id(optimizer) in seen or is_a(optimizer, "FusedOptimizer"):
            return
        seen.add(id(optimizer))
        if not (hasattr(optimizer, "state_dict") and hasattr(optimizer, "param_groups")):
            raise InvalidInputError(
                f"optimizer= takes an optimizer or a list of them, not a "
                f"{type(optimizer).__name__}. Schedulers and the like go in state=."
            )
        inner = [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]
        if type(optimizer).state_dict.__qualname__ not in _STOCK_STATE_DICTS or any(
            getattr(optimizer, f"_optimizer_state_dict_{when}_hooks", 0) for when in ("pre", "post")
        ):
            found.opaque.append(optimizer)
        elif is_a(optimizer, "CombinedOptimizer"):
            for _, each in optimizer.optimizers:
                visit(each)
        elif inner:
            if not is_a(optimizer, "KeyedOptimizerWrapper"):
                found.wrappers.append(optimizer)
            for each in inner:
                visit(each)
        elif optimizer.state is not optimizer.state:  # A view, which cannot be written to.
            found.opaque.append(optimizer)
        else:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    holder = Holder(parameter, optimizer, group)
                    found.holders.setdefault(id(parameter), []).append(holder)

    for optimizer in given:
        visit(optimizer)
    for parameter in parameters:
        for optimizer in getattr(parameter, "_in_backward_optimizers", ()):
            visit(optimizer)
    return found
