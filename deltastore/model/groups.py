"""An optimizer's parameter groups: their order, and the options of those that hold no parameter.

A parameter's state and options are saved under its name, so the order does not matter to them. It
does to whatever keeps lists by position: schedulers, and optimizers with their own `state_dict`.
"""

from collections.abc import Callable, Mapping
from typing import Any

from deltastore.model.live_model import LiveModel
from deltastore.tables import load_options, options_of

Order = list[list[str]]
"""For each group, the names of its parameters. Those that a fused kernel steps are left out."""


def capture_groups(model: LiveModel) -> dict[str, Any]:
    empty = {
        key: [options_of(group) for group in groups] for key, groups in _empty_groups(model).items()
    }
    return {"orders": group_orders(model), "empty": empty}


def group_orders(model: LiveModel) -> dict[str, Order]:
    """By each optimizer's key."""
    names = {id(parameter): name for name, parameter in model.stepped.items()}
    return {
        key: [
            [names[id(each)] for each in group["params"] if id(each) in names]
            for group in optimizer.param_groups
        ]
        for key, optimizer in model.optimizers.all.items()
    }


def load_empty_groups(model: LiveModel, saved: Mapping[str, Any]) -> None:
    for key, groups in _empty_groups(model).items():
        defaults = getattr(model.optimizers.plain[key], "defaults", ())
        for group, options in zip(groups, saved["empty"].get(key, ()), strict=False):
            load_options(group, options, defaults=defaults)


def moved_in_order(now: Order, saved: Order, rename: Callable[[str], str]) -> list[str]:
    """The parameters that stand where another one stood."""
    before = [rename(name) for group in saved for name in group]
    after = [name for group in now for name in group]
    return [new for old, new in zip(before, after, strict=False) if old != new]


def moved_between_groups(now: Order, saved: Order, rename: Callable[[str], str]) -> list[str]:
    """The parameters whose group has another position than it had."""
    before = {rename(name): at for at, group in enumerate(saved) for name in group}
    return [name for at, group in enumerate(now) for name in group if before.get(name, at) != at]


def _empty_groups(model: LiveModel) -> dict[str, list[dict[str, Any]]]:
    found = {
        key: [group for group in optimizer.param_groups if not group["params"]]
        for key, optimizer in model.optimizers.plain.items()
    }
    return {key: groups for key, groups in found.items() if groups}
