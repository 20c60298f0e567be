"""Tables behind managed collisions, by the ids that users know."""

from collections.abc import Iterable, Iterator, Mapping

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
    slots, owners = slots_of(snapshot, table, raw_ids)
    return by_raw_id(snapshot.read(table, slots, columns), owners)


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
    stored = rows.columns[IDENTITIES].reshape(-1)
    identities = stored.astype(np.int64, copy=False)
    buckets = np.searchsorted(slots.edges, rows.ids, "right") - 1
    used = (identities != slots.empty) & (identities != slots.erased(stored.dtype.name))
    return identities * slots.scale + buckets * slots.step, used


def slots_of(snapshot: Snapshot, table: str, raw_ids: Ids) -> tuple[Ids, Ids]:
    """The sorted slots that hold one of the raw ids, and which that is."""
    found = [np.empty((2, 0), np.int64)]
    for slots, owners in _occupants(snapshot, table):
        found.append(np.stack([slots, owners])[:, np.isin(owners, raw_ids)])
    slots, owners = np.concatenate(found, axis=1)
    return slots, owners


def holding(rows: Rows, slots: Slots, raw_ids: Ids) -> Array:
    """For each row, whether its slot holds one of the raw ids."""
    owners, used = raw_ids_in(rows, slots)
    return np.asarray(used & np.isin(owners, raw_ids))


def by_raw_id(rows: Rows, owners: Ids) -> Rows:
    """`rows` are by slot."""
    owners, order = np.unique(owners, return_index=True)
    return Rows(
        owners, {name: array[order] for name, array in (rows.columns | {SLOT: rows.ids}).items()}
    )


def blank_rows(columns: Mapping[str, Array], at: Array, slots: Slots | None) -> None:
    """Erases rows in place."""
    for name, values in columns.items():
        values[at] = slots.erased(values.dtype.name) if slots and name == IDENTITIES else 0
