"""Finds rows that changed without their tracker noticing."""

import numpy as np

from deltastore.loading.rows import differing_rows
from deltastore.saving.tracked_model import TrackedModel
from deltastore.storage.dtypes import Ids
from deltastore.store.read.snapshot import Snapshot
from deltastore.store.selection import as_ids


def mark_missed_rows(model: TrackedModel, stored: Snapshot) -> list[tuple[str, Ids]]:
    """Marks them, and returns their ids in the whole table."""
    missed = []
    for shard, tracker in model.shards:
        table, known = shard.region.table, tracker.changed()
        # Otherwise the next save has the whole shard anyway.
        if stored.tables.get(table) == model.layout.tables[table] and len(known) < len(
            shard.region.rows
        ):
            ids = np.setdiff1d(differing_rows(stored, shard), as_ids(known), assume_unique=True)
            tracker.mark(ids)
            missed.append((table, ids + shard.region.rows.start))
    return missed


def count_missed_rows(reports: list[list[tuple[str, Ids]]]) -> dict[str, int]:
    ids: dict[str, list[Ids]] = {}
    for table, some in (item for report in reports for item in report if len(item[1])):
        ids.setdefault(table, []).append(some)
    return {table: len(np.unique(np.concatenate(some))) for table, some in ids.items()}
