"""Compares two versions, row by row."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from deltastore.errors import DamagedStoreError
from deltastore.storage import Array, Ids, rows_differ
from deltastore.store.format import WEIGHT, Record
from deltastore.store.read.deltas import Deltas
from deltastore.store.read.keys import last_events
from deltastore.store.read.snapshot import Snapshot
from deltastore.store.rows import Rows
from deltastore.store.selection import Selection, as_ids, merge_sorted

_BATCH_BYTES = 8 << 20  # Comparing takes about ten times that.
_FEW_DELTAS = 16
_BYTES_PER_LAYER = 256 << 10  # What could be compared in the time that opening one takes.
_Names = Sequence[str] | None
_NONE: Ids = np.empty(0, np.int64)
_opened = WeakKeyDictionary[Snapshot, tuple[Record, Deltas | None]]()  # Once for all tables.


@dataclass
class Difference:
    """How one table differs. `top` has the ids that moved furthest first, and how far they did."""

    added: int = 0
    changed: int = 0
    deleted: int = 0
    top: list[tuple[int, float]] = field(default_factory=list)


@dataclass(frozen=True)
class _Batch:
    """Rows that differ. `added` of them are new, and `distances` gives how far each one moved."""

    rows: Rows
    added: int
    distances: Callable[[], Array]


def difference(
    old: Snapshot, new: Snapshot, table: str, top: int, columns: _Names = None
) -> Difference:
    """Needs bounded memory, however many rows differ."""
    found = Difference()
    for batch in _compare(old, new, table, columns):
        found.added += batch.added
        found.changed += len(batch.rows) - batch.added
        found.deleted += len(batch.rows.deleted)
        distances = batch.distances()
        best = np.argsort(-distances, kind="stable")[:top]
        found.top += zip(batch.rows.ids[best].tolist(), distances[best].tolist(), strict=True)
        found.top = sorted(found.top, key=lambda pair: -pair[1])[:top]
    return found


def net_changes(
    old: Snapshot, new: Snapshot, top: int | None, tables: _Names, columns: _Names, with_old: bool
) -> dict[str, Rows]:
    """Per table, the rows of `new` that differ from `old`, and the ids that are gone."""
    chosen = new.tables | old.tables if tables is None else tables
    empty = {  # This refuses unknown names, before any row is read.
        table: new.read(table, _NONE, columns)
        for table in chosen
        if table in new.tables or table not in old.tables
    }
    changes = {}
    for table in chosen:
        distances = [np.empty(0)]
        if top is None:
            batches = []
            for batch in _compare(old, new, table, columns):
                batches.append(batch.rows)
                distances += [batch.distances()] if with_old else []
        else:
            furthest = sorted(difference(old, new, table, top, columns).top)
            ids = np.array([key for key, _ in furthest], np.int64)
            batches = [new.read(table, ids, columns)] if len(ids) else []
            distances.append(np.array([distance for _, distance in furthest]))
        if any(batches):
            rows = changes[table] = _concatenate([empty.get(table, Rows([], {})), *batches])
            if with_old or top is not None:
                rows.distances = np.concatenate(distances)
            if with_old:
                rows.old = _old_rows(old, table, merge_sorted([rows.ids, rows.deleted]), columns)
    return changes


def _old_rows(old: Snapshot, table: str, ids: Ids, columns: _Names) -> Rows:
    if table not in old.tables:
        return Rows([], {})
    had = [name for name in old.schema(table).columns if columns is None or name in columns]
    return old.read(table, old.present(table, ids), had)


def changed_rows(
    old: Snapshot, new: Snapshot, table: str, columns: _Names = None
) -> Iterator[Rows]:
    """One table's `net_changes`, a bounded batch at a time. Deletions come last."""
    return (batch.rows for batch in _compare(old, new, table, columns) if batch.rows)


def _concatenate(batches: Sequence[Rows]) -> Rows:
    """The first has no rows, and says what columns there are."""
    written = [batches[0], *filter(len, batches)]
    columns = {
        name: np.concatenate([rows.columns[name] for rows in written])
        for name in written[0].columns
    }
    deleted = np.concatenate([rows.deleted for rows in batches])
    return Rows(np.concatenate([rows.ids for rows in written]), columns, deleted)


