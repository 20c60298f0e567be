"""Finds rows that changed without their tracker noticing."""

import itertools
from collections.abc import Callable

import numpy as np

from deltastore.loading import differing_rows
from deltastore.saving.tracked_model import TrackedModel
from deltastore.storage import Ids
from deltastore.store import as_ids, merge_sorted
from deltastore.store.read import Snapshot

_Missed = list[tuple[str, Ids]]


def mark_missed_rows(model: TrackedModel, open_baseline: Callable[[], Snapshot]) -> _Missed:
    """Marks them. Returns each shard's table, with their ids in the whole table."""
    baseline, missed = open_baseline(), []
    for shard, tracker, known in model.known_changes():
        region = shard.region
        reshaped = baseline.tables.get(region.table) != model.layout.tables[region.table]
        if reshaped or len(known) == len(region.rows):
            continue  # The next save has the whole shard anyway.
        ids = np.setdiff1d(differing_rows(baseline, shard), as_ids(known), assume_unique=True)
        tracker.mark(ids)
        missed.append((region.table, ids + region.rows.start))
    return missed


def count_missed_rows(reports: list[_Missed]) -> dict[str, int]:
    """A row that several ranks report, as column shards do, counts once."""
    by_table: dict[str, list[Ids]] = {}
    for table, ids in itertools.chain(*reports):
        if len(ids):
            by_table.setdefault(table, []).append(ids)
    return {table: len(merge_sorted(ids)) for table, ids in by_table.items()}
