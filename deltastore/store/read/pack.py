"""A pack: one rank's named values in one byte array, so that many tensors cost few objects."""

import bisect
import json
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct, convert

from deltastore.storage import dtypes
from deltastore.storage.arrays import stamp_of
from deltastore.storage.dtypes import Array, as_bytes
from deltastore.storage.parallel import run_all
from deltastore.store.format import tagged_json as tree
from deltastore.store.format.manifest import Pack
from deltastore.store.format.records import Count
from deltastore.store.format.tagged_json import Encoded
from deltastore.store.read.layer import Layer
from deltastore.store.write.layer_writer import LayerWriter

_ALIGNMENT = 16


class Slot(Struct, array_like=True):
    offset: Count
    dtype: str
    shape: Annotated[list[Count], Meta(max_length=32)]

    @property
    def stop(self) -> int:
        return self.offset + math.prod(self.shape) * dtypes.numpy_dtype(self.dtype).itemsize


class _Entry(Struct):
    value: Any
    arrays: list[Slot] = []


def write_pack(writer: LayerWriter, rank: int, entries: Mapping[str, Encoded]) -> None:
    starts: list[int] = []
    arrays: list[Array] = []
    header: dict[str, Any] = {}
    size = 0
    for key, entry in entries.items():
        header[key] = {"value": entry.node}
        for array in entry.arrays:
            size += -size % _ALIGNMENT
            header[key].setdefault("arrays", []).append([size, array.dtype.name, array.shape])
            starts.append(size)
            arrays.append(as_bytes(array))
            size += array.nbytes

    def read(start: int, stop: int) -> Array:
        out = np.zeros(stop - start, np.uint8)
        for at in range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop)):
            piece = arrays[at][max(start - starts[at], 0) : stop - starts[at]]
            out[max(starts[at] - start, 0) :][: len(piece)] = piece
        return out

    writer.add_pack(rank, size, {"entries": header}, read)


class PackReader:
    """Fetches each chunk once, when first needed. The arrays it returns share one buffer."""

    def __init__(self, layer: Layer, pack: Pack) -> None:
        self._folder, self._pack = layer.folder, pack
        self._array = pack.array(layer.path, layer.manifest.codec)
        self._buffer: Array | None = None
        self._fetched: set[int] = set()
        data = self._folder.require(self._array.metadata_path, pack.header[0])
        if stamp_of(data) != pack.header:
            raise self.damaged("fails its checksum: it was truncated, altered or swapped")
        try:
            self.header: dict[str, Any] = json.loads(data)["attributes"]
            self.entries = convert(self.header["entries"], dict[str, _Entry])
            for entry in self.entries.values():
                if any(s.dtype not in dtypes.NAMES or s.stop > pack.size for s in entry.arrays):
                    raise ValueError
        except tree.MALFORMED:
            raise self.damaged("is malformed") from None

    def damaged(self, problem: str) -> Exception:
        return self._folder.damaged(self._array.metadata_path, problem)

    def read(self, start: int, stop: int) -> Array:
        """A range of the pack's bytes, without keeping them."""
        step = self._pack.chunk_rows
        indices = range(start // step, -(-stop // step))
        chunks = [self._array.read(self._folder, at, self._pack.stamps[at]) for at in indices]
        return np.concatenate(chunks)[start % step :][: stop - start]

    def arrays(self, slots: Sequence[Slot]) -> list[Array]:
        step, stamps = self._pack.chunk_rows, self._pack.stamps
        if self._buffer is None:
            self._buffer = np.empty(len(stamps) * step, np.uint8)  # Unused pages cost nothing.
        buffer = self._buffer
        needed = {at for s in slots for at in range(s.offset // step, -(-s.stop // step))}
        run_all(
            lambda at: self._array.read(self._folder, at, stamps[at], buffer[at * step :][:step]),
            sorted(needed - self._fetched),
        )
        self._fetched |= needed
        return [
            buffer[s.offset : s.stop].view(dtypes.numpy_dtype(s.dtype)).reshape(s.shape)
            for s in slots
        ]
