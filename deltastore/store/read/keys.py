"""Which ids a keyed table has, from the rows and tombstones of its layers, in bounded memory."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from deltastore.storage import Array, Ids
from deltastore.store.read.blocks import StoredBlock, ids_of
from deltastore.store.selection import Selection, as_ids, between, common_ids

_IDS_AT_ONCE = 1 << 20

_Events = tuple[Ids, Array]
"""Ids, and for each whether it was deleted (True) or written (False)."""


def last_events(
    blocks: Iterable[StoredBlock], within: Selection | None, *, keep_cached: bool = False
) -> _Events:
    """The sorted ids that the blocks mention, and whether each was last deleted.

    The blocks must come oldest first. Only the ids in `within` count, if that is given.
    """

    def load(block: StoredBlock, held: Selection) -> _Events:
        ids = as_ids(held)
        if isinstance(within, range):
            ids = ids[between(ids, within.start, within.stop - 1)].copy()
        elif within is not None:
            ids = ids[common_ids(ids, within)[0]]
        return ids, np.full(len(ids), block.holds_tombstones)

    merged: _Events = (np.empty(0, np.int64), np.empty(0, np.bool_))
    waiting, count = [], 0
    for some in _in_groups(blocks):
        events = list(map(load, some, ids_of(some, keep_cached=keep_cached)))
        waiting += events
        count += sum(len(ids) for ids, _ in events)
        if count > max(len(merged[0]), _IDS_AT_ONCE):
            merged, waiting, count = _keep_last([merged, *waiting]), [], 0
    return _keep_last([merged, *waiting])


def _in_groups(blocks: Iterable[StoredBlock]) -> Iterator[list[StoredBlock]]:
    group, rows = list[StoredBlock](), 0
    for block in blocks:
        group.append(block)
        rows += block.rows
        if rows >= _IDS_AT_ONCE:
            yield group
            group, rows = [], 0
    yield group


def _keep_last(events: Sequence[_Events]) -> _Events:
    ids = np.concatenate([ids for ids, _ in events])
    deleted = np.concatenate([deleted for _, deleted in events])
    order = np.argsort(ids, kind="stable")
    ids = ids[order]
    is_last = np.append(ids[1:] != ids[:-1], True)[: len(ids)]
    return ids[is_last], deleted[order[is_last]]


def id_ranges(blocks: Iterable[StoredBlock], within: range | None) -> Iterator[range]:
    """Rising ranges that cover the blocks' ids, a bounded number each, cut where blocks end."""
    by_end = sorted(blocks, key=lambda block: block.last)
    start = min((block.first for block in by_end), default=0)
    if within is not None:
        start = max(start, within.start)
    rows = 0
    for block in by_end:
        last = block.last if within is None else min(block.last, within.stop - 1)
        rows += block.rows
        if last >= start and (rows >= _IDS_AT_ONCE or block is by_end[-1]):
            yield range(start, last + 1)
            start, rows = last + 1, 0
