"""Captures and restores all that is not in a table's rows."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from deltastore.errors import InvalidInputError, MismatchError
from deltastore.loading.dense import capture_model
from deltastore.model.generators import get_generators, set_generators
from deltastore.model.live_model import LiveModel, weight_key
from deltastore.model.parameter_state import OPTIMIZER
from deltastore.store.arguments import check_name
from deltastore.store.format.schema import WEIGHT, Table
from deltastore.store.format.tagged_json import Encoded
from deltastore.store.read.dense import DenseState
from deltastore.tables.classes import is_a
from deltastore.tables.tensors import Action, encode_value, revive

log = logging.getLogger("deltastore")

RANDOM = "random"
STATE = "state/"
_WRAPPER = "optimizer-wrapper/"
_OPAQUE = "optimizer-whole/"


def checked_state(state: Mapping[str, Any] | None) -> dict[str, Any]:
    if state is not None and not isinstance(state, Mapping):
        raise InvalidInputError('state= takes a dict, as in {"scheduler": scheduler}.')
    for name, stateful in (state or {}).items():
        check_name(name, "state")
        if not (hasattr(stateful, "state_dict") and hasattr(stateful, "load_state_dict")):
            raise InvalidInputError(
                f"state[{name!r}] is a {type(stateful).__name__}, which lacks state_dict or "
                "load_state_dict. Plain values go in save(extra=...)."
            )
    return dict(state or {})


def capture(model: LiveModel, state: Mapping[str, Any]) -> dict[str, Encoded]:
    """The entries share memory with the model, until they are staged."""
    entries = capture_model(model)
    for name, optimizer_state in model.optimizer_states.items():
        entries |= optimizer_state.capture(name)
    for key, wrapper in _numbered(_WRAPPER, model.optimizers.wrappers):
        numbers = {
            k: v
            for k, v in vars(wrapper).items()
            if type(v) in (int, float) or (type(v) is torch.Tensor and not v.ndim)
        }
        warmup = wrapper.state.get(getattr(wrapper, "_warmup_param", None))
        entries[key] = encode_value({"numbers": numbers, "warmup": warmup}, key)
    for key, optimizer in _numbered(_OPAQUE, model.optimizers.opaque):
        entries[key] = encode_value(optimizer.state_dict(), f"{type(optimizer).__name__}'s state")
    for name, stateful in state.items():
        entries[STATE + name] = encode_value(stateful.state_dict(), f"state[{name!r}]")
    entries[RANDOM] = encode_value(get_generators(), "The random generators")
    return entries


def plan_optimizers(
    model: LiveModel, dense: DenseState, tables: Mapping[str, Table]
) -> list[Action]:
    wrappers = dict(_numbered(_WRAPPER, model.optimizers.wrappers))
    opaque = dict(_numbered(_OPAQUE, model.optimizers.opaque))
    own = {OPTIMIZER + name for name in model.optimizer_states} | wrappers.keys() | opaque.keys()
    elsewhere = set(model.tables) - {shard.region.table for shard in model.shards}
    stored = {key for prefix in (OPTIMIZER, _WRAPPER, _OPAQUE) for key in dense.keys(prefix)}
    if odd := (own ^ stored) - {OPTIMIZER + weight_key(table) for table in elsewhere}:
        has, lacks = ("store", "model") if min(odd) in stored else ("model", "store")
        raise MismatchError(
            f"The {has} has optimizer state for {min(odd).partition('/')[2]!r}, and the {lacks} "
            "has none. Pass the same optimizer= as when it was saved."
        )
    columns = {
        weight_key(name): {key: column for key, column in table.columns.items() if key != WEIGHT}
        for name, table in tables.items()
    }
    plans = [
        state.plan(name, dense, columns.get(name, {}))
        for name, state in model.optimizer_states.items()
    ]
    # Wrappers come first: warm-up recomputes the learning rates, and the saved ones must win.
    return [
        *(partial(o.load_state_dict, dense.value(key, revive)) for key, o in opaque.items()),
        *(partial(_load_wrapper, w, dense.value(key, revive)) for key, w in wrappers.items()),
        *(w.post_load_state_dict for w in wrappers.values() if is_a(w, "OptimizerWrapper")),
        *(plan.apply for plan in sorted(plans, key=lambda plan: not plan.moved)),
    ]


def plan_state(
    state: Mapping[str, Any], dense: DenseState, stranded: Collection[str]
) -> list[Action]:
    """`stranded` entries differed between ranks that are no longer there."""
    actions: list[Action] = []
    for key in dense.keys(STATE):
        if key.removeprefix(STATE) not in state:
            log.warning("The store has %r, which is not in state=, so it is not restored.", key)
    for name, stateful in state.items():
        if STATE + name in stranded:
            log.warning(
                "state[%r] differed between ranks, and the world size has changed, so it is not "
                "restored.",
                name,
            )
        elif STATE + name not in dense:
            log.warning("state[%r] is not in the stored version, so it is left as it is.", name)
        else:
            actions.append(partial(stateful.load_state_dict, dense.value(STATE + name, revive)))
    return actions


def plan_generators(dense: DenseState) -> Action:
    return partial(set_generators, dense.value(RANDOM, revive))


def _load_wrapper(wrapper: Any, entry: Mapping[str, Any]) -> None:
    vars(wrapper).update({k: v for k, v in entry["numbers"].items() if k in vars(wrapper)})
    if entry["warmup"] is not None:
        wrapper.state[wrapper._warmup_param] = entry["warmup"]
    elif hasattr(wrapper, "_warmup_param"):
        wrapper.state.pop(wrapper._warmup_param, None)


def _numbered(prefix: str, optimizers: list[Any]) -> Iterator[tuple[str, Any]]:
    seen: Counter[str] = Counter()
    for optimizer in optimizers:
        name = type(optimizer).__name__
        seen[name] += 1
        yield f"{prefix}{name}#{seen[name]}", optimizer
