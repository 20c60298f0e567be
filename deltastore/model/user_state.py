"""The objects in the user's `state=`, all given the interface of `state_dict`."""

import copy
import dataclasses
import logging
import operator
import random
import typing
from collections import deque
from collections.abc import Callable, Iterator, Mapping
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
    differed between ranks and the world size has changed. `optimizers` are those that it refers
    to, as a scheduler does.
    """

    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], object]
    load_on_other_ranks: Callable[[Any], object] | None = None
    optimizers: tuple[torch.optim.Optimizer, ...] = ()


def checked_state(state: Mapping[str, Any] | None) -> dict[str, Stateful]:
    if state is not None and not isinstance(state, Mapping):
        raise InvalidInputError('state= takes a dict, as in {"scheduler": scheduler}.')
    found = {}
    for name, value in (state or {}).items():
        check_name(name, "state")
        stateful = as_stateful(value)
        if stateful is None:
            advice = "Plain values go in save(extra=...)."
            if isinstance(value, torch.utils.data.DataLoader):
                advice = "Wrap it in deltastore.Batches."
            elif isinstance(value, Mapping):
                advice = f"Pass an object itself, not its state_dict(). {advice}"
            raise InvalidInputError(
                f"state[{name!r}], of type {type(value).__name__}, lacks state_dict or "
                f"load_state_dict, and is neither a random generator nor a dataclass. {advice}"
            )
        found[name] = dataclasses.replace(stateful, optimizers=tuple(_optimizers_in(value)))
    return found


def as_stateful(value: Any) -> Stateful | None:
    """None for a plain value, whose state cannot be changed in place."""
    if isinstance(value, type):
        return None
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return Stateful(
            partial(operator.methodcaller("state_dict"), value),
            partial(_load_state_dict, value),
            getattr(value, "_load_on_other_ranks", None),
        )
    if dataclasses.is_dataclass(value):
        return Stateful(partial(_fields, value), partial(_load_fields, value))
    return generator_state(value)


def as_object(value: Any) -> Any:
    """Makes an object inside a `state_dict` storable, if a restore can load it in place.

    A dataclass there is more likely a record, which a fresh job would not have to load into.
    """
    stateful = None if dataclasses.is_dataclass(value) else as_stateful(value)
    return value if stateful is None else Tagged(_OBJECT, stateful.state_dict())


def generator_state(value: Any) -> Stateful | None:
    """None unless it is a random generator of torch, NumPy or Python."""
    if isinstance(value, torch.Generator):
        return Stateful(value.get_state, value.set_state)
    if isinstance(value, np.random.Generator):
        value = value.bit_generator
    if isinstance(value, np.random.BitGenerator):
        return Stateful(partial(_numpy_state, value), partial(_load_numpy_state, value))
    if isinstance(value, np.random.RandomState):
        return Stateful(partial(value.get_state, legacy=False), value.set_state)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return Stateful(value.getstate, value.setstate)
    return None


def _numpy_state(generator: np.random.BitGenerator) -> dict[str, Any]:
    """What `spawn` gives next is up to the seed sequence, which NumPy's own state lacks."""
    seeds = generator.seed_seq
    is_stock = isinstance(seeds, np.random.SeedSequence)
    return {**generator.state, "seeds": seeds.state if is_stock else None}  # type: ignore[attr-defined]


def _load_numpy_state(generator: np.random.BitGenerator, state: Mapping[str, Any]) -> None:
    generator.state = {key: value for key, value in state.items() if key != "seeds"}
    if state.get("seeds") and isinstance(generator.seed_seq, np.random.SeedSequence):
        np.random.SeedSequence.__init__(generator.seed_seq, **state["seeds"])


def _optimizers_in(value: Any, depth: int = 3) -> Iterator[torch.optim.Optimizer]:
    if isinstance(value, torch.optim.Optimizer):
        yield value
    elif depth:
        is_container = isinstance(value, list | tuple)
        for each in value[:16] if is_container else getattr(value, "__dict__", {}).values():
            yield from _optimizers_in(each, depth - 1)


def _load_state_dict(owner: Any, state: Any) -> None:
    if _holds_object(state):
        state = _with_live_objects(state, owner.state_dict(), type(owner).__name__)
    owner.load_state_dict(state)


def _holds_object(state: Any) -> bool:
    if isinstance(state, dict | list | tuple | deque):
        return any(map(_holds_object, state.values() if isinstance(state, dict) else state))
    return isinstance(state, Tagged)


def _with_live_objects(saved: Any, live: Any, where: str) -> Any:
    """Loads each saved object into the one at its place in `live`, and puts that there."""
    if isinstance(saved, Tagged):
        stateful = as_stateful(live)
        if stateful is None:
            raise MismatchError(
                f"{where} was saved as an object with state, and is now {live!r:.60}. Give it such "
                "an object before restoring."
            )
        stateful.load_state_dict(saved.value)
        return live
    if not _holds_object(saved):
        return saved
    own = live if isinstance(live, dict) else {}
    if isinstance(live, list | tuple | deque):
        own = dict(enumerate(live))
    filled = list(saved) if isinstance(saved, tuple) else saved
    for key in list(saved) if isinstance(saved, dict) else range(len(saved)):
        filled[key] = _with_live_objects(saved[key], own.get(key), f"{where}.{key}")
    return tuple(filled) if isinstance(saved, tuple) else filled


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
        value = _with_live_objects(value, own, f"{type(instance).__name__}.{name}")
        if _is_trained(own) and isinstance(value, Tensor) and value.shape == own.shape:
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
