"""The memory that holds a save's copy of the model while training goes on."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import psutil

from deltastore.devices import pinned_bytes
from deltastore.storage import Array
from deltastore.store import to_count
from deltastore.store.write import RowBuffer, aligned

_OWN_GROUPS = Path("/proc/self/cgroup")
_ROOT = Path("/sys/fs/cgroup")
# By controller, which version 2 leaves empty: the limit, the use, and what of that can be dropped.
_NAMES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


class Staging(RowBuffer):
    """One buffer, kept from save to save.

    Without a `limit`, the ranks on a host share half of the memory that is free.
    """

    def __init__(self, limit: int | None) -> None:
        super().__init__()
        self._limit = None if limit is None else to_count(limit, "staging_bytes")
        self.ranks_on_host = 1
        self._pinned = False

    @property
    def budget(self) -> int:
        if self._limit is not None:
            return self._limit
        held = len(self._buffer)
        return max(held, (free_memory() // self.ranks_on_host + held) // 2)

    def fits(self, size: int) -> bool:
        return (self._limit is None and size <= len(self._buffer)) or size <= self.budget

    def has_room(self, size: int, *, pinned: bool) -> bool:
        """Beside what has been handed out since `start`, and in a buffer that is worth keeping."""
        far_too_large = len(self._buffer) > max(4 * (self._used + size), 16 << 20)
        fits = self._used + size <= len(self._buffer)
        return fits and not far_too_large and (self._pinned or not pinned)

    def room_for(self, columns: Sequence[Array], rows: int) -> list[Array] | None:
        """For a scan, which takes only what the buffer has."""
        arrays = []
        for column in columns:
            start, size = self._used, column.nbytes // len(column) * rows
            if start + size > len(self._buffer):
                return None
            self._used += aligned(size)
            arrays.append(np.ndarray((rows, *column.shape[1:]), column.dtype, self._buffer, start))
        return arrays

    def reserve(self, size: int, *, pinned: bool) -> None:
        """Makes room for `size` bytes, and ends the life of every array handed out before.

        A device can copy only into `pinned` memory while the host goes on.
        """
        self.start()
        if not self.has_room(size, pinned=pinned):
            self.release()
            # The next may be larger, and a scan leaves gaps. Only pinned pages cost memory unused.
            wanted = size + size // 4 if pinned else 2 * size + (1 << 20)
            size = max(size, min(wanted, self.budget))
            self._buffer = pinned_bytes(size).numpy() if pinned else np.empty(size, np.uint8)
            self._pinned = pinned

    def release(self) -> None:
        self._buffer = np.empty(0, np.uint8)


def free_memory() -> int:
    """How much more memory this process could take."""
    return max(0, min([psutil.virtual_memory().available, *_room_in_control_groups()]))


def _room_in_control_groups() -> Iterator[int]:
    """A container's limit, or a Slurm job's, may be on the process's group or on any above it."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _NAMES:
            continue
        own, (limit, used, cache) = Path(path.lstrip("/")), _NAMES[controller]
        for group in (_ROOT / controller / each for each in (own, *own.parents)):
            try:
                room = int((group / limit).read_text()) - int((group / used).read_text())
                counts = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
            except (OSError, ValueError):  # It is not mounted here, or its limit is "max".
                continue
            yield room + int(counts.get(cache, 0))
