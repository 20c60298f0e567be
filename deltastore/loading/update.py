"""Chooses how a follower gets from one version to another, and fetches what that takes.

Its model serves requests until the moment of the update, which must be quick and must not fail.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from deltastore.errors import DamagedStoreError, UnsupportedError
from deltastore.loading.options import LoadOptions
from deltastore.loading.plan import LoadPlan
from deltastore.loading.planner import plan_load
from deltastore.loading.rows import Binding, ShardRows, read_rows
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
            # One admission changes where many ids of another bucket layout go.
            whole = [each for each in plan.streamed if each.moves or deltas.holds_whole(each.table)]
            if _fits(whole, budget):
                plan.fetched += _fetch_changes(deltas, plan.streamed)
                plan.streamed = []
                return plan
    plan = _plan(Snapshot.open(history, target), model, options)
    rows = read_rows(plan.snapshot, plan.streamed)
    if _fits(plan.streamed, budget):
        plan.fetched += rows
        plan.streamed = []
    else:
        for _ in rows:  # This finds any damage now, before the model is touched.
            pass
    return plan


def _fetch_changes(deltas: Deltas, bindings: Sequence[Binding]) -> list[ShardRows]:
    from_deltas, from_chain, changed = [], [], []
    for binding in bindings:
        if deltas.holds_whole(binding.table):
            from_deltas.append(binding)
        elif binding.moves:
            from_chain.append(binding)
        else:
            changed.append(binding)
    changed_ids = deltas.changed_ids([(each.table, each.shard.region.rows) for each in changed])
    for binding, ids in zip(changed, changed_ids, strict=True):
        complete = deltas.complete_rows(binding.table, ids)
        local = ids - binding.shard.region.rows.start
        if not complete.all():
            from_chain.append(replace(binding, ids=local[~complete]))
            local = local[complete]
        from_deltas.append(replace(binding, ids=local))
    fetched = list(read_rows(deltas, from_deltas))
    if from_chain:
        fetched += read_rows(deltas.whole_version, from_chain)
    return fetched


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
