"""Lays a rank's dense entries out in one byte array."""

import bisect
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from deltastore.storage import Array, as_bytes, numpy_dtype
from deltastore.store.format import Encoded, Inherited, bytes_by_row

_ALIGNMENT = 16

_Type = tuple[str, Sequence[int]]  # A dtype and a shape.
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
        self, key: str, node: Any, arrays: Iterable[_Type], inherited: Inherited | None = None
    ) -> None:
        """The bytes of `inherited` arrays stay in the versions that have them."""
        entry: dict[str, Any] = {"value": node}
        self.header[key] = entry
        for position, (dtype, shape) in enumerate(arrays):
            if inherited is None:
                place = self._place(key, position, dtype, shape)
            else:
                place = [0, dtype, shape]
                self.inherits[inherited.since] += math.prod(shape) * numpy_dtype(dtype).itemsize
            entry.setdefault("arrays", []).append(place)
        if inherited is not None:
            entry["since"] = inherited.since
            for version in inherited.patched_in:
                entry.setdefault("patched_in", []).append(version)
            # With new rows, the last of those versions is this one.
            earlier = inherited.patched_in[:-1] if inherited.rows else inherited.patched_in
            self.inherits.update(dict.fromkeys(earlier, 0))

    def add_patch(self, key: str, position: int, rows: int, row_bytes: int) -> None:
        """For `read`, the ids and rows of an entry's patches count as its arrays 0, 1, 2, ..."""
        patches = self.header[key].setdefault("patches", [])
        ids = self._place(key, 2 * len(patches), "int64", [rows])
        values = self._place(key, 2 * len(patches) + 1, "uint8", [rows, row_bytes])
        patches.append([position, ids, values])

    def _place(self, key: str, position: int, dtype: str, shape: Sequence[int]) -> list[Any]:
        start = self.size + -self.size % _ALIGNMENT
        size = math.prod(shape) * numpy_dtype(dtype).itemsize
        self._starts.append(start)
        self._arrays.append((key, position, size))
        self.size = start + size
        return [start, dtype, shape]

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
    entries: Mapping[str, Encoded], inherited: Mapping[str, Inherited]
) -> tuple[PackLayout, Callable[[int, int], Array]]:
    """The arguments of `LayerWriter.add_pack`, for entries that are in memory."""
    layout, raw = PackLayout(), {}
    for key, entry in entries.items():
        arrays = [(array.dtype.name, array.shape) for array in entry.arrays]
        layout.add(key, entry.node, arrays, inherited.get(key))
        raw[key] = [] if key in inherited else list(map(as_bytes, entry.arrays))
        for position, ids in inherited[key].rows.items() if key in inherited else ():
            rows = bytes_by_row(entry.arrays[position])[ids]
            layout.add_patch(key, position, *rows.shape)
            raw[key] += [as_bytes(ids), as_bytes(rows)]

    def read(start: int, stop: int) -> Array:
        return layout.read(start, stop, lambda key, position, some: raw[key][position][some])

    return layout, read
