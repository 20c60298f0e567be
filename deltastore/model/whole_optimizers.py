"""Captures optimizer state that is no one parameter's: of wrappers, opaque optimizers and groups.

A parameter's state and options are saved under its name, so the order of the groups does not matter
to them. It does to whatever keeps lists by position: schedulers, and opaque optimizers.
"""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from deltastore.model.live_model import LiveModel
from deltastore.model.optimizers import inner_optimizers
from deltastore.tables import is_a, options_of
from deltastore.tables.torchrec import warmup_state

Order = list[list[str]]
"""For each group, the names of its parameters. Those that a fused kernel steps are left out."""


def wrapper_state(wrapper: Any) -> dict[str, Any]:
    """For a wrapper with a stock `state_dict`. That is taken only if it has state of its own."""
    entry = {"numbers": _numbers(wrapper), "warmup": warmup_state(wrapper)}
    if _keeps_own_state(wrapper):
        entry["own"] = wrapper.state_dict()
    return entry


def side_state(optimizer: Any) -> dict[str, Any] | None:
    """The counters and per-parameter state that an opaque wrapper keeps for itself, if it does.

    Many leave those out of their `state_dict`, as copies of Lookahead do with the slow weights.
    """
    if is_partitioned(optimizer) or not _keeps_own_state(optimizer):
        return None
    plain, states = (Tensor, int, float, type(None)), []
    for parameter in parameters_of(optimizer):
        state = optimizer.state.get(parameter, {})
        if not isinstance(state, dict) or not all(isinstance(v, plain) for v in state.values()):
            return None
        states.append(dict(state))
    return {"numbers": _numbers(optimizer), "states": states}


def whole_state(optimizer: Any) -> Any:
    """An opaque optimizer's `state_dict`."""
    if not is_partitioned(optimizer):
        return optimizer.state_dict()
    # Its own needs all ranks' state gathered first. This has the same form, with only this rank's.
    groups = Optimizer.state_dict(optimizer)["param_groups"]
    index_of = optimizer._param_to_index
    state = {index_of[parameter]: own for parameter, own in optimizer.optim.state.items()}
    return {"state": state, "param_groups": groups}


def is_partitioned(optimizer: Any) -> bool:
    """Whether each rank saves only its part of the state."""
    return is_a(optimizer, "ZeroRedundancyOptimizer")


def _keeps_own_state(wrapper: Any) -> bool:
    if is_a(wrapper, "KeyedOptimizer") or not isinstance(vars(wrapper).get("state"), dict):
        return False
    inner = inner_optimizers(wrapper)
    return bool(inner) and all(wrapper.state is not each.state for each in inner)


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _numbers(wrapper: Any) -> dict[str, Any]:
    """Wrappers leave their counters out of `state_dict`, so every number they hold is taken."""
    return {
        name: value
        for name, value in vars(wrapper).items()
        if type(value) in (int, float) or (type(value) is Tensor and not value.ndim)
    }


def capture_groups(model: LiveModel) -> dict[str, Any]:
    empty = {
        key: [options_of(group) for group in groups] for key, groups in empty_groups(model).items()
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


def empty_groups(model: LiveModel) -> dict[str, list[dict[str, Any]]]:
    found = {
        key: [group for group in optimizer.param_groups if not group["params"]]
        for key, optimizer in model.optimizers.plain.items()
    }
    return {key: groups for key, groups in found.items() if groups}
