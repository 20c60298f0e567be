"""Reads one rank's pack of dense entries."""

import functools
import json
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from msgspec import convert

from deltastore.storage import (
    DTYPE_NAMES,
    Array,
    as_bytes,
    ceil_div,
    numpy_dtype,
    run_all,
    stamp_of,
)
from deltastore.store.format import (
    MALFORMED,
    ArrayType,
    PackedArray,
    PackedEntry,
    Patch,
    pack_array,
    place_in_pack,
    place_of_header,
)
from deltastore.store.read.layer import Layer


class Packs:
    """The packs of one chain of layers, each opened once.

    `layer_of(version)` must always give the same answer. An entry's arrays from one chain, with
    its patches from another that a compaction has shortened, would lack some of them.
    """

    def __init__(self, last: Layer, layer_of: Callable[[int], Layer]) -> None:
        self._last, self._layer_of = last, layer_of
        self._opened: dict[tuple[int, str], PackReader] = {}

    def open(self, rank: int, version: int | None = None) -> "PackReader":
        """A rank's entries. With `version`, the pack that has what that version wrote."""
        layer = self._last if version is None else self._layer_of(version)
        if (rank, layer.path) not in self._opened:
            reader = PackReader(layer, rank, functools.partial(self.open, rank))
            self._opened.setdefault((rank, layer.path), reader)
        return self._opened[rank, layer.path]


class PackReader:
    """Fetches each chunk once, when first needed. The arrays that it returns share one buffer.

    `earlier(version)` opens the same rank's pack with the arrays that are unchanged since then.
    """

    def __init__(
        self,
        layer: Layer,
        rank: int,
        earlier: Callable[[int], "PackReader"] | None = None,
        header: bytes | None = None,
    ) -> None:
        self.rank, self.folder = rank, layer.folder
        self._layer, self._pack, self._earlier = layer, layer.pack(rank), earlier
        self._array = pack_array(layer.path, layer.manifest.codec, self._pack)
        self._header = layer.moved(place_of_header(layer.path, self._array, self._pack))
        self._buffer: Array | None = None
        self._fetched: set[int] = set()
        self._patches: dict[str, dict[int, list[Patch]]] = {}
        self._sources: dict[str, tuple[PackReader, list[PackedArray]]] = {}
        self._patched: set[tuple[str, int]] = set()
        self._lock = threading.Lock()  # For `_patches`.
        data = self._header.fetch(layer.folder) if header is None else header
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
        if key not in self._sources:
            reader = self._earlier(entry.since) if self._earlier else self
            held = reader.entries.get(key)
            if held is None or held.since is not None or _types(held) != _types(entry):
                raise self.damaged(f"takes {key!r} from version {entry.since}, which lacks it")
            self._sources[key] = reader, held.arrays
        return self._sources[key]

    def places_of(self, key: str) -> Iterator[tuple["PackReader", list[PackedArray]]]:
        """All that `entry_arrays` reads."""
        yield self.source(key)
        for reader in self._patched_in(key, 0):
            patches = reader.entries[key].patches if key in reader.entries else ()
            yield reader, [place for _, *places in patches for place in places]

    def entry_arrays(self, key: str, positions: Sequence[int] | None = None) -> list[Array]:
        """An entry's arrays, by default all, with their patches applied."""
        reader, places = self.source(key)
        positions = range(len(places)) if positions is None else positions
        arrays, patches = reader.arrays([places[at] for at in positions]), self.patches_of(key)
        for position, array in zip(positions, arrays, strict=True):
            if position in patches and (key, position) not in self._patched:
                for patch in patches[position]:
                    patch.apply(as_bytes(array))
                self._patched.add((key, position))
        return arrays

    def arrays(self, places: Sequence[PackedArray]) -> list[Array]:
        step = self._pack.chunk_rows
        if self._buffer is None:  # Pages that are never written cost no memory.
            self._buffer = np.empty(len(self._pack.stamps) * step, np.uint8)
        buffer = self._buffer

        def fetch(index: int) -> None:
            self._read_chunk(index, buffer[index * step : (index + 1) * step])

        needed = {index for place in places for index in self._chunks_of(place.offset, place.stop)}
        run_all(fetch, sorted(needed - self._fetched), local=self.folder.is_local)
        self._fetched |= needed
        return [
            buffer[place.offset : place.stop].view(numpy_dtype(place.dtype)).reshape(place.shape)
            for place in places
        ]

    def chunk_in_memory(self, index: int) -> Array:
        """One that `arrays` has fetched, with whatever has been written to those since."""
        assert self._buffer is not None and index in self._fetched
        return self._buffer[index * self._pack.chunk_rows :][: self._pack.chunk_rows]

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
            data = np.concatenate(pieces)
            for patch in self.patches_of(key).get(position, ()):
                patch.apply(data, some.start)
            return data

        return read

    def patches_of(self, key: str) -> dict[int, list[Patch]]:
        """By the position of an array, its patches since `since`, oldest first."""
        with self._lock:
            if key not in self._patches:
                self._patches[key] = self.patches_from(key, 0)
            return self._patches[key]

    def patches_from(self, key: str, first: int) -> dict[int, list[Patch]]:
        """Like `patches_of`, with only those from version `first` on."""
        entry, found = self.entries[key], dict[int, list[Patch]]()
        for reader in self._patched_in(key, first):
            for position, patch in reader._own_patches(key, entry):
                found.setdefault(position, []).append(patch)
        return found

    def _patched_in(self, key: str, first: int) -> Iterable["PackReader"]:
        """Each once: a merged layer stands for several versions."""
        versions = (version for version in self.entries[key].patched_in if version >= first)
        return dict.fromkeys(self._earlier(each) if self._earlier else self for each in versions)

    def _own_patches(self, key: str, like: PackedEntry) -> Iterator[tuple[int, Patch]]:
        """A full layer has none: a compaction has applied them."""
        entry = self.entries.get(key)
        if entry is None or _types(entry) != _types(like):
            raise self.damaged(f"lacks {key!r}, which a later version takes blocks from")
        for position, *places in entry.patches:
            patch = Patch(*self.arrays(places))
            arrays = entry.arrays[position : position + 1]
            if not any(patch.fits(array.stop - array.offset) for array in arrays):
                raise self.damaged(f"has a malformed entry {key!r}")
            yield position, patch

    def _is_sound(self, entry: PackedEntry) -> bool:
        here = [place for _, *places in entry.patches for place in places]
        if any(array.dtype not in DTYPE_NAMES for array in [*entry.arrays, *here]):
            return False
        number = self._layer.number
        if entry.since is None:
            here, earlier = entry.arrays, []
        else:
            earlier = [entry.since, *(each for each in entry.patched_in if each != number)]
        declared = all(version < number and version in self._pack.inherits for version in earlier)
        return declared and all(array.stop <= self._pack.size for array in here)

    def _chunks_of(self, start: int, stop: int) -> range:
        return range(start // self._pack.chunk_rows, ceil_div(stop, self._pack.chunk_rows))

    def _read_chunk(self, index: int, out: Array | None = None) -> Array:
        folder = self._layer.folder
        place = self._layer.moved(place_in_pack(self._layer.path, self._array, self._pack, index))
        return self._array.decode(folder, place, place.fetch(folder), out)


def _types(entry: PackedEntry) -> list[ArrayType]:
    return [array.type for array in entry.arrays]
