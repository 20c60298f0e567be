"""Chooses how a follower gets from one version to another, and fetches what that takes."""

import contextlib
from collections.abc import Sequence

from deltastore.errors import DamagedStoreError, UnsupportedError
from deltastore.loading import (
    Binding,
    LoadOptions,
    LoadPlan,
    is_read_whole,
    plan_load,
    prefetch_all,
    prefetch_changes,
    read_and_discard,
)
from deltastore.model import LiveModel
from deltastore.store.format import Record
from deltastore.store.read import Deltas, History, Snapshot


def plan_update(
    history: History,
    current: Record | None,
    target: Record,
    model: LiveModel,
    options: LoadOptions,
    budget: int | None,
) -> LoadPlan:
    """`budget` is the most memory that whole tables may take beside the model.

    Applying the plan can fail only if it streams, as a first load does, and one past the budget.
    """
    if current is None:
        return _plan(Snapshot.open(history, target), model, options)
    # If a delta is missing, it was most likely pruned. If not, the whole chain will say so too.
    with contextlib.suppress(DamagedStoreError):
        deltas = Deltas.between(history, current, target)
        if deltas is not None:
            plan = _plan(deltas, model, options)
            whole = [each for each in plan.streamed if is_read_whole(each, deltas)]
            if _fits(whole, budget):
                prefetch_changes(plan, deltas)
                return plan
    plan = _plan(Snapshot.open(history, target), model, options)
    if _fits(plan.streamed, budget):
        prefetch_all(plan)
    else:
        read_and_discard(plan)
    return plan


def _plan(snapshot: Snapshot, model: LiveModel, options: LoadOptions) -> LoadPlan:
    plan = plan_load(snapshot, model, options)
    for binding in plan.streamed:
        if binding.shard.region.keyed:
            raise UnsupportedError(
                f"Table {binding.shard.region.table!r} is keyed in the model, and FBGEMM "
                "cannot delete a row, so evicted ids would go on being served. Follow it into a "
                "fixed table, or leave it out of tables= and apply DeltaStore.changes() yourself."
            )
    return plan


def _fits(bindings: Sequence[Binding], budget: int | None) -> bool:
    size = sum(len(binding.shard.region.rows) * binding.row_bytes for binding in bindings)
    return budget is None or size <= budget
