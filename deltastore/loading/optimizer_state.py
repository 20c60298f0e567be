"""Writes saved state into the optimizers that keep it as a whole: wrappers, and opaque ones.

`model/whole_optimizers.py` captures it. One parameter's state loads through `ParameterState`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from deltastore.model import LiveModel, empty_groups, is_partitioned, parameters_of
from deltastore.tables import load_options, options_of
from deltastore.tables.torchrec import set_warmup_state


def load_wrapper_state(wrapper: Any, entry: Mapping[str, Any]) -> None:
    _set_numbers(wrapper, entry["numbers"])
    set_warmup_state(wrapper, entry["warmup"])
    if "own" not in entry:
        return
    # In place: torch's own loading makes new groups, which the optimizer inside would not share.
    parameters = parameters_of(wrapper)
    wrapper.state.clear()
    for key, state in entry["own"]["state"].items():
        if type(key) is int:
            wrapper.state[parameters[key]] = _to_device(state, parameters[key].device)
        else:
            wrapper.state[key] = state
    for group, saved in zip(wrapper.param_groups, entry["own"]["param_groups"], strict=True):
        load_options(group, options_of(saved), defaults=getattr(wrapper, "defaults", ()))


def load_side_state(optimizer: Any, entry: Mapping[str, Any]) -> None:
    _set_numbers(optimizer, entry["numbers"])
    for parameter, state in zip(parameters_of(optimizer), entry["states"], strict=True):
        optimizer.state.pop(parameter, None)
        if state:
            optimizer.state[parameter] = _to_device(state, parameter.device)


def load_whole_state(optimizer: Any, states: Sequence[Any]) -> None:
    """`states` has one `whole_state`, or for a partitioned optimizer those of several ranks."""
    state = states[0]
    if is_partitioned(optimizer):
        state["state"] = {index: own for each in states for index, own in each["state"].items()}
        optimizer.optim.state.clear()
    optimizer.load_state_dict(state)


def load_empty_groups(model: LiveModel, saved: Mapping[str, Any]) -> None:
    for key, groups in empty_groups(model).items():
        defaults = getattr(model.optimizers.plain[key], "defaults", ())
        for group, options in zip(groups, saved["empty"].get(key, ()), strict=False):
            load_options(group, options, defaults=defaults)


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


def _set_numbers(wrapper: Any, numbers: Mapping[str, Any]) -> None:
    vars(wrapper).update({name: value for name, value in numbers.items() if name in vars(wrapper)})


def _to_device(state: Mapping[Any, Any], device: torch.device) -> dict[Any, Any]:
    return {k: v.to(device) if isinstance(v, Tensor) and v.ndim else v for k, v in state.items()}
