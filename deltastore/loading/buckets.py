"""Moves an MCH table into other buckets, as when it was saved on another number of ranks.

Each rank's slots are a bucket, and a raw id is looked up only in the one that it is routed to. A
bucket's last slot is shared by all ids that have none of their own.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from deltastore.storage import Array, Ids, ceil_div
from deltastore.store import Selection, as_ids, distinct
from deltastore.store.format import BOOKKEEPING, IDENTITIES, Slots
from deltastore.store.read import Snapshot

_EMPTY = np.iinfo(np.int64).max  # That is how MCH marks a free slot. MPZCH has -1.


@dataclass(frozen=True)
class Moves:
    """For each slot of the model's table: the stored slot that fills it, and its identity.

    A `vacant` slot borrows the weights of a stored one that was free.
    """

    origins: Ids
    identities: Ids
    vacant: Array

    def to_read(self, slots: Selection) -> Ids:
        return distinct(self.origins[as_ids(slots)])

    def arrange(self, slots: Selection, stored: Mapping[str, Array]) -> dict[str, Array]:
        """`stored` has the rows `to_read(slots)`."""
        slots = as_ids(slots)
        order = self.to_read(slots).searchsorted(self.origins[slots])
        values = {name: column[order] for name, column in stored.items()}
        for name in values.keys() & set(BOOKKEEPING):
            values[name][self.vacant[slots]] = 0
        if IDENTITIES in values:
            values[IDENTITIES] = self.identities[slots]
        return values


def can_move(own: Slots | None, stored: Slots | None) -> bool:
    """Whether both are MCH's, and differ only in their buckets."""
    if own is None or stored is None or not own.empty == stored.empty == _EMPTY:
        return False
    same_ids = stored.input_size in (None, own.input_size)
    return same_ids and own.edges != stored.edges and own.edges[-1:] == stored.edges[-1:]


def plan_moves(snapshot: Snapshot, table: str, own: Slots) -> Moves | str:
    """Returns the reason if the ids do not fit. It holds a few numbers per slot in memory."""
    stored = snapshot.schema(table).slots
    assert stored is not None and own.input_size is not None
    identities = snapshot.read(table, range(own.edges[-1]), [IDENTITIES]).columns[IDENTITIES]
    used = np.flatnonzero(identities != _EMPTY)
    buckets = _route(identities[used], own.input_size, len(own.edges) - 1)
    counts, room = np.bincount(buckets, minlength=len(own.edges) - 1), np.diff(own.edges) - 1
    if (counts > room).any():
        return (
            f"would have {counts.tolist()[:32]} raw ids in buckets with room for "
            f"{room.tolist()[:32]} (use the {len(stored.edges) - 1} ranks that it was saved on)"
        )
    shared = np.array(stored.edges[1:]) - 1
    free = np.setdiff1d(np.flatnonzero(identities == _EMPTY), shared, assume_unique=True)
    origins = np.resize(free if len(free) else shared, len(identities))
    moved, vacant = np.full(len(identities), _EMPTY), np.ones(len(identities), np.bool_)
    for bucket, (start, stop) in enumerate(itertools.pairwise(own.edges)):
        slots = used[buckets == bucket]
        taken = slice(start, start + len(slots))
        origins[taken], moved[taken], vacant[taken] = slots, identities[slots], False
        origins[stop - 1], vacant[stop - 1] = shared[bucket * len(shared) // len(room)], False
    return Moves(origins, moved, vacant)


def _route(raw_ids: Ids, input_size: int, buckets: int) -> Ids:
    """As FBGEMM's `block_bucketize_sparse_features` does, which takes ids as unsigned."""
    ids, block = raw_ids.view(np.uint64), np.uint64(ceil_div(input_size, buckets))
    in_blocks = ids // block
    return np.where(in_blocks < buckets, in_blocks, ids % np.uint64(buckets)).astype(np.int64)
