"""The changed ids of a table too large for a mask, each with its last value where known."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from deltastore.errors import UnsupportedError
from deltastore.storage.dtypes import Array, Ids
from deltastore.store.selection import Selection, as_ids, match, union
from deltastore.trackers.tracker import Tracker, signature

_NONE: Ids = np.empty(0, np.int64)


class Touches:
    """The last word on an id counts. Past `budget` bytes, values are let go and ids are kept."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._log: list[tuple[Ids, Array | None]] = []
        self._bytes = self._floor = 0
        self._taken: tuple[Ids, Array] | None = None

    def add(self, ids: Ids, values: Array | None = None) -> None:
        if len(ids):
            self._taken = None
            self._log.append((ids, values))
            self._bytes += ids.nbytes + (0 if values is None else values.nbytes)
            if self._bytes > self._floor + self._budget:
                self._merge()

    def drain(self) -> Ids:
        """Empties the log. Its values serve `fill` until the next touch or `forget`."""
        if not self._log:
            return _NONE
        self._merge()
        (unknown, _), (known, values) = self._log
        self._log, self._bytes, self._floor = [], 0, 0
        self._taken = None if values is None else (known, values)
        return np.union1d(unknown, known)

    def fill(self, ids: Ids, rows: Array, found: Array) -> None:
        """Writes the known values of those sorted ids that are not yet `found`."""
        if self._taken is not None and len(wanted := np.flatnonzero(~found)):
            source, at, _ = match(self._taken[0], ids[wanted])
            rows[wanted[at]] = self._taken[1][source]
            found[wanted[at]] = True

    def forget(self) -> None:
        self._taken = None

    def _merge(self) -> None:
        ids = np.concatenate([some for some, _ in self._log])
        entries = np.repeat(np.arange(len(self._log)), [len(some) for some, _ in self._log])
        unique, from_end = np.unique(ids[::-1], return_index=True)
        last = len(ids) - 1 - from_end
        known = np.array([values is not None for _, values in self._log])[entries[last]]
        arrays = [values for _, values in self._log if values is not None]
        merged = None
        if known.any() and known.sum() * arrays[0][0].nbytes <= self._budget // 2:
            has_value = np.concatenate([np.full(len(i), v is not None) for i, v in self._log])
            merged = np.concatenate(arrays)[np.cumsum(has_value)[last[known]] - 1]
        self._log = [(unique[~known], None), (unique[known], merged)]
        self._floor = unique.nbytes
        self._bytes = self._floor + (0 if merged is None else merged.nbytes)


class TouchTracker(Tracker):
    """Follows `touches`. `keys` lists the ids that exist, and is given for a table that evicts.

    No backend reports evictions, so they are found by comparing the keys with those last saved.
    """

    def __init__(
        self,
        rows: int,
        touches: Touches,
        keys: Callable[[], Ids] | None,
        tensors: Callable[[], Sequence[Tensor]],
    ) -> None:
        super().__init__(rows, tensors)
        self._touches, self._keys = touches, keys
        self._saved_keys = self._taken_keys = _NONE

    def compare(self, why: str) -> None:
        raise UnsupportedError(f"SSD tables cannot be tracked where {why}.")

    def mark(self, ids: Selection | None = None) -> None:
        self._touches.forget()
        if ids is None:
            self._touches.drain()
            self._touches.forget()
            super().mark()
        else:
            self._touches.add(as_ids(ids))

    def changed(self) -> Selection:
        if signature(self._tensors()) != self._signature:
            self.mark()
            self.accept_writes()
        self._changed = union(self._changed, self._touches.drain())
        return union(self._taken, self._changed)

    def take(self) -> Selection:
        ids = super().take()
        if self._keys is None:
            return ids
        keys = self._taken_keys = self._keys()
        self.deleted = np.setdiff1d(self._saved_keys, keys, assume_unique=True)
        return keys[match(ids, keys)[1]] if len(ids) and len(keys) else _NONE

    def settle(self) -> None:
        super().settle()
        self._touches.forget()
        self._saved_keys = self._taken_keys
