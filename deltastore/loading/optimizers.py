"""Plans the load of a model's optimizers, for a restore."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from deltastore.errors import MismatchError
from deltastore.loading.options import LoadOptions, by_new_name
from deltastore.loading.plan import LoadPlan
from deltastore.loading.table_checks import fitting_columns
from deltastore.model import (
    is_partitioned,
    load_side_state,
    load_whole_state,
    load_wrapper_state,
    run_own_loading,
)
from deltastore.store.format import (
    BOOKKEEPING,
    OPTIMIZER,
    OPTIMIZER_WHOLE,
    OPTIMIZER_WRAPPER,
    WEIGHT,
    side_key,
    weight_key,
)
from deltastore.store.read import DenseState
from deltastore.tables import StatePlan, is_a, revive


def add_optimizers(
    plan: LoadPlan, dense: DenseState, world_size: int, options: LoadOptions
) -> None:
    """The plan has all of the model's own state by now, and `skipped` what of that does not fit."""
    optimizers, changed = plan.model.optimizers, _has_changed(plan)
    names = [key.removeprefix(OPTIMIZER) for key in dense.keys(OPTIMIZER)]
    stored_names = by_new_name(names, options.rename)
    _note_unpaired(plan, dense, stored_names, options)
    states = _plan_states(plan, dense, stored_names, options)
    plan.before_rows += [state.allocate for state in states.values() if state.allocate]
    _leave_columns_alone(plan, states)
    by_position = "is kept by position, and the model's parameters have changed"
    for key, optimizer in optimizers.opaque.items():
        if changed or key not in dense:
            plan.skipped.setdefault(key, by_position)
            continue
        sources = [dense]
        if is_partitioned(optimizer) and world_size != plan.snapshot.ranks:
            sources = [plan.snapshot.dense(rank) for rank in range(plan.snapshot.ranks)]
        saved = [source.value(key, revive) for source in sources]
        plan.after_rows.append(partial(load_whole_state, optimizer, saved))
        if side_key(key) in dense:
            side = dense.value(side_key(key), revive)
            plan.after_rows.append(partial(load_side_state, optimizer, side))
    for key, wrapper in optimizers.wrappers.items():
        entry = dense.value(key, revive) if key in dense else None
        if entry is None or (changed and "own" in entry):
            plan.skipped.setdefault(key, by_position)
        else:
            plan.after_rows.append(partial(load_wrapper_state, wrapper, entry))
    for wrapper in optimizers.wrappers.values():
        if is_a(wrapper, "OptimizerWrapper"):
            plan.after_rows.append(wrapper.post_load_state_dict)
    # Last, because a warm-up has just recomputed the learning rates, and the saved ones must win.
    plan.after_rows += [state.apply for state in states.values() if state.converted]
    plan.after_rows += [state.apply for state in states.values() if not state.converted]
    plan.after_rows += [partial(run_own_loading, each) for each in optimizers.self_loading]


def _has_changed(plan: LoadPlan) -> bool:
    """Whether some parameter, or some row, is not where it was."""
    return bool(plan.skipped) or any(
        each.moves is not None
        or plan.snapshot.schema(each.table).rows not in (None, each.shard.region.table_rows)
        for each in plan.streamed
    )


def _note_unpaired(
    plan: LoadPlan, dense: DenseState, stored_names: Mapping[str, str], options: LoadOptions
) -> None:
    model = plan.model
    own = {OPTIMIZER + name for name in model.optimizer_states}
    own |= model.optimizers.wrappers.keys() | model.optimizers.opaque.keys()
    stored = {OPTIMIZER + name for name in stored_names}
    stored |= {*dense.keys(OPTIMIZER_WRAPPER), *dense.keys(OPTIMIZER_WHOLE)}
    for key in sorted(key for key in own ^ stored if not model.entry_is_elsewhere(key)):
        has, lacks = ("store", "model") if key in stored else ("model", "store")
        name = key.partition("/")[2]
        if not options.skip_unfit:
            raise MismatchError(
                f"The {has} has optimizer state for {name!r}, and the {lacks} has none. Pass the "
                "same optimizer= as when it was saved."
            )
        if not _is_skipped(plan, stored_names.get(name, name)):
            plan.skipped[key] = f"is not in the {lacks}"


def _plan_states(
    plan: LoadPlan, dense: DenseState, stored_names: Mapping[str, str], options: LoadOptions
) -> dict[str, StatePlan]:
    columns = {
        weight_key(name): {key: column for key, column in table.columns.items() if key != WEIGHT}
        for name, table in plan.snapshot.tables.items()
    }
    states = {}
    for name, state in plan.model.optimizer_states.items():
        if name in stored_names and not _is_skipped(plan, name):
            stored = stored_names[name]
            try:
                states[name] = state.plan(stored, dense, columns.get(stored, {}))
            except MismatchError as error:
                if not options.skip_unfit:
                    raise
                plan.skipped[OPTIMIZER + name] = f"does not fit: {str(error).partition('. ')[0]}"
    return states


def _is_skipped(plan: LoadPlan, name: str) -> bool:
    """Whether the parameter or the table is, that some optimizer state has this name for."""
    parameter = name.partition("#")[0]
    return parameter in plan.skipped or parameter.rpartition(".")[0] in plan.skipped


def _leave_columns_alone(plan: LoadPlan, states: Mapping[str, StatePlan]) -> None:
    """Those of tables whose optimizer state is not loaded."""
    for at, binding in enumerate(plan.streamed):
        name = weight_key(binding.shard.region.table)
        if name in plan.model.optimizer_states and name not in states:
            stored = plan.snapshot.schema(binding.table)
            names = fitting_columns(binding.shard, stored, BOOKKEEPING)
            plan.streamed[at] = replace(binding, names=names)
