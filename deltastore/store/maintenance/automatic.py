"""The routine that keeps a growing store cheap to read and to hold."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Executor

from deltastore.errors import NotFoundError
from deltastore.store.format import FULL, Record
from deltastore.store.maintenance.compaction import compact_version, compaction_is_due
from deltastore.store.maintenance.pruning import prune_store
from deltastore.store.maintenance.retention import Retention, chain_starts
from deltastore.store.read import History
from deltastore.store.results import Progress

_WORTH_REWRITING = 0.1  # The share of a full layer that a compaction must free.


def compact_if_due(
    history: History, progress: Progress | None = None, executor: Executor | None = None
) -> Record | None:
    """Returns the version that it compacted, if any."""
    newest = history.newest()
    if newest is None or not compaction_is_due(history.chain(newest)):
        return None
    try:
        compact_version(history, newest, progress, executor)
    except NotFoundError:  # Someone else compacted a later version, and pruned this one.
        return None
    return newest


def compact_and_prune(
    history: History, retention: Retention, progress: Progress | None = None
) -> None:
    try:
        compact_if_due(history, progress)
    finally:  # If the disk is full, this is what may help.
        prune_store(history, retention, thorough=False)
    for record in _pinning_long_chains(history, retention):
        with contextlib.suppress(NotFoundError):  # Another prune has dropped it.
            compact_version(history, record, progress)
        prune_store(history, retention, thorough=False)


def _pinning_long_chains(history: History, retention: Retention) -> Iterator[Record]:
    """Old versions, such as the best, whose full layer could take the place of a longer chain."""
    kept = history.kept()
    starts = chain_starts(kept, history.numbers(FULL))
    # The chains of the last few go by themselves.
    seen = {starts[record.number] for record in kept[-(retention.keep_last or 1) :]}
    for record in kept:
        if starts[record.number] not in seen and record.number - starts[record.number] > 1:
            full, *deltas = history.chain(record)
            if sum(ref.bytes for ref in deltas[:-1]) > _WORTH_REWRITING * full.bytes:
                yield record
        seen.add(starts[record.number])
