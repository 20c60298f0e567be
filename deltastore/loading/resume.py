"""What a restore needs beyond the weights: optimizers, the user's `state=` and the generators."""

import logging
from collections.abc import Collection, Mapping
from functools import partial

from deltastore.errors import MismatchError
from deltastore.loading.options import LoadOptions, Resume
from deltastore.loading.pairing import Pairing
from deltastore.loading.plan import LoadPlan
from deltastore.model import (
    LiveModel,
    Stateful,
    is_partitioned,
    load_side_state,
    load_whole_state,
    load_wrapper_state,
    run_own_loading,
    set_generators,
)
from deltastore.store.format import (
    BOOKKEEPING,
    FROZEN,
    FUSED_STATE_KEYS,
    OPTIMIZER,
    OPTIMIZER_WHOLE,
    OPTIMIZER_WRAPPER,
    RANDOM,
    STATE,
    WEIGHT,
    side_key,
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
    stored = set(pairing.values)
    own = {key for key in model.dense if key in stored or key not in model.optional}
    if own != stored:
        raise MismatchError(
            f"Only the model has {sorted(own - stored)[:5]}, and only the store "
            f"has {sorted(stored - own)[:5]}. {_ADVICE}"
        )


def add_training_state(plan: LoadPlan, dense: DenseState, resume: Resume) -> None:
    snapshot = plan.snapshot
    # Under another world size, nobody can say which rank should get which of these.
    varying = [] if resume.world_size == snapshot.ranks else snapshot.varying
    _warn_of_world_size(plan, resume, varying)
    _warn_of_frozen(plan.model, dense)
    _add_optimizers(plan, dense, resume)
    plan.after_rows.append(partial(_warn_of_resplit, plan))
    plan.after_rows += _plan_user_state(resume.state, dense, varying)
    # A new rank keeps its own generators: copies of rank 0's would repeat its dropout.
    if resume.rank < snapshot.ranks:
        own = dense if resume.world_size == snapshot.ranks else snapshot.dense(resume.rank)
        plan.after_rows.append(partial(set_generators, own.value(RANDOM, revive)))


def _add_optimizers(plan: LoadPlan, dense: DenseState, resume: Resume) -> None:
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
        sources = [dense]
        if is_partitioned(optimizer) and resume.world_size != plan.snapshot.ranks:
            sources = [plan.snapshot.dense(rank) for rank in range(plan.snapshot.ranks)]
        saved = [source.value(key, revive) for source in sources]
        plan.after_rows.append(partial(load_whole_state, optimizer, saved))
        if side_key(key) in dense:
            side = dense.value(side_key(key), revive)
            plan.after_rows.append(partial(load_side_state, optimizer, side))
    for key, wrapper in optimizers.wrappers.items():
        plan.after_rows.append(partial(load_wrapper_state, wrapper, dense.value(key, revive)))
    for wrapper in optimizers.wrappers.values():
        if is_a(wrapper, "OptimizerWrapper"):
            plan.after_rows.append(wrapper.post_load_state_dict)
    # Last, because a warm-up has just recomputed the learning rates, and the saved ones must win.
    plan.after_rows += [state.apply for state in states if state.converted]
    plan.after_rows += [state.apply for state in states if not state.converted]
    plan.after_rows += [partial(run_own_loading, each) for each in optimizers.self_loading]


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
    state: Mapping[str, Stateful], dense: DenseState, varying: Collection[str]
) -> list[Action]:
    actions: list[Action] = []
    for key in dense.keys(STATE):
        if key.removeprefix(STATE) not in state:
            log.warning("The store has %r, which is not in state=, so it is not restored.", key)
    for name, stateful in state.items():
        load = stateful.load_on_other_ranks if STATE + name in varying else stateful.load_state_dict
        if load is None:
            log.warning(
                "state[%r] differed between ranks, and the world size has changed, so it is not "
                "restored.",
                name,
            )
        elif STATE + name not in dense:
            log.warning("state[%r] is not in the stored version, so it is left as it is.", name)
        else:
            actions.append(partial(load, dense.value(STATE + name, revive)))
    return actions


def _warn_of_frozen(model: LiveModel, dense: DenseState) -> None:
    """Which parameters train is up to the script, but it is easy to forget after a restart."""
    if FROZEN not in dense:
        return
    frozen = set(dense.value(FROZEN))
    for now in (False, True):
        names = [n for n, flag in model.requires_grad.items() if flag == now == (n in frozen)]
        if names:
            log.warning(
                "The parameters %s have requires_grad=%s, and had requires_grad=%s when they were "
                "saved. A restore leaves that flag to you.",
                *(names[:20], now, not now),
            )


def _warn_of_world_size(plan: LoadPlan, resume: Resume, varying: Collection[str]) -> None:
    snapshot, opaque = plan.snapshot, plan.model.optimizers.opaque
    merged = {key for key, optimizer in opaque.items() if is_partitioned(optimizer)}
    names = [
        key.partition("/")[2]
        for key in varying
        if not key.startswith((STATE, FROZEN)) and key not in merged
    ]
    model = plan.model
    names = [n for n in names if n not in model.beside_table and not model.is_elsewhere(n)]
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
