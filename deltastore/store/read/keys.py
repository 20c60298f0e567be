"""Which ids a keyed table has, from the rows and tombstones of its layers, in bounded memory."""

from collections.abc import Iterable, Iterator

import numpy as np

from deltastore.storage.dtypes import Array, Ids
from deltastore.storage.parallel import stream
from deltastore.store.format.manifest import DELETED
from deltastore.store.read.blocks import Source
from deltastore.store.selection import Selection, as_ids, between, match

_IDS_AT_ONCE = 1 << 20


def last_events(sources: Iterable[Source], within: Selection | None) -> tuple[Ids, Array]:
    """The ids that blocks mention, sorted, and whether each was last deleted. Oldest come first."""

    def load(source: Source) -> tuple[Ids, bool]:
        ids = as_ids(source.ids())
        if isinstance(within, range):
            ids = ids[between(ids, within.start, within.stop - 1)].copy()
        elif within is not None:
            ids = ids[match(ids, within)[0]]
        return ids, DELETED in source.part.arrays

    ids, deleted = np.empty(0, np.int64), np.empty(0, np.bool_)
    events: list[tuple[Ids, bool]] = []

    def merge() -> None:
        nonlocal ids, deleted
        flags = [deleted, *(np.full(len(some), flag) for some, flag in events)]
        mentioned = np.concatenate([ids, *(some for some, _ in events)])
        order = np.argsort(mentioned, kind="stable")
        ids = mentioned[order]
        last = np.append(ids[1:] != ids[:-1], True)[: len(ids)]
        ids, deleted = ids[last], np.concatenate(flags)[order[last]]
        events.clear()

    waiting = 0
    for event in stream(load, sources):
        events.append(event)
        waiting += len(event[0])
        if waiting > max(len(ids), _IDS_AT_ONCE):
            merge()
            waiting = 0
    merge()
    return ids, deleted


def stretches(sources: Iterable[Source], within: range | None) -> Iterator[range]:
    """Rising ranges that cover the blocks' ids, a bounded number each, cut where blocks end."""
    blocks = sorted(
        (s.part.blocks[s.index].last, s.part.blocks[s.index].first, s.part.rows_in(s.index))
        for s in sources
    )
    start, rows = min((first for _, first, _ in blocks), default=0), 0
    start = start if within is None else max(start, within.start)
    for position, (last, _, count) in enumerate(blocks, 1):
        last = last if within is None else min(last, within.stop - 1)
        rows += count
        if last >= start and (rows >= _IDS_AT_ONCE or position == len(blocks)):
            yield range(start, last + 1)
            start, rows = last + 1, 0
