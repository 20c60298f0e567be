"""Reads one rank's pack of dense entries."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import convert

from deltastore.storage import DTYPE_NAMES, Array, ceil_div, numpy_dtype, run_all, stamp_of
from deltastore.store.format import MALFORMED, Pack, PackedArray, PackedEntry
from deltastore.store.read.layer import Layer


class PackReader:
    """Fetches each chunk once, when first needed. The arrays that it returns share one buffer."""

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
            self.entries = convert(self.header["entries"], dict[str, PackedEntry])
            for entry in self.entries.values():
                if any(a.dtype not in DTYPE_NAMES or a.stop > pack.size for a in entry.arrays):
                    raise ValueError
        except MALFORMED:
            raise self.damaged("is malformed") from None

    def damaged(self, problem: str) -> Exception:
        return self._folder.damaged(self._array.metadata_path, problem)

    def read(self, start: int, stop: int) -> Array:
        """A range of the pack's bytes, without keeping them. Thread-safe."""
        chunks = [self._read_chunk(index) for index in self._chunks_of(start, stop)]
        skipped = start % self._pack.chunk_rows
        return np.concatenate(chunks)[skipped : skipped + stop - start]

    def arrays(self, places: Sequence[PackedArray]) -> list[Array]:
        step = self._pack.chunk_rows
        if self._buffer is None:  # Pages that are never written cost no memory.
            self._buffer = np.empty(len(self._pack.stamps) * step, np.uint8)
        buffer = self._buffer

        def fetch(index: int) -> None:
            self._read_chunk(index, buffer[index * step : (index + 1) * step])

        needed = {index for place in places for index in self._chunks_of(place.offset, place.stop)}
        run_all(fetch, sorted(needed - self._fetched))
        self._fetched |= needed
        return [
            buffer[place.offset : place.stop].view(numpy_dtype(place.dtype)).reshape(place.shape)
            for place in places
        ]

    def _chunks_of(self, start: int, stop: int) -> range:
        return range(start // self._pack.chunk_rows, ceil_div(stop, self._pack.chunk_rows))

    def _read_chunk(self, index: int, out: Array | None = None) -> Array:
        return self._array.read(self._folder, index, self._pack.stamps[index], out)
