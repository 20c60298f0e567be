"""The objects in the user's `state=`, all given the interface of `state_dict`."""

import copy
import dataclasses
import logging
import operator
import random
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeGuard, cast

import numpy as np
import torch
from torch import Tensor

from deltastore.errors import InvalidInputError, MismatchError
from deltastore.store import check_name
from deltastore.store.format import Tagged

log = logging.getLogger("deltastore")

_OBJECT = "object"


@dataclass(frozen=True)
class Stateful:
    """Reads and writes one object's state.

    `load_on_other_ranks` is set if the object can make use of rank 0's state even when that
    differed between ranks and the world size has changed.
    """

    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], object]
    load_on_other_ranks: Callable[[Any], object] | None = None


def checked_state(state: Mapping[str, Any] | None) -> dict[str, Stateful]:
    if state is not None and not isinstance(state, Mapping):
        raise InvalidInputError('state= takes a dict, as in {"scheduler": scheduler}.')
    found = {}
    for name, value in (state or {}).items():
        check_name(name, "state")
        stateful = as_stateful(value)
        if stateful is None:
            raise InvalidInputError(
                f"state[{name!r}] is a {type(value).__name__}, which lacks state_dict or "
                "load_state_dict, and is neither a random generator nor a dataclass. Plain values "
                "go in save(extra=...)."
            )
        found[name] = stateful
    return found


def as_stateful(value: Any) -> Stateful | None:
    """None for a plain value, whose state cannot be changed in place."""
    if isinstance(value, type):
        return None
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return Stateful(
            partial(operator.methodcaller("state_dict"), value),
            lambda state: value.load_state_dict(state),
            getattr(value, "_load_on_other_ranks", None),
        )
    if dataclasses.is_dataclass(value):
        return Stateful(partial(_fields, value), partial(_load_fields, value))
    return generator_state(value)


def generator_state(value: Any) -> Stateful | None:
    """None unless it is a random generator of torch, NumPy or Python."""
    if isinstance(value, torch.Generator):
        return Stateful(value.get_state, value.set_state)
    if isinstance(value, np.random.Generator):
        value = value.bit_generator
    if isinstance(value, np.random.BitGenerator):
        return Stateful(partial(getattr, value, "state"), partial(setattr, value, "state"))
    if isinstance(value, np.random.RandomState):
        return Stateful(partial(value.get_state, legacy=False), value.set_state)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return Stateful(value.getstate, value.setstate)
    return None


def _fields(instance: Any) -> dict[str, Any]:
    state = {}
    for each in dataclasses.fields(instance):
        value = getattr(instance, each.name)
        stateful = as_stateful(value)
        # The tag tells a restore that the field held an object, where it now holds None.
        state[each.name] = value if stateful is None else Tagged(_OBJECT, stateful.state_dict())
    return state


def _load_fields(instance: Any, state: Mapping[str, Any]) -> None:
    names = {each.name for each in dataclasses.fields(instance)}
    if names != state.keys():
        odd = sorted(names ^ state.keys())
        log.warning("Only one of %s and the store has %s.", type(instance).__name__, odd)
    for name in names & state.keys():
        own, value = getattr(instance, name, None), state[name]
        if isinstance(value, Tagged):
            if own is None:
                own = _blank_dataclass(type(instance), name)
            elif _is_frozen(own):  # Others may share it, as a field's default does.
                own = copy.copy(own)
            stateful = as_stateful(own)
            if stateful is None:
                raise MismatchError(
                    f"{type(instance).__name__}.{name} was saved as an object with state, and is "
                    f"now {own!r}. Give it such an object before restoring."
                )
            stateful.load_state_dict(value.value)
            value = own
        elif _is_trained(own) and isinstance(value, Tensor) and value.shape == own.shape:
            own.detach().copy_(value)  # An optimizer may hold it.
            value = own
        elif isinstance(own, Tensor) and isinstance(value, Tensor):
            value = value.to(own.device)
        object.__setattr__(instance, name, value)  # It may be frozen.


def _blank_dataclass(owner: type, field: str) -> Any:
    """For a field like `best: Best | None`, a `Best` whose fields are yet to be set."""
    try:
        annotation = typing.get_type_hints(owner)[field]
    except NameError:  # It names a class that is local to a function.
        return None
    options = typing.get_args(annotation) or [annotation]
    kinds = [each for each in options if isinstance(each, type) and dataclasses.is_dataclass(each)]
    return object.__new__(kinds[0]) if len(kinds) == 1 else None


def _is_trained(value: Any) -> TypeGuard[Tensor]:
    leaf = isinstance(value, Tensor) and value.is_leaf and value.requires_grad
    return leaf or isinstance(value, torch.nn.Parameter)


def _is_frozen(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and cast(Any, value).__dataclass_params__.frozen
