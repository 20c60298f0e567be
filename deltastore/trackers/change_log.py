"""Tracks a table whose rows are not in memory, by logging the ids that change."""

from collections.abc import Callable

import numpy as np

from deltastore.storage import Array, Ids
from deltastore.store import Selection, as_ids, common_ids, merge_sorted
from deltastore.trackers.tracker import Tracker

_NONE: Ids = np.empty(0, np.int64)


class ChangeLog:
    """Maps each changed id to its newest captured value, if its last change came with one.

    Past `budget` bytes, the values are dropped and only the ids are kept. `doubts` counts the
    times that ids were added which a keyed table may have no row for.
    """

    def __init__(self, budget: int) -> None:
        self.doubts = 0
        self._budget = budget
        self._entries: list[tuple[Ids, Array | None]] = []
        self._bytes = 0
        self._merged_id_bytes = 0  # These cannot be dropped, so the budget comes on top of them.
        self._collected: tuple[Ids, Array] | None = None

    def add(self, ids: Ids, values: Array | None = None) -> None:
        if len(ids):
            self._collected = None
            self._entries.append((ids, values))
            self._bytes += ids.nbytes + (0 if values is None else values.nbytes)
            if self._bytes > self._merged_id_bytes + self._budget:
                self._merge()

    def collect(self, note: Callable[[Ids], None]) -> None:
        """Hands the sorted ids to `note`, and only then empties the log.

        Their values serve `fill` until the next `add` or `drop_values`.
        """
        if not self._entries:
            return
        self._merge()
        (without_value, _), (with_value, values) = self._entries
        note(merge_sorted([without_value, with_value]))
        self._collected = None if values is None else (with_value, values)
        self._entries, self._bytes, self._merged_id_bytes = [], 0, 0

    def fill(self, ids: Ids, rows: Array, found: Array) -> None:
        """Writes the collected values of those sorted ids that are not yet `found`."""
        wanted = np.flatnonzero(~found)
        if self._collected is not None and len(wanted):
            known, values = self._collected
            source, at, _ = common_ids(known, ids[wanted])
            rows[wanted[at]] = values[source]
            found[wanted[at]] = True

    def drop_values(self) -> None:
        self._collected = None

    def _merge(self) -> None:
        """Leaves two entries: the ids whose last change had no value, and the rest."""
        ids = np.concatenate([some for some, _ in self._entries])
        has_value = np.concatenate([np.full(len(i), v is not None) for i, v in self._entries])
        unique, from_end = np.unique(ids[::-1], return_index=True)
        last = len(ids) - 1 - from_end
        known = has_value[last]
        arrays = [values for _, values in self._entries if values is not None]
        merged = None
        if known.any() and known.sum() * arrays[0][0].nbytes <= self._budget // 2:
            position_among_values = np.cumsum(has_value) - 1
            merged = np.concatenate(arrays)[position_among_values[last[known]]]
        self._entries = [(unique[~known], None), (unique[known], merged)]
        self._merged_id_bytes = unique.nbytes
        self._bytes = unique.nbytes + (0 if merged is None else merged.nbytes)


class LogTracker(Tracker):
    """Learns of changes from a `ChangeLog`. For a keyed table, `keys` lists the ids with a row.

    That takes a scan, which is made only if the log has doubts or the table `evicts`. No backend
    reports evictions, so they are found by comparing the keys with those last saved.
    """

    has_hooks = True

    def __init__(
        self, rows: int, changes: ChangeLog, keys: Callable[[], Ids] | None, *, evicts: bool
    ) -> None:
        super().__init__(rows)
        self._log, self._keys, self._evicts = changes, keys, evicts
        self._saved_doubts = self._taken_doubts = 0
        self._saved_keys = self._taken_keys = _NONE

    def mark(self, ids: Selection | None = None) -> None:
        """Someone else wrote those rows, so their captured values are stale."""
        if ids is None:
            super().mark()
            self._log.collect(super().mark)
        else:
            self._log.doubts += 1
            self._log.add(as_ids(ids))
        self._log.drop_values()

    def take(self) -> tuple[Selection, None]:
        self._log.collect(super().mark)
        ids, _ = super().take()
        return self._with_a_row(ids), None

    def mark_saved(self) -> None:
        super().mark_saved()
        self._log.drop_values()
        self._saved_keys, self._saved_doubts = self._taken_keys, self._taken_doubts

    def _with_a_row(self, ids: Selection) -> Selection:
        """It also finds what has been `deleted`."""
        self._taken_doubts = self._log.doubts
        if self._keys is None or not (self._evicts or self._taken_doubts > self._saved_doubts):
            return ids
        keys = self._keys()
        if self._evicts:
            self._taken_keys = keys
            self.deleted = np.setdiff1d(self._saved_keys, keys, assume_unique=True)
        if not len(ids) or not len(keys):
            return _NONE
        _, still_there, _ = common_ids(ids, keys)
        return keys[still_there]
