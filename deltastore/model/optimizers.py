"""Finds the optimizers that do the work, under however many wrappers."""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from deltastore.errors import InvalidInputError, UnsupportedError
from deltastore.store.format import OPTIMIZER_WHOLE, OPTIMIZER_WRAPPER
from deltastore.tables import Holder, is_a, optimizers_in_backward

_STOCK_CLASSES = ("Optimizer", "KeyedOptimizer", "OptimizerWrapper")
_STOCK_MODULES = ("torch.optim.optimizer", "torchrec.optim.keyed")


@dataclass
class Optimizers:
    """A model's torch optimizers. Fused ones are found through their tables instead.

    Attributes:
        holders: By a parameter's `id`, the optimizers that step it.
        wrappers: Those that wrap others, by the key of their dense entry.
        opaque: Those with a `state_dict` of their own making, which is all that can be trusted.
            They are by key too.
        plain: The others, whose state is kept by parameter.
        combined: TorchRec's, which only list the groups of others.
        self_loading: Those of the plain ones that have a way of loading of their own.
    """

    holders: dict[int, list[Holder]] = field(default_factory=dict)
    wrappers: dict[str, Any] = field(default_factory=dict)
    opaque: dict[str, Any] = field(default_factory=dict)
    plain: dict[str, Any] = field(default_factory=dict)
    combined: dict[str, Any] = field(default_factory=dict)
    self_loading: list[Any] = field(default_factory=list)

    @property
    def all(self) -> dict[str, Any]:
        return self.wrappers | self.opaque | self.plain | self.combined


def find_optimizers(
    given: Iterable[Any], parameters: Iterable[Tensor], *, as_first_release: bool = False
) -> Optimizers:
    """Looks through the user's `optimizer=`, and at the in-backward optimizers of `parameters`.

    Release 0.1 told a stock `state_dict` by its name alone, and saw no optimizers inside lists or
    Accelerate's wrapper. To restore what it saved, they must be sorted `as_first_release` did.
    """
    found, seen = Optimizers(), set()

    def visit(optimizer: Any) -> None:
        if id(optimizer) in seen or is_a(optimizer, "FusedOptimizer"):
            return
        seen.add(id(optimizer))
        _check_optimizer(optimizer)
        inner = inner_optimizers(optimizer, in_lists=not as_first_release)
        if type(optimizer).__name__ == "AcceleratedOptimizer" and not as_first_release:
            visit(optimizer.optimizer)  # It has no state of its own.
        elif _has_own_state_dict(optimizer, by_name=as_first_release):
            _add_numbered(found.opaque, OPTIMIZER_WHOLE, optimizer)
        elif is_a(optimizer, "CombinedOptimizer"):
            _add_numbered(found.combined, "", optimizer)
            for _, each in optimizer.optimizers:
                visit(each)
        elif inner:
            if not is_a(optimizer, "KeyedOptimizerWrapper"):
                _add_numbered(found.wrappers, OPTIMIZER_WRAPPER, optimizer)
            for each in inner:
                visit(each)
        elif _state_is_computed(optimizer):
            _add_numbered(found.opaque, OPTIMIZER_WHOLE, optimizer)
        else:
            _add_numbered(found.plain, "", optimizer)
            if _has_own_loading(optimizer):
                found.self_loading.append(optimizer)
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    holder = Holder(parameter, optimizer, group)
                    found.holders.setdefault(id(parameter), []).append(holder)

    for optimizer in given:
        visit(optimizer)
    for parameter in parameters:
        for optimizer in optimizers_in_backward(parameter):
            visit(optimizer)
    return found


def inner_optimizers(optimizer: Any, *, in_lists: bool = True) -> list[Optimizer]:
    """Those that a wrapper holds, directly or in a list."""
    found = []
    for value in vars(optimizer).values():
        items = value if in_lists and isinstance(value, list | tuple) else [value]
        found += [item for item in items if isinstance(item, Optimizer)]
    return found


def stepped_tensors(optimizer: Any) -> list[Tensor]:
    """Those in its groups and in the groups of the optimizers inside it, but for fused tables."""
    found: dict[int, Tensor] = {}
    seen, waiting = set(), [optimizer]
    while waiting:
        each = waiting.pop(0)
        if id(each) in seen or is_a(each, "FusedOptimizer"):
            continue
        seen.add(id(each))
        if is_a(each, "CombinedOptimizer"):
            waiting += [inner for _, inner in each.optimizers]
            continue
        inner = inner_optimizers(each)
        waiting += inner
        if not any(is_a(one, "CombinedOptimizer", "FusedOptimizer") for one in inner):
            found |= {id(p): p for group in each.param_groups for p in group["params"]}
    return list(found.values())


def _check_optimizer(optimizer: Any) -> None:
    is_instance = not isinstance(optimizer, type)
    if not (
        is_instance and hasattr(optimizer, "state_dict") and hasattr(optimizer, "param_groups")
    ):
        raise InvalidInputError(
            f"optimizer= takes an optimizer or a list of them, not a "
            f"{type(optimizer).__name__}. Schedulers and the like go in state=."
        )
    if is_a(optimizer, "ZeroRedundancyOptimizer") and optimizer._overlap_with_ddp:
        raise UnsupportedError(
            "The state of a ZeroRedundancyOptimizer is out of reach with overlap_with_ddp=True."
        )


def _state_is_computed(optimizer: Any) -> bool:
    """Whether `state` is a property that makes a new dict each time. Writing to that is no use."""
    return optimizer.state is not optimizer.state


def _has_own_loading(optimizer: Any) -> bool:
    methods = (optimizer.load_state_dict, getattr(optimizer, "__setstate__", None))
    return bool(
        any(not str(getattr(each, "__module__", "torch.")).startswith("torch.") for each in methods)
        or getattr(optimizer, "_optimizer_load_state_dict_pre_hooks", None)
        or getattr(optimizer, "_optimizer_load_state_dict_post_hooks", None)
    )


def _has_own_state_dict(optimizer: Any, by_name: bool) -> bool:
    if by_name:
        stock = (
            type(optimizer).state_dict.__qualname__.removesuffix(".state_dict") in _STOCK_CLASSES
        )
    else:
        stock = getattr(optimizer.state_dict, "__module__", None) in _STOCK_MODULES
    return bool(
        not stock
        or getattr(optimizer, "_optimizer_state_dict_pre_hooks", None)
        or getattr(optimizer, "_optimizer_state_dict_post_hooks", None)
    )


def _add_numbered(optimizers: dict[str, Any], prefix: str, optimizer: Any) -> None:
    name = prefix + type(optimizer).__name__
    # Each parameter may have an in-backward optimizer of its own, so counting them would be slow.
    taken = bisect.bisect(
        range(len(optimizers)), 0, key=lambda n: f"{name}#{n + 1}" not in optimizers
    )
    optimizers[f"{name}#{taken + 1}"] = optimizer
