"""Fetches what a follower needs to get from one version to another.

Its model serves requests until the moment of the update, which must be quick and must not fail.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from deltastore.errors import DamagedStoreError, DeltaStoreError, UnsupportedError
from deltastore.loading.options import LoadOptions
from deltastore.loading.plan import LoadPlan
from deltastore.loading.planner import plan_load
from deltastore.loading.rows import Binding, ShardRows, read_rows
from deltastore.model import LiveModel
from deltastore.store import as_ids
from deltastore.store.format import Record
from deltastore.store.read import MOST_LAYERS, Deltas, History, Snapshot

_WINDOWS = 32  # A comparison reads the model in at least so many.
_LEAST_WINDOW_BYTES = 1 << 20
_BYTES_PER_LAYER = 1 << 20  # What could be compared in the time that one more delta takes.


class NoRoomError(DeltaStoreError):
    """The rows that differ do not fit beside the model."""


def plan_update(
    history: History,
    current: Record | None,
    target: Record,
    model: LiveModel,
    options: LoadOptions,
    budget: int,
    *,
    must_compare: bool,
) -> LoadPlan:
    """`budget` is the most memory that rows may take, unless a quarter of the tables is more.

    Applying the plan can fail only if it streams, which a first load does.
    """
    if current is not None and not must_compare and _deltas_are_quicker(current, target, model):
        # If a delta is missing, it was most likely pruned. If not, the whole chain will say so too.
        with contextlib.suppress(DamagedStoreError, NoRoomError):
            deltas = Deltas.between(history, current, target)
            if deltas is not None:
                plan = _plan(deltas, model, options)
                return _staged(plan, _rows_in_deltas(deltas, plan.streamed), budget)
    plan = _plan(Snapshot.open(history, target), model, options)
    if current is None:
        return plan
    return _staged(plan, _differing_rows(plan.snapshot, plan.streamed), budget)


def _deltas_are_quicker(current: Record, target: Record, model: LiveModel) -> bool:
    count = target.number - current.number
    if count <= MOST_LAYERS:
        return True
    cells = sum(len(each.region.rows) * each.region.dim for each in model.shards)
    return count * (_BYTES_PER_LAYER + target.layer.bytes) < 4 * cells


def _plan(snapshot: Snapshot, model: LiveModel, options: LoadOptions) -> LoadPlan:
    for shard in model.shards:
        is_followed = options.tables is None or shard.region.table in options.tables
        if shard.region.keyed and not shard.can_delete and is_followed:
            raise UnsupportedError(
                f"Table {shard.region.table!r} is keyed in the model, and FBGEMM's training "
                "kernel cannot delete a row, so evicted ids would go on being served. Follow it "
                "into a fixed table, or one that you register."
            )
    return plan_load(snapshot, model, options)


def _staged(plan: LoadPlan, rows: Iterable[ShardRows], budget: int) -> LoadPlan:
    room, size = budget, 0
    for some in rows:
        size += some.bytes
        if size > room and size > (room := max(budget, _size(plan.streamed) // 4)):
            raise NoRoomError(
                f"Version {plan.snapshot.record.number} differs in too many rows to hold them "
                f"beside the model, in {room:,} bytes. Raise staging_bytes if there is more "
                "memory. Or restart this server: a first load goes straight into the model."
            )
        plan.fetched.append(some)
    plan.streamed = []
    return plan


def _size(bindings: Sequence[Binding]) -> int:
    return sum(len(each.shard.existing()) * each.row_bytes for each in bindings)


def _differing_rows(snapshot: Snapshot, bindings: Sequence[Binding]) -> Iterator[ShardRows]:
    """Reads all rows, a window at a time, and compares them with those in the model."""
    keys = {b.shard: as_ids(b.shard.existing()) for b in bindings if b.shard.region.keyed}
    window = max(_size(bindings) // _WINDOWS, _LEAST_WINDOW_BYTES) if bindings else 0
    for rows in read_rows(snapshot, bindings, window):
        differs = rows.differing(keys.get(rows.shard), rows.values.keys())
        if differs.all():
            yield rows
        elif differs.any():
            values = {name: np.compress(differs, each, 0) for name, each in rows.values.items()}
            yield ShardRows(rows.shard, as_ids(rows.ids)[differs], values)
    for binding in bindings:
        if len(extra := binding.extra_ids(snapshot)):
            yield ShardRows(binding.shard, extra, {}, deleted=True)


def _rows_in_deltas(deltas: Deltas, bindings: Sequence[Binding]) -> Iterator[ShardRows]:
    whole = [each for each in bindings if deltas.holds_whole(each.table)]
    # One admission changes where many ids of another bucket layout go.
    moved = [each for each in bindings if each.moves and not deltas.holds_whole(each.table)]
    changed = [each for each in bindings if not each.moves and not deltas.holds_whole(each.table)]
    from_deltas, from_chain = [], []
    changed_ids = deltas.changed_ids([(each.table, each.shard.region.ids) for each in changed])
    for binding, ids in zip(changed, changed_ids, strict=True):
        shard, start = binding.shard, binding.shard.region.rows.start
        ids = as_ids(shard.owned(ids - start)) + start
        if shard.region.keyed and len(ids):
            written = deltas.present(binding.table, ids)
            if len(written) < len(ids):
                gone = np.setdiff1d(ids, written, assume_unique=True) - start
                gone = np.intersect1d(gone, shard.existing(), assume_unique=True)
                yield ShardRows(shard, gone, {}, deleted=True)
            ids = written
        complete = deltas.complete_rows(binding.table, ids)
        if not complete.all():
            from_chain.append(replace(binding, ids=ids[~complete] - start))
            ids = ids[complete]
        from_deltas.append(replace(binding, ids=ids - start))
    yield from read_rows(deltas, from_deltas)
    yield from _differing_rows(deltas, whole)
    if from_chain or moved:
        yield from read_rows(deltas.whole_version, from_chain)
        yield from _differing_rows(deltas.whole_version, moved)