def _compare(old: Snapshot, new: Snapshot, table: str, columns: _Names) -> Iterator[_Batch]:
    """First the rows that were added or changed, and then the ids that were deleted."""
    schemas = [snapshot.tables[table] for snapshot in (old, new) if table in snapshot.tables]
    size = max(1, _BATCH_BYTES // max(32 + schema.row_bytes for schema in schemas))
    in_deltas = new.retrying(partial(_ids_in_deltas, old, new, table))

    def candidates(snapshot: Snapshot) -> Iterator[Ids]:
        if in_deltas is not None:
            for start in range(0, len(in_deltas), size):
                yield snapshot.present(table, in_deltas[start : start + size])
        elif table in snapshot.tables:
            yield from map(as_ids, snapshot.batches(table, size))

    for ids in filter(len, candidates(new)):
        yield _compare_rows(old, new, table, ids, columns)
    resized = len({schema.rows for schema in schemas}) > 1
    if table not in new.tables or resized or schemas[0].keyed:
        for ids in candidates(old):
            deleted = np.setdiff1d(ids, new.present(table, ids), assume_unique=True)
            yield _Batch(Rows([], {}, deleted), 0, partial(np.empty, 0))


def _compare_rows(old: Snapshot, new: Snapshot, table: str, ids: Ids, columns: _Names) -> _Batch:
    common, before = old.present(table, ids), {}
    after = new.read(table, _as_range_if_consecutive(ids), columns).columns
    if len(common):
        had = [name for name in old.schema(table).columns if columns is None or name in columns]
        before = old.read(table, _as_range_if_consecutive(common), had).columns
    existed = np.ones(len(ids), np.bool_)
    if len(common) < len(ids):
        existed = np.isin(ids, common, assume_unique=True)
    differs = ~existed | (before.keys() != after.keys())
    for name in before.keys() & after.keys():
        was, now = before[name], _chosen(after[name], existed)
        if (was.dtype, was.shape) != (now.dtype, now.shape):
            differs[:] = True
        else:
            differs[existed] |= rows_differ(was, now)
    rows = Rows(ids[differs], {name: _chosen(values, differs) for name, values in after.items()})

    def distances() -> Array:
        squares = np.zeros(len(rows))
        for name in [WEIGHT] if WEIGHT in after else after:
            wide_enough = np.complex128 if after[name].dtype.kind == "c" else np.float64
            moved = rows.columns[name].astype(wide_enough)  # A new row moved from zero.
            with np.errstate(all="ignore"):
                if name in before and before[name].shape[1:] == moved.shape[1:]:
                    moved[existed[differs]] -= before[name][differs[existed]].astype(wide_enough)
                squares += (np.abs(moved) ** 2).sum(tuple(range(1, moved.ndim)))
        return np.sqrt(np.where(np.isnan(squares), np.inf, squares))

    return _Batch(rows, len(ids) - len(common), distances)


def _chosen(values: Array, flags: Array) -> Array:
    return values if flags.all() else np.compress(flags, values, 0)


def _ids_in_deltas(old: Snapshot, new: Snapshot, table: str) -> Ids | None:
    """At least the ids in the deltas from `old` to `new`. None if all ids must be compared."""
    first, last = old.record.number, new.record.number
    if old.record == new.record:
        return _NONE
    if table not in new.tables or not new.record.base <= first < last:
        return None
    layers = new.layers_of(table)
    later = {layer.path for layer in layers if layer.number > first}
    # A merged layer may also have rows from before, and then a few deltas are quicker to read.
    is_exact = any(layer.number == first for layer in layers)
    if is_exact or (len(later) < len(layers) and last - first > _FEW_DELTAS):
        blocks = (block for block in new.blocks(table, None) if block.layer.path in later)
        return last_events(blocks, None)[0]
    size = sum(layer.ref.bytes for layer in new.layers)
    with contextlib.suppress(DamagedStoreError):  # A prune may have taken one.
        if last - first <= max(_FEW_DELTAS, size // _BYTES_PER_LAYER):
            if new not in _opened or _opened[new][0] != old.record:
                assert new.history is not None
                _opened[new] = old.record, Deltas.between(new.history, old.record, new.record)
            deltas = _opened[new][1]
            if deltas is not None and not deltas.holds_whole(table):
                return last_events(deltas.blocks(table, None), None)[0]
    return None


def _as_range_if_consecutive(ids: Ids) -> Selection:
    """A range reads faster."""
    first, last = int(ids[0]), int(ids[-1])
    return range(first, last + 1) if last - first + 1 == len(ids) else ids
