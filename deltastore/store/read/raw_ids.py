"""Tables behind managed collisions, by the ids that users know."""

from collections.abc import Iterable, Iterator

import numpy as np

from deltastore.errors import InvalidInputError
from deltastore.storage import Array, Ids
from deltastore.store.format import IDENTITIES, Slots
from deltastore.store.read.snapshot import Snapshot
from deltastore.store.results import Turnover
from deltastore.store.rows import Rows
from deltastore.store.selection import distinct

SLOT = "slot"
_SLOTS_AT_ONCE = 1 << 22


def read_raw(snapshot: Snapshot, table: str, raw_ids: Ids, columns: Iterable[str] | None) -> Rows:
    if snapshot.schema(table).keyed:
        return snapshot.read(table, snapshot.existing(table, raw_ids), columns)
    found = [np.empty((2, 0), np.int64)]
    for slots, owners in _occupants(snapshot, table):
        found.append(np.stack([slots, owners])[:, np.isin(owners, raw_ids)])
    slots, owners = np.concatenate(found, axis=1)
    values = snapshot.read(table, slots, columns).columns | {SLOT: slots}
    owners, order = np.unique(owners, return_index=True)
    return Rows(owners, {name: array[order] for name, array in values.items()})


def turnover(old: Snapshot, new: Snapshot, table: str) -> Turnover:
    before, after = (distinct(_raw_ids(snapshot, table)) for snapshot in (old, new))
    return Turnover(
        np.setdiff1d(after, before, assume_unique=True),
        np.setdiff1d(before, after, assume_unique=True),
    )


def _raw_ids(snapshot: Snapshot, table: str) -> Ids:
    if snapshot.schema(table).keyed:
        return np.asarray(snapshot.existing(table))
    return np.concatenate([np.empty(0, np.int64), *(ids for _, ids in _occupants(snapshot, table))])


def _occupants(snapshot: Snapshot, table: str) -> Iterator[tuple[Ids, Ids]]:
    """The slots in use, and the raw id in each."""
    slots = snapshot.schema(table).slots
    if slots is None:
        raise InvalidInputError(f"Table {table!r} has no managed collisions, so no raw ids.")
    for ids in snapshot.batches(table, _SLOTS_AT_ONCE):
        rows = snapshot.read(table, ids, [IDENTITIES])
        raw_ids, used = raw_ids_in(rows, slots)
        yield rows.ids[used], raw_ids[used]


def raw_ids_in(rows: Rows, slots: Slots) -> tuple[Ids, Array]:
    """The raw id in each row's slot, and whether the slot is in use at all."""
    identities = rows.columns[IDENTITIES].reshape(-1).astype(np.int64, copy=False)
    buckets = np.searchsorted(slots.edges, rows.ids, "right") - 1
    return identities * slots.scale + buckets * slots.step, identities != slots.empty
