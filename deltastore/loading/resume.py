"""What a restore needs beyond the weights: optimizers, the user's `state=` and the generators."""

import logging
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from deltastore.errors import MismatchError
from deltastore.loading.options import LoadOptions, Resume
from deltastore.loading.pairing import Pairing
from deltastore.loading.plan import LoadPlan
from deltastore.model import LiveModel, load_wrapper_state, set_generators
from deltastore.store.format import (
    BOOKKEEPING,
    FUSED_STATE_KEYS,
    OPTIMIZER,
    OPTIMIZER_WHOLE,
    OPTIMIZER_WRAPPER,
    RANDOM,
    STATE,
    WEIGHT,
    weight_key,
)
from deltastore.store.read import DenseState, Snapshot
from deltastore.tables import Action, is_a, needs_resplit, revive

log = logging.getLogger("deltastore")

_ADVICE = "Build the model as it was saved."


def options_to_resume(snapshot: Snapshot, resume: Resume) -> LoadOptions:
    """An imported version has no training state to resume, so it gives what it has."""
    if RANDOM in snapshot.dense():
        return LoadOptions(_ADVICE, resume=resume)
    stored = {name for table in snapshot.tables.values() for name in table.columns}
    log.warning(
        "Version %d was imported. It restores the model and, where that fits, the row state %s. "
        "Other optimizer state, state= and the random generators start fresh.",
        snapshot.record.number,
        sorted(stored & FUSED_STATE_KEYS.keys()),
    )
    return LoadOptions(_ADVICE, columns=[*BOOKKEEPING, *FUSED_STATE_KEYS])


def check_same_names(
    snapshot: Snapshot, pairing: Pairing, model: LiveModel, resume: Resume
) -> None:
    own, stored = set(resume.tables), set(snapshot.tables)
    if own != stored:
        raise MismatchError(
            f"Only the model has the tables {sorted(own - stored)}, and only "
            f"version {snapshot.record.number} has {sorted(stored - own)}. {_ADVICE}"
        )
    own, stored = set(model.dense), set(pairing.values)
    if own != stored:
        raise MismatchError(
            f"Only the model has {sorted(own - stored)[:5]}, and only the store "
            f"has {sorted(stored - own)[:5]}. {_ADVICE}"
        )


def add_training_state(plan: LoadPlan, dense: DenseState, resume: Resume) -> None:
    snapshot = plan.snapshot
    # Under another world size, nobody can say which rank should get which of these.
    varying = [] if resume.world_size == snapshot.ranks else snapshot.varying
    _warn_of_world_size(snapshot, resume, varying)
    _add_optimizers(plan, dense)
    plan.after_rows.append(partial(_warn_of_resplit, plan))
    plan.after_rows += _plan_user_state(resume.state, dense, varying)
    # A new rank keeps its own generators: copies of rank 0's would repeat its dropout.
    if resume.rank < snapshot.ranks:
        own = dense if resume.world_size == snapshot.ranks else snapshot.dense(resume.rank)
        plan.after_rows.append(partial(set_generators, own.value(RANDOM, revive)))


def _add_optimizers(plan: LoadPlan, dense: DenseState) -> None:
    model, optimizers = plan.model, plan.model.optimizers
    _check_same_optimizers(model, dense)
    columns = {
        weight_key(name): {key: column for key, column in table.columns.items() if key != WEIGHT}
        for name, table in plan.snapshot.tables.items()
    }
    states = [
        state.plan(name, dense, columns.get(name, {}))
        for name, state in model.optimizer_states.items()
    ]
    plan.before_rows += [state.allocate for state in states if state.allocate]
    for key, optimizer in optimizers.opaque.items():
        plan.after_rows.append(partial(optimizer.load_state_dict, dense.value(key, revive)))
    for key, wrapper in optimizers.wrappers.items():
        plan.after_rows.append(partial(load_wrapper_state, wrapper, dense.value(key, revive)))
    for wrapper in optimizers.wrappers.values():
        if is_a(wrapper, "OptimizerWrapper"):
            plan.after_rows.append(wrapper.post_load_state_dict)
    # Last, because a warm-up has just recomputed the learning rates, and the saved ones must win.
    plan.after_rows += [state.apply for state in states if state.converted]
    plan.after_rows += [state.apply for state in states if not state.converted]


def _check_same_optimizers(model: LiveModel, dense: DenseState) -> None:
    own = {OPTIMIZER + name for name in model.optimizer_states}
    own |= model.optimizers.wrappers.keys() | model.optimizers.opaque.keys()
    prefixes = (OPTIMIZER, OPTIMIZER_WRAPPER, OPTIMIZER_WHOLE)
    stored = {key for prefix in prefixes for key in dense.keys(prefix)}
    odd = sorted(key for key in own ^ stored if not model.entry_is_elsewhere(key))
    if odd:
        has, lacks = ("store", "model") if odd[0] in stored else ("model", "store")
        raise MismatchError(
            f"The {has} has optimizer state for {odd[0].partition('/')[2]!r}, and the {lacks} "
            "has none. Pass the same optimizer= as when it was saved."
        )


def _plan_user_state(
    state: Mapping[str, Any], dense: DenseState, varying: Collection[str]
) -> list[Action]:
    actions: list[Action] = []
    for key in dense.keys(STATE):
        if key.removeprefix(STATE) not in state:
            log.warning("The store has %r, which is not in state=, so it is not restored.", key)
    for name, stateful in state.items():
        if STATE + name in varying:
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


def _warn_of_world_size(snapshot: Snapshot, resume: Resume, varying: Collection[str]) -> None:
    names = [key.partition("/")[2] for key in varying if not key.startswith(STATE)]
    if names:
        log.warning(
            "%s differed between the %d ranks that saved them. All %d ranks now get rank 0's.",
            names,
            snapshot.ranks,
            resume.world_size,
        )
    if resume.state and snapshot.ranks == 1 < resume.world_size:
        log.warning(
            "state= was saved by one rank. All %d ranks now get that rank's.", resume.world_size
        )


def _warn_of_resplit(plan: LoadPlan) -> None:
    converted = set()
    for binding in plan.streamed:
        stored = plan.snapshot.schema(binding.table).columns
        for name, local in binding.columns.items():
            if needs_resplit(binding.shard.region, local, stored[name]):
                converted.add(binding.table)
    if converted:
        log.warning(
            "The column split of %s has changed, so their row-wise optimizer state is converted. "
            "Training goes on close to, but not exactly, where it was.",
            sorted(converted),
        )
