"""Reads one rank's pack of dense entries."""

import functools
import json
from collections.abc import Callable, Sequence

import numpy as np
from msgspec import convert

from deltastore.storage import DTYPE_NAMES, Array, ceil_div, numpy_dtype, run_all, stamp_of
from deltastore.store.format import (
    MALFORMED,
    PackedArray,
    PackedEntry,
    pack_array,
    place_in_pack,
    place_of_header,
)
from deltastore.store.read.layer import Layer


class PackReader:
    """Fetches each chunk once, when first needed. The arrays that it returns share one buffer.

    `earlier(version)` opens the same rank's pack with the arrays that are unchanged since then.
    """

    def __init__(
        self, layer: Layer, rank: int, earlier: Callable[[int], "PackReader"] | None = None
    ) -> None:
        self._layer, self._pack, self._earlier = layer, layer.pack(rank), earlier
        self._array = pack_array(layer.path, layer.manifest.codec, self._pack)
        self._header = place_of_header(layer.path, self._array, self._pack)
        self._buffer: Array | None = None
        self._fetched: set[int] = set()
        data = self._header.fetch(layer.folder)
        if stamp_of(data) != self._pack.header:
            raise self.damaged("fails its checksum: it was truncated, altered or swapped")
        try:
            entries = json.loads(data)["attributes"]["entries"]
            self.entries = convert(entries, dict[str, PackedEntry])
            if not all(map(self._is_sound, self.entries.values())):
                raise ValueError
        except MALFORMED:
            raise self.damaged("is malformed") from None

    def damaged(self, problem: str) -> Exception:
        return self._header.damaged(self._layer.folder, problem)

    def source(self, key: str) -> tuple["PackReader", list[PackedArray]]:
        """The pack that has an entry's bytes, and where its arrays are in that."""
        entry = self.entries[key]
        if entry.since is None:
            return self, entry.arrays
        reader = self._earlier(entry.since) if self._earlier else self
        held = reader.entries.get(key)
        if held is None or held.since is not None or _types(held) != _types(entry):
            raise self.damaged(f"takes {key!r} from version {entry.since}, which lacks it")
        return reader, held.arrays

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

    def streaming(self) -> Callable[[str, int, slice], Array]:
        """A function that reads a range of the bytes of an entry's array, by key and position.

        It is for one thread, and keeps only the last few chunks.
        """
        chunk_of = functools.lru_cache(maxsize=4)(PackReader._read_chunk)

        def read(key: str, position: int, some: slice) -> Array:
            reader, places = self.source(key)
            start, stop = (places[position].offset + edge for edge in (some.start, some.stop))
            step = reader._pack.chunk_rows
            pieces = [
                chunk_of(reader, index)[max(0, start - index * step) : stop - index * step]
                for index in reader._chunks_of(start, stop)
            ]
            return np.concatenate(pieces)

        return read

    def _is_sound(self, entry: PackedEntry) -> bool:
        if any(array.dtype not in DTYPE_NAMES for array in entry.arrays):
            return False
        if entry.since is not None:
            return entry.since < self._layer.number and entry.since in self._pack.inherits
        return all(array.stop <= self._pack.size for array in entry.arrays)

    def _chunks_of(self, start: int, stop: int) -> range:
        return range(start // self._pack.chunk_rows, ceil_div(stop, self._pack.chunk_rows))

    def _read_chunk(self, index: int, out: Array | None = None) -> Array:
        folder = self._layer.folder
        place = place_in_pack(self._layer.path, self._array, self._pack, index)
        return self._array.decode(folder, place, place.fetch(folder), out)


def _types(entry: PackedEntry) -> list[tuple[str, list[int]]]:
    return [(array.dtype, array.shape) for array in entry.arrays]
