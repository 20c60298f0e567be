"""Saves and loads optimizer state that is no one parameter's: that of wrappers and opaque ones."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from deltastore.model.optimizers import inner_optimizers
from deltastore.tables import is_a, load_options, options_of
from deltastore.tables.torchrec import set_warmup_state, warmup_state


def wrapper_state(wrapper: Any) -> dict[str, Any]:
    """For a wrapper with a stock `state_dict`. That is taken only if it has state of its own."""
    entry = {"numbers": _numbers(wrapper), "warmup": warmup_state(wrapper)}
    if _keeps_own_state(wrapper):
        entry["own"] = wrapper.state_dict()
    return entry


def load_wrapper_state(wrapper: Any, entry: Mapping[str, Any]) -> None:
    _set_numbers(wrapper, entry["numbers"])
    set_warmup_state(wrapper, entry["warmup"])
    if "own" not in entry:
        return
    # In place: torch's own loading makes new groups, which the optimizer inside would not share.
    parameters = _parameters(wrapper)
    wrapper.state.clear()
    for key, state in entry["own"]["state"].items():
        if type(key) is int:
            wrapper.state[parameters[key]] = _to_device(state, parameters[key].device)
        else:
            wrapper.state[key] = state
    for group, saved in zip(wrapper.param_groups, entry["own"]["param_groups"], strict=True):
        load_options(group, options_of(saved), defaults=getattr(wrapper, "defaults", ()))


def side_state(optimizer: Any) -> dict[str, Any] | None:
    """The counters and per-parameter state that an opaque wrapper keeps for itself, if it does.

    Many leave those out of their `state_dict`, as copies of Lookahead do with the slow weights.
    """
    if is_partitioned(optimizer) or not _keeps_own_state(optimizer):
        return None
    plain, states = (Tensor, int, float, type(None)), []
    for parameter in _parameters(optimizer):
        state = optimizer.state.get(parameter, {})
        if not isinstance(state, dict) or not all(isinstance(v, plain) for v in state.values()):
            return None
        states.append(dict(state))
    return {"numbers": _numbers(optimizer), "states": states}


def load_side_state(optimizer: Any, entry: Mapping[str, Any]) -> None:
    _set_numbers(optimizer, entry["numbers"])
    for parameter, state in zip(_parameters(optimizer), entry["states"], strict=True):
        optimizer.state.pop(parameter, None)
        if state:
            optimizer.state[parameter] = _to_device(state, parameter.device)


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


def load_whole_state(optimizer: Any, states: Sequence[Any]) -> None:
    """`states` has one `whole_state`, or for a partitioned optimizer those of several ranks."""
    state = states[0]
    if is_partitioned(optimizer):
        state["state"] = {index: own for each in states for index, own in each["state"].items()}
        optimizer.optim.state.clear()
    optimizer.load_state_dict(state)


def run_own_loading(optimizer: Any) -> None:
    """Lets an optimizer load the state that it already has, to rebuild whatever it derives from it.

    torch's loading makes new dicts, to which the optimizer may now refer, so those stay. They go
    into the old containers, which wrappers share. It also casts tensors, and copies or garbles
    other values. That is undone.
    """
    state, groups = optimizer.state, optimizer.param_groups
    try:
        optimizer.load_state_dict(optimizer.state_dict())
        for key, loaded in optimizer.state.items():
            if isinstance(loaded, dict):
                loaded |= {
                    name: value
                    for name, value in state.get(key, {}).items()
                    if not _is_same_kind_of_tensor(value, loaded.get(name))
                }
        for loaded, group in zip(optimizer.param_groups, groups, strict=True):
            loaded |= group
        state.update(optimizer.state)
        groups[:] = optimizer.param_groups
    finally:
        optimizer.state, optimizer.param_groups = state, groups


def _is_same_kind_of_tensor(first: Any, second: Any) -> bool:
    both = isinstance(first, Tensor) and isinstance(second, Tensor)
    return both and (first.dtype, first.device) == (second.dtype, second.device)


def _keeps_own_state(wrapper: Any) -> bool:
    if is_a(wrapper, "KeyedOptimizer") or not isinstance(vars(wrapper).get("state"), dict):
        return False
    inner = inner_optimizers(wrapper)
    return bool(inner) and all(wrapper.state is not each.state for each in inner)


def _parameters(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _numbers(wrapper: Any) -> dict[str, Any]:
    """Wrappers leave their counters out of `state_dict`, so every number they hold is taken."""
    return {
        name: value
        for name, value in vars(wrapper).items()
        if type(value) in (int, float) or (type(value) is Tensor and not value.ndim)
    }


def _set_numbers(wrapper: Any, numbers: Mapping[str, Any]) -> None:
    vars(wrapper).update({name: value for name, value in numbers.items() if name in vars(wrapper)})


def _to_device(state: Mapping[Any, Any], device: torch.device) -> dict[Any, Any]:
    return {k: v.to(device) if isinstance(v, Tensor) and v.ndim else v for k, v in state.items()}
