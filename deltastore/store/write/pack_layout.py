"""Lays a rank's dense entries out in one byte array."""

import bisect
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from deltastore.storage import Array, as_bytes, numpy_dtype
from deltastore.store.format import Encoded

_ALIGNMENT = 16

ReadArray = Callable[[str, int, slice], Array]
"""Given an entry's key and the position of one of its arrays, returns a range of its bytes."""


class PackLayout:
    """`header` describes the entries. `inherits` is as in `Pack`."""

    def __init__(self) -> None:
        self.header: dict[str, Any] = {}
        self.size = 0
        self.inherits = Counter[int]()
        self._starts: list[int] = []
        self._arrays: list[tuple[str, int, int]] = []

    def add(
        self, key: str, node: Any, arrays: Iterable[tuple[str, Sequence[int]]], since: int | None
    ) -> None:
        """`arrays` are dtypes and shapes. With `since`, their bytes stay in that version."""
        entry = self.header[key] = {"value": node} | ({} if since is None else {"since": since})
        for position, (dtype, shape) in enumerate(arrays):
            size, start = math.prod(shape) * numpy_dtype(dtype).itemsize, 0
            if since is None:
                start = self.size + -self.size % _ALIGNMENT
                self._starts.append(start)
                self._arrays.append((key, position, size))
                self.size = start + size
            else:
                self.inherits[since] += size
            entry.setdefault("arrays", []).append([start, dtype, shape])

    def read(self, start: int, stop: int, read_array: ReadArray) -> Array:
        """A range of the pack's bytes, with zeros between the arrays."""
        out = np.zeros(stop - start, np.uint8)
        first = bisect.bisect_right(self._starts, start) - 1
        for at in range(first, bisect.bisect_left(self._starts, stop)):
            offset, (key, position, size) = self._starts[at], self._arrays[at]
            low, high = max(start, offset), min(stop, offset + size)
            if low < high:
                piece = read_array(key, position, slice(low - offset, high - offset))
                out[low - start : high - start] = piece
        return out


def pack_of(
    entries: Mapping[str, Encoded], unchanged_since: Mapping[str, int]
) -> tuple[PackLayout, Callable[[int, int], Array]]:
    """The arguments of `LayerWriter.add_pack`, for entries that are in memory."""
    layout, raw = PackLayout(), {}
    for key, entry in entries.items():
        arrays = [(array.dtype.name, array.shape) for array in entry.arrays]
        layout.add(key, entry.node, arrays, unchanged_since.get(key))
        raw[key] = [] if key in unchanged_since else list(map(as_bytes, entry.arrays))

    def read(start: int, stop: int) -> Array:
        return layout.read(start, stop, lambda key, position, some: raw[key][position][some])

    return layout, read
