"""Writes tables of any size in bounded memory, a window of rows at a time.

Compactions, imports, exports and the saves that do not fit their staging buffer all write this way.
"""

import math
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from deltastore.storage import Array, numpy_dtype
from deltastore.store.format import Column
from deltastore.store.results import Progress
from deltastore.store.selection import Selection
from deltastore.store.write.draft import PartPlan
from deltastore.store.write.layer_writer import LayerWriter, RowValues

WINDOW_BYTES = 32 << 20
_ALIGNMENT = 64


def aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def size_in_buffer(columns: Mapping[str, Column], rows: int) -> int:
    return sum(aligned(rows * column.row_bytes) for column in columns.values())


class RowBuffer:
    """Hands out arrays from memory that is used again: fresh pages are several times slower."""

    def __init__(self) -> None:
        self._buffer: Array = np.empty(0, np.uint8)
        self._used = 0

    def start(self) -> None:
        """Ends the life of every array handed out before."""
        self._used = 0

    def array(self, dtype: np.dtype[np.generic], shape: tuple[int, ...]) -> Array:
        start, size = self._used, math.prod(shape) * dtype.itemsize
        self._used += aligned(size)
        return self._buffer[start : start + size].view(dtype).reshape(shape)

    def rows(self, columns: Mapping[str, Column], rows: int) -> dict[str, Array]:
        return {n: self.array(numpy_dtype(c.dtype), (rows, *c.shape)) for n, c in columns.items()}

    def window(self, columns: Mapping[str, Column], rows: int) -> dict[str, Array]:
        """Like `rows`, in the place of all that was handed out before. It grows if need be."""
        self.start()
        needed = size_in_buffer(columns, rows)
        if len(self._buffer) < needed:
            self._buffer = np.empty(needed, np.uint8)
        return self.rows(columns, rows)


class TableWriter:
    """Reads each window while the one before is being encoded, so two are in memory.

    `progress` hears of the raw bytes written, out of `total`.
    """

    def __init__(
        self, writer: LayerWriter, progress: Progress | None = None, total: int = 0
    ) -> None:
        self.writer, self._progress = writer, progress
        self._done, self._total = 0, total
        self._buffers = RowBuffer(), RowBuffer()

    def write_part(
        self,
        plan: PartPlan,
        windows: Iterable[Selection],
        read: Callable[[Selection, RowBuffer], RowValues],
        *,
        after: int = 0,
    ) -> None:
        """`windows` are the ids, `window_rows` at a time. `read` may put their rows in the buffer.

        `after` is as in `LayerWriter.append`. The last window is still being encoded afterwards.
        """
        for ids in windows:
            self._buffers = self._buffers[1], self._buffers[0]
            values = read(ids, self._buffers[0])
            self.writer.drain()
            self.writer.append(plan, ids, values, after=after)
            self.report(plan, ids)

    def report(self, plan: PartPlan, ids: Selection) -> None:
        self._done += len(ids) * plan.schema.row_bytes
        if self._progress:
            self._progress(self._done, self._total)


def window_rows(chunk_rows: int, row_bytes: int, most_bytes: int | None = None) -> int:
    """As many whole chunks as fit in a window, and at least one."""
    size = WINDOW_BYTES if most_bytes is None else min(most_bytes, WINDOW_BYTES)
    return max(1, size // (chunk_rows * max(1, row_bytes))) * chunk_rows
