"""Compares two versions, row by row."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from deltastore.storage.dtypes import Array, Ids, as_bytes
from deltastore.store.read.keys import last_events
from deltastore.store.read.snapshot import Snapshot
from deltastore.store.rows import Rows
from deltastore.store.selection import Selection, as_ids

_BATCH_BYTES = 64 << 20
_NONE: Ids = np.empty(0, np.int64)


@dataclass
class Difference:
    """How one table differs. `top` has the ids that moved furthest first, and how far they did."""

    added: int = 0
    changed: int = 0
    deleted: int = 0
    top: list[tuple[int, float]] = field(default_factory=list)


@dataclass(frozen=True)
class _Batch:
    rows: Rows
    added: int
    distances: Array


def difference(old: Snapshot, new: Snapshot, table: str, top: int) -> Difference:
    """Needs bounded memory, however many rows differ."""
    found = Difference()
    for batch in _compare(old, new, table):
        found.added += batch.added
        found.changed += len(batch.rows) - batch.added
        found.deleted += len(batch.rows.deleted)
        best = np.argsort(-batch.distances, kind="stable")[:top]
        found.top += zip(batch.rows.ids[best].tolist(), batch.distances[best].tolist(), strict=True)
        found.top = sorted(found.top, key=lambda pair: -pair[1])[:top]
    return found


def net_changes(old: Snapshot, new: Snapshot, top: int | None) -> dict[str, Rows]:
    changes = {}
    for table in new.tables | old.tables:
        if top is not None:
            ids = np.sort([key for key, _ in difference(old, new, table, top).top]).astype(np.int64)
            batches = [new.read(table, ids)] if len(ids) else []
        else:
            batches = [batch.rows for batch in _compare(old, new, table)]
        written = [rows for rows in batches if len(rows)]
        deleted = np.concatenate([_NONE, *(rows.deleted for rows in batches)])
        if written or len(deleted):
            written = written or (
                [new.read(table, _NONE)] if table in new.tables else [Rows([], {})]
            )
            columns = {
                n: np.concatenate([r.columns[n] for r in written]) for n in written[0].columns
            }
            changes[table] = Rows(np.concatenate([r.ids for r in written]), columns, deleted)
    return changes


def _compare(old: Snapshot, new: Snapshot, table: str) -> Iterator[_Batch]:
    schemas = [snapshot.tables[table] for snapshot in (old, new) if table in snapshot.tables]
    size = max(1, _BATCH_BYTES // max(32 + schema.row_bytes for schema in schemas))
    mentioned = new.retrying(lambda: _mentioned(old, new, table))

    def candidates(snapshot: Snapshot) -> Iterator[Ids]:
        if mentioned is not None:
            for start in range(0, len(mentioned), size):
                yield _among(snapshot, table, mentioned[start : start + size])
        elif table in snapshot.tables:
            yield from map(as_ids, snapshot.batches(table, size))

    for ids in filter(len, candidates(new)):
        yield _compare_rows(old, new, table, ids)
    if table not in new.tables or len({s.rows for s in schemas}) > 1 or schemas[0].keyed:
        for ids in candidates(old):
            yield _Batch(Rows([], {}, np.setdiff1d(ids, _among(new, table, ids))), 0, np.empty(0))


def _compare_rows(old: Snapshot, new: Snapshot, table: str, ids: Ids) -> _Batch:
    common = _among(old, table, ids)
    after = new.read(table, _compact(ids)).columns
    before = old.read(table, _compact(common)).columns if len(common) else {}
    known = np.isin(ids, common, assume_unique=True)
    differs = ~known | (before.keys() != after.keys())
    for name in before.keys() & after.keys():
        a, b = before[name], after[name][known]
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            differs[:] = True
        else:
            differs[known] |= (as_bytes(a) != as_bytes(b)).reshape(len(a), -1).any(1)
    squares = np.zeros(int(differs.sum()))
    for name in ["weight"] if "weight" in after else after:
        moved = after[name][differs].astype(
            np.complex128 if after[name].dtype.kind == "c" else float
        )
        with np.errstate(all="ignore"):
            if name in before and before[name].shape[1:] == moved.shape[1:]:
                moved[known[differs]] -= before[name][differs[known]].astype(moved.dtype)
            squares += (np.abs(moved) ** 2).sum(tuple(range(1, moved.ndim)))
    rows = Rows(ids[differs], {name: values[differs] for name, values in after.items()})
    return _Batch(
        rows, len(ids) - len(common), np.sqrt(np.where(np.isnan(squares), np.inf, squares))
    )


def _mentioned(old: Snapshot, new: Snapshot, table: str) -> Ids | None:
    """The ids in the deltas from `old` to `new`, if such deltas are at hand."""
    count = new.record.number - old.record.number
    if table not in new.tables or not 0 <= count < len(new.layers_of(table)):
        return None
    if not count:
        return _NONE
    return last_events(Snapshot(new.record, new.layers[-count:]).sources(table, None), None)[0]


def _among(snapshot: Snapshot, table: str, ids: Ids) -> Ids:
    if table not in snapshot.tables:
        return _NONE
    rows = snapshot.schema(table).rows
    return as_ids(snapshot.existing(table, ids)) if rows is None else ids[(ids >= 0) & (ids < rows)]


def _compact(ids: Ids) -> Selection:
    """Consecutive ids read faster as a range."""
    first, last = int(ids[0]), int(ids[-1])
    return range(first, last + 1) if last - first + 1 == len(ids) else ids
