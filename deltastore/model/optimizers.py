"""Finds the optimizers that do the work, under however many wrappers."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from deltastore.errors import InvalidInputError
from deltastore.store.format import OPTIMIZER_WHOLE, OPTIMIZER_WRAPPER
from deltastore.tables import Holder, is_a

_STOCK_STATE_DICTS = {
    "Optimizer.state_dict",
    "KeyedOptimizer.state_dict",
    "OptimizerWrapper.state_dict",
}


@dataclass
class Optimizers:
    """A model's torch optimizers. Fused ones are found through their tables instead.

    Attributes:
        holders: By a parameter's `id`, the optimizers that step it.
        wrappers: Those that wrap others, by the key of their dense entry.
        opaque: Those with a `state_dict` of their own making, which is all that can be trusted.
            They are by key too.
    """

    holders: dict[int, list[Holder]] = field(default_factory=dict)
    wrappers: dict[str, Any] = field(default_factory=dict)
    opaque: dict[str, Any] = field(default_factory=dict)


def find_optimizers(given: Iterable[Any], parameters: Iterable[Tensor]) -> Optimizers:
    """Looks through the user's `optimizer=`, and at the in-backward optimizers of `parameters`."""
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
        if _has_own_state_dict(optimizer):
            _add_numbered(found.opaque, OPTIMIZER_WHOLE, optimizer)
        elif is_a(optimizer, "CombinedOptimizer"):
            for _, each in optimizer.optimizers:
                visit(each)
        elif inner:
            if not is_a(optimizer, "KeyedOptimizerWrapper"):
                _add_numbered(found.wrappers, OPTIMIZER_WRAPPER, optimizer)
            for each in inner:
                visit(each)
        elif optimizer.state is not optimizer.state:  # It is made anew each time: a mere view.
            _add_numbered(found.opaque, OPTIMIZER_WHOLE, optimizer)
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


def _has_own_state_dict(optimizer: Any) -> bool:
    return bool(
        type(optimizer).state_dict.__qualname__ not in _STOCK_STATE_DICTS
        or getattr(optimizer, "_optimizer_state_dict_pre_hooks", None)
        or getattr(optimizer, "_optimizer_state_dict_post_hooks", None)
    )


def _add_numbered(optimizers: dict[str, Any], prefix: str, optimizer: Any) -> None:
    name = type(optimizer).__name__
    number = 1 + sum(type(other).__name__ == name for other in optimizers.values())
    optimizers[f"{prefix}{name}#{number}"] = optimizer
