"""Tracks a table that can only list its keys and read their rows."""

from collections.abc import Callable, Mapping

import numpy as np

from deltastore.kernels import fingerprints
from deltastore.storage import Array, Ids
from deltastore.store import Selection, as_ids, in_batches, merge_sorted
from deltastore.trackers.scan import Scan
from deltastore.trackers.tracker import Columns, Tracker

_NONE: Ids = np.empty(0, np.int64)
_ROWS_AT_ONCE = 1 << 16


class KeyTracker(Tracker):
    """Keeps the keys of the last save, and their rows' fingerprints: 16 bytes per key.

    `keys` lists the sorted keys, and `read` gives some rows. Before each look, it asks `reported`
    which rows may have changed. None means all.
    """

    has_hooks = True

    def __init__(
        self,
        keys: Callable[[], Ids],
        read: Callable[[Ids], Mapping[str, Array]],
        reported: Callable[[], Ids | None],
    ) -> None:
        super().__init__(0)
        self._keys, self._read, self._reported = keys, read, reported
        self._saved = self._seen = _NONE, _NONE  # Keys, and their fingerprints.
        self._unsure = _NONE  # Those that a save may have written or deleted, though it failed.
        self._must_read_all = True

    def mark(self, ids: Selection | None = None) -> None:
        """Those rows are compared, whatever the table reports."""
        if ids is None:
            self._must_read_all = True
        else:
            super().mark(ids)

    def start(self, scan: Scan, columns: Columns) -> None:
        """Its rows are read in `take`."""

    def take(self) -> tuple[Selection, None]:
        (old_keys, old_prints), (seen_keys, seen_prints) = self._saved, self._seen
        read_all, self._must_read_all = self._must_read_all, True  # Until this look has ended.
        reported, keys = self._reported(), self._keys()
        prints, known = _looked_up(keys, seen_keys, seen_prints)
        if read_all or reported is None:
            known[:] = False
        else:
            known &= ~np.isin(keys, merge_sorted([reported, as_ids(self._marked)]))
        for at in in_batches(np.flatnonzero(~known), _ROWS_AT_ONCE):
            rows = self._read(keys[at])
            prints[at] = fingerprints([rows[name] for name in sorted(rows)])
        before, existed = _looked_up(keys, old_keys, old_prints)
        changed = keys[~existed | (before != prints) | np.isin(keys, self._unsure)]
        self.deleted = np.setdiff1d(
            merge_sorted([old_keys, self._unsure]), keys, assume_unique=True
        )
        self._unsure = merge_sorted([changed, self.deleted])
        self._seen, self._marked, self._must_read_all = (keys, prints), range(0), False
        return changed, None

    def note_all(self, scan: Scan, columns: Columns) -> None:
        self._must_read_all = True

    def forget_keys(self, ids: Ids) -> None:
        left = ~np.isin(self._saved[0], ids)
        self._saved = self._saved[0][left], self._saved[1][left]
        self._unsure = np.setdiff1d(self._unsure, ids, assume_unique=True)

    def mark_saved(self) -> None:
        self._saved, self._unsure, self.never_saved = self._seen, _NONE, False


def _looked_up(wanted: Ids, keys: Ids, values: Ids) -> tuple[Ids, Array]:
    """Each wanted key's value, and whether it has one."""
    if not len(keys):
        return np.zeros(len(wanted), np.int64), np.zeros(len(wanted), np.bool_)
    at = np.minimum(keys.searchsorted(wanted), len(keys) - 1)
    return values[at], keys[at] == wanted
