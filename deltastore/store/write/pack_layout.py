"""Lays a rank's dense entries out in one byte array."""

import bisect
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from deltastore.storage import Array, as_bytes, numpy_dtype
from deltastore.store.format import ArrayType, Encoded, Patched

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

    def add(self, key: str, node: Any, types: Iterable[ArrayType]) -> None:
        arrays = [self._place(key, position, *each) for position, each in enumerate(types)]
        self.header[key] = {"value": node, "arrays": arrays} if arrays else {"value": node}

    def add_patched(self, key: str, entry: Patched) -> list[Array]:
        """Returns the ids and blocks of its patches, which `read` takes for the entry's arrays."""
        arrays, patches = list[Array](), []
        for position, patch in entry.patches.items():
            ids = self._place(key, len(arrays), "int64", patch.ids.shape)
            blocks = self._place(key, len(arrays) + 1, "uint8", patch.blocks.shape)
            patches.append([position, ids, blocks])
            arrays += [patch.ids, patch.blocks]
        self.header[key] = {
            "value": entry.node,
            "arrays": [[0, dtype, shape] for dtype, shape in entry.types],
            "since": entry.since,
            **({"patched_in": entry.patched_in} if entry.patched_in else {}),
            **({"patches": patches} if patches else {}),
        }
        sizes = (math.prod(shape) * numpy_dtype(dtype).itemsize for dtype, shape in entry.types)
        self.inherits[entry.since] += sum(sizes)
        # With patches, the last of those versions is this one.
        earlier = entry.patched_in[:-1] if patches else entry.patched_in
        self.inherits.update(dict.fromkeys(earlier, 0))
        return arrays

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
    entries: Mapping[str, Encoded | Patched],
) -> tuple[PackLayout, Callable[[int, int], Array]]:
    """The arguments of `LayerWriter.add_pack`, for entries that are in memory."""
    layout, raw = PackLayout(), {}
    for key, entry in entries.items():
        if isinstance(entry, Patched):
            arrays = layout.add_patched(key, entry)
        else:
            arrays = list(entry.arrays)
            layout.add(key, entry.node, [(array.dtype.name, array.shape) for array in arrays])
        raw[key] = list(map(as_bytes, arrays))

    def read(start: int, stop: int) -> Array:
        return layout.read(start, stop, lambda key, position, some: raw[key][position][some])

    return layout, read
