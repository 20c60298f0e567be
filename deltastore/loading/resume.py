"""What a restore needs beyond the weights: optimizers, the user's `state=` and the generators."""

import copy
import logging
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from deltastore.errors import MismatchError
from deltastore.loading.optimizers import add_optimizers, moved_between_groups, moved_parameters
from deltastore.loading.options import LoadOptions, Pairing, Resume, by_new_name
from deltastore.loading.plan import LoadPlan
from deltastore.model import LiveModel, is_partitioned, set_generators
from deltastore.store.format import FROZEN, GROUPS, RANDOM, STATE
from deltastore.store.read import DenseState, Snapshot
from deltastore.tables import SCHEDULED, Action, needs_resplit, revive, set_options

log = logging.getLogger("deltastore")

RESTORE_ADVICE = "Build the model as it was saved, or pass rename= or strict=False."


def check_same_names(
    snapshot: Snapshot,
    pairing: Pairing,
    model: LiveModel,
    resume: Resume,
    rename: Mapping[str, str],
) -> None:
    own, stored = set(resume.tables), set(by_new_name(snapshot.tables, rename))
    if own != stored:
        raise MismatchError(
            f"Only the model has the tables {sorted(own - stored)}, and only "
            f"version {snapshot.record.number} has {sorted(stored - own)}. {RESTORE_ADVICE}"
        )
    stored = set(pairing.values)
    own = {key for key in model.dense if key in stored or key not in model.optional}
    if own != stored:
        raise MismatchError(
            f"Only the model has {sorted(own - stored)[:5]}, and only the store "
            f"has {sorted(stored - own)[:5]}. {RESTORE_ADVICE}"
        )


def add_training_state(
    plan: LoadPlan, dense: DenseState, resume: Resume, options: LoadOptions
) -> None:
    snapshot = plan.snapshot
    # Under another world size, nobody can say which rank should get which of these.
    varying = [] if resume.world_size == snapshot.ranks else snapshot.varying
    _warn_of_world_size(plan, resume, varying)
    _warn_of_frozen(plan.model, dense, options.rename)
    add_optimizers(plan, dense, resume.world_size, options)
    plan.after_rows.append(partial(_warn_of_resplit, plan))
    for key, reason in _add_user_state(plan, resume, dense, varying, options).items():
        if options.skip_unfit:
            plan.skipped[key] = reason
        else:
            log.warning("%r %s, so it is not restored.", key, reason)
    # A new rank keeps its own generators: copies of rank 0's would repeat its dropout.
    if resume.rank < snapshot.ranks:
        own = dense if resume.world_size == snapshot.ranks else snapshot.dense(resume.rank)
        plan.after_rows.append(partial(set_generators, own.value(RANDOM, revive)))


def _add_user_state(
    plan: LoadPlan,
    resume: Resume,
    dense: DenseState,
    varying: Collection[str],
    options: LoadOptions,
) -> dict[str, str]:
    """Returns what it leaves alone, each with the reason."""
    chosen = resume.state if resume.chosen is None else resume.chosen
    own, left = {STATE + name: resume.state[name] for name in chosen}, {}
    if resume.chosen is None:
        left = {key: "is not in state=" for key in dense.keys(STATE) if key not in own}
    regrouped = moved_parameters(plan, dense, options, moved_between_groups)
    for key, stateful in own.items():
        load = stateful.load_on_other_ranks if key in varying else stateful.load_state_dict
        if load is None:
            left[key] = "differed between ranks, and the world size has changed"
        elif key not in dense:
            left[key] = "is not in the stored version"
        elif regrouped and stateful.optimizers:
            names = [name for some in regrouped.values() for name in some][:5]
            left[key] = f"goes by the order of parameter groups, and {names} are in another one"
            if not options.skip_unfit:
                raise MismatchError(f"{key!r} {left[key]}. List the groups as they were saved.")
        else:
            plan.after_rows.append(partial(load, dense.value(key, revive)))
    loaded = {id(each) for key in own.keys() - left.keys() for each in own[key].optimizers}
    for optimizer in (each for stateful in resume.state.values() for each in stateful.optimizers):
        if id(optimizer) not in loaded:
            plan.after_rows += map(_keeping_its_schedule, optimizer.param_groups)
    return left


def _keeping_its_schedule(group: dict[str, Any]) -> Action:
    """A schedule that starts afresh must not go on from the rate at which the old one ended."""
    now = {key: copy.deepcopy(group[key]) for key in SCHEDULED.intersection(group)}
    return partial(set_options, group, now)


def _warn_of_frozen(model: LiveModel, dense: DenseState, rename: Mapping[str, str]) -> None:
    """Which parameters train is up to the script, but it is easy to forget after a restart."""
    if FROZEN not in dense:
        return
    frozen = by_new_name(dense.value(FROZEN), rename)
    newly_frozen = [n for n, flag in model.requires_grad.items() if not flag and n not in frozen]
    newly_trainable = [n for n, flag in model.requires_grad.items() if flag and n in frozen]
    for names, now in ((newly_frozen, False), (newly_trainable, True)):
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
        if not key.startswith((STATE, FROZEN, GROUPS)) and key not in merged
    ]
    model = plan.model
    moved = {binding.table for binding in plan.streamed if binding.moves is not None}
    names = [n for n in names if n not in model.beside_table and not model.is_elsewhere(n)]
    names = [name for name in names if name.rpartition(".")[0] not in moved]
    if names:
        log.warning(
            "%s differed between the %d ranks that saved them. All %d ranks now get rank 0's.",
            names,
            snapshot.ranks,
            resume.world_size,
        )
    if resume.state and resume.chosen != [] and snapshot.ranks == 1 < resume.world_size:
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
