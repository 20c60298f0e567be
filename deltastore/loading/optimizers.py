"""Plans the load of a model's optimizers, for a restore."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from deltastore.errors import MismatchError
from deltastore.loading.optimizer_state import (
    load_empty_groups,
    load_side_state,
    load_whole_state,
    load_wrapper_state,
    run_own_loading,
)
from deltastore.loading.options import LoadOptions, by_new_name, renamed
from deltastore.loading.plan import LoadPlan
from deltastore.loading.table_checks import fitting_columns
from deltastore.model import (
    Order,
    group_orders,
    is_partitioned,
    replace_gradients,
    waiting_gradients,
)
from deltastore.store.format import (
    BOOKKEEPING,
    GRADIENT,
    GROUPS,
    OPTIMIZER,
    OPTIMIZER_WHOLE,
    OPTIMIZER_WRAPPER,
    OUTSIDE,
    WEIGHT,
    side_key,
    weight_key,
)
from deltastore.store.read import DenseState
from deltastore.tables import StatePlan, is_a, plan_copy, revive

log = logging.getLogger("deltastore")


def add_optimizers(
    plan: LoadPlan, dense: DenseState, world_size: int, options: LoadOptions
) -> None:
    """The plan has all of the model's own state by now, and `skipped` what of that does not fit."""
    waiting = list(waiting_gradients(plan.model.stepped))  # Before anything else looks at them.
    optimizers, changed = plan.model.optimizers, _has_changed(plan)
    names = [key.removeprefix(OPTIMIZER) for key in dense.keys(OPTIMIZER)]
    stored_names = by_new_name(names, options.rename)
    _note_unpaired(plan, dense, stored_names, options)
    states = _plan_states(plan, dense, stored_names, options)
    plan.before_rows += [state.allocate for state in states.values() if state.allocate]
    _leave_columns_alone(plan, states)
    by_position = "is kept by position, and the model's parameters have changed"
    reordered = _reordered_optimizers(plan, dense, options)
    for key, optimizer in optimizers.opaque.items():
        if changed or key in reordered or key not in dense:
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
        if entry is None or ((changed or key in reordered) and "own" in entry):
            plan.skipped.setdefault(key, by_position)
        else:
            plan.after_rows.append(partial(load_wrapper_state, wrapper, entry))
    _add_outside_tensors(plan, dense, options)
    if GROUPS in dense:
        plan.after_rows.append(partial(load_empty_groups, plan.model, dense.value(GROUPS, revive)))
    for wrapper in optimizers.wrappers.values():
        if is_a(wrapper, "OptimizerWrapper"):
            plan.after_rows.append(wrapper.post_load_state_dict)
    # Last, because a warm-up has just recomputed the learning rates, and the saved ones must win.
    plan.after_rows += [state.apply for state in states.values() if state.converted]
    plan.after_rows += [state.apply for state in states.values() if not state.converted]
    plan.after_rows += [partial(run_own_loading, each) for each in optimizers.self_loading]
    _add_gradients(plan, dense, waiting, options)


def moved_parameters(
    plan: LoadPlan,
    dense: DenseState,
    options: LoadOptions,
    moved: Callable[..., list[str]],
) -> dict[str, list[str]]:
    """By each optimizer's key, those that `moved` finds, if any."""
    saved = dense.value(GROUPS, revive)["orders"] if GROUPS in dense else {}
    found = {
        key: moved(order, saved[key], lambda name: renamed(name, options.rename) or name)
        for key, order in group_orders(plan.model).items()
        if key in saved
    }
    return {key: names for key, names in found.items() if names}


def _reordered_optimizers(plan: LoadPlan, dense: DenseState, options: LoadOptions) -> set[str]:
    """Those whose state is kept by position, and would go to other parameters than it came from."""
    optimizers, found = plan.model.optimizers, set()
    for key, names in moved_parameters(plan, dense, options, moved_in_order).items():
        has_own = key in optimizers.wrappers and key in dense and "own" in dense.value(key)
        if has_own or (
            key in optimizers.opaque and not is_a(optimizers.all[key], "KeyedOptimizer")
        ):
            if not options.skip_unfit:
                raise MismatchError(
                    f"{type(optimizers.all[key]).__name__} keeps its state by position, and "
                    f"{names[:5]} stand where other parameters stood. Give it its parameters in "
                    "the order in which they were saved."
                )
            found.add(key)
    return found


def _add_outside_tensors(plan: LoadPlan, dense: DenseState, options: LoadOptions) -> None:
    """They come after their optimizer's own loading, which may derive them from the model."""
    skipped = tuple(f"of {key.partition('/')[2]}>" for key in plan.skipped)
    for name in plan.model.outside:
        if OUTSIDE + name not in dense and GROUPS not in dense:
            log.warning("%s is not in the stored version, so it is left as it is.", name)
        elif not name.endswith(skipped):
            try:
                if OUTSIDE + name not in dense:
                    raise MismatchError(f"{name} is not in the store. Pass the same optimizer=.")
                plan.after_rows.append(
                    plan_copy(dense, OUTSIDE + name, plan.model.stepped[name], name)
                )
            except MismatchError as error:
                if not options.skip_unfit:
                    raise
                plan.skipped[name] = f"does not fit: {str(error).partition('. ')[0]}"


def _add_gradients(
    plan: LoadPlan, dense: DenseState, waiting: list[str], options: LoadOptions
) -> None:
    stepped, saved = plan.model.stepped, {}
    names = [key.removeprefix(GRADIENT) for key in dense.keys(GRADIENT)]
    for name, stored in by_new_name(names, options.rename).items():
        gradient = dense.value(GRADIENT + stored, revive)
        if name in stepped and not _is_skipped(plan, name):
            if (gradient.shape, gradient.dtype) == (stepped[name].shape, stepped[name].dtype):
                saved[name] = gradient
            else:
                plan.skipped[GRADIENT + name] = "is for a parameter of another shape or dtype"
    plan.after_rows.append(partial(replace_gradients, stepped, waiting, saved))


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
                "same optimizer= as when it was saved, or strict=False to go on without that state."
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


def moved_in_order(now: Order, saved: Order, rename: Callable[[str], str]) -> list[str]:
    """The parameters that stand where another one stood."""
    before = [rename(name) for group in saved for name in group]
    after = [name for group in now for name in group]
    return [new for old, new in zip(before, after, strict=False) if old != new]


def moved_between_groups(now: Order, saved: Order, rename: Callable[[str], str]) -> list[str]:
    """The parameters whose group has another position than it had."""
    before = {rename(name): at for at, group in enumerate(saved) for name in group}
    return [name for at, group in enumerate(now) for name in group if before.get(name, at) != at]
