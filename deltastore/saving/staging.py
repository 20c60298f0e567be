"""The memory that holds a save's copy of the model while training goes on."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from deltastore.devices import pinned_bytes
from deltastore.errors import InvalidInputError
from deltastore.saving.free_memory import free_memory
from deltastore.storage import Array, numpy_dtype
from deltastore.store import to_integer
from deltastore.store.format import Column

_ALIGNMENT = 64


def aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def staged_size(columns: Mapping[str, Column], rows: int) -> int:
    return sum(aligned(rows * column.row_bytes) for column in columns.values())


class Staging:
    """One buffer, kept from save to save: fresh pages are several times slower to fill.

    Without a `limit`, the ranks on a host share half of the memory that is free.
    """

    def __init__(self, limit: int | None) -> None:
        self._limit = None if limit is None else to_integer(limit, "staging_bytes")
        if self._limit is not None and self._limit < 0:
            raise InvalidInputError(f"staging_bytes cannot be negative, but is {limit}.")
        self.ranks_on_host = 1
        self._buffer: Array = np.empty(0, np.uint8)
        self._used, self._pinned = 0, False

    @property
    def budget(self) -> int:
        if self._limit is not None:
            return self._limit
        held = len(self._buffer)
        return max(held, (free_memory() // self.ranks_on_host + held) // 2)

    def fits(self, size: int) -> bool:
        return (self._limit is None and size <= len(self._buffer)) or size <= self.budget

    def start(self) -> None:
        """Ends the life of every array handed out before."""
        self._used = 0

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

    def array(self, dtype: np.dtype[np.generic], shape: tuple[int, ...]) -> Array:
        start, size = self._used, math.prod(shape) * dtype.itemsize
        self._used += aligned(size)
        return self._buffer[start : start + size].view(dtype).reshape(shape)

    def rows(self, columns: Mapping[str, Column], rows: int) -> dict[str, Array]:
        return {n: self.array(numpy_dtype(c.dtype), (rows, *c.shape)) for n, c in columns.items()}

    def release(self) -> None:
        self._buffer = np.empty(0, np.uint8)
