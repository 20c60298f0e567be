"""Fetches a plan's rows before it is applied, so that applying it is quick and cannot fail.

A follower does this, because its model serves requests until the moment of the update.
"""

from collections.abc import Sequence

from deltastore.loading.plan import FetchedRows, LoadPlan
from deltastore.loading.rows import Binding, stored_rows
from deltastore.store import Selection, as_ids, shift
from deltastore.store.read import Deltas, Snapshot

_Wanted = tuple[Binding, Selection]


def prefetch_all(plan: LoadPlan) -> None:
    plan.fetched += _fetch_tables(plan.snapshot, plan.streamed)
    plan.streamed = []


def is_read_whole(binding: Binding, deltas: Deltas) -> bool:
    """One admission changes where many ids of another bucket layout go."""
    return binding.moves is not None or deltas.holds_whole(binding.table)


def prefetch_changes(plan: LoadPlan, deltas: Deltas) -> None:
    """For a plan made from `deltas`: fetches only the rows that they changed."""
    whole = [binding for binding in plan.streamed if deltas.holds_whole(binding.table)]
    rest = [binding for binding in plan.streamed if not deltas.holds_whole(binding.table)]
    moved = [binding for binding in rest if binding.moves is not None]
    changed = [binding for binding in rest if binding.moves is None]
    changed_ids = deltas.changed_ids([(b.table, b.shard.region.rows) for b in changed])
    from_deltas, from_chain = [], []
    for binding, ids in zip(changed, changed_ids, strict=True):
        complete = deltas.complete_rows(binding.table, ids)
        local = as_ids(shift(ids, -binding.shard.region.rows.start))
        if complete.all():
            from_deltas.append((binding, local))
        else:
            from_deltas.append((binding, local[complete]))
            from_chain.append((binding, local[~complete]))
    plan.fetched += _fetch_tables(deltas, whole, from_deltas)
    if from_chain or moved:
        plan.fetched += _fetch_tables(deltas.whole_version, moved, from_chain)
    plan.streamed = []


def read_and_discard(plan: LoadPlan) -> None:
    """For rows that do not fit in memory: finds any damage now, before the model is touched."""
    for binding in plan.streamed:
        for ids in binding.windows(plan.snapshot):
            stored_rows(plan.snapshot, [(binding, ids)])


def _fetch_tables(
    snapshot: Snapshot, bindings: Sequence[Binding], more: Sequence[_Wanted] = ()
) -> list[FetchedRows]:
    """Small tables are fetched all at once, and `more` rows with them.

    Large ones go a window at a time, because their floats may dwarf their quantized form.
    """
    fetched, together = [], list(more)
    for binding in bindings:
        small = len(binding.shard.region.rows) <= binding.window_rows // 16
        for ids in binding.windows(snapshot):
            if small:
                together.append((binding, ids))
            else:
                fetched += _fetch(snapshot, [(binding, ids)])
    return fetched + _fetch(snapshot, together)


def _fetch(snapshot: Snapshot, wanted: Sequence[_Wanted]) -> list[FetchedRows]:
    wanted = [(binding, ids) for binding, ids in wanted if len(ids)]
    pairs = zip(wanted, stored_rows(snapshot, wanted), strict=True)
    return [FetchedRows(binding.shard, ids, values) for (binding, ids), values in pairs]
