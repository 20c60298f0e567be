"""Reads a version's dense state: the entries of everything that is not per row."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from deltastore.storage import Array, numpy_dtype
from deltastore.store.format import (
    ABSENT,
    ALIAS,
    JSON,
    MALFORMED,
    SHARDED,
    TENSOR,
    PackedArray,
    PackedEntry,
    Revive,
    Tagged,
    decode_tagged,
    tag_of,
)
from deltastore.store.read.pack import PackReader


class DenseState:
    """The entries as one rank sees them: its own, and rank 0's where it has none.

    Opening one reads only the names and shapes. Values are fetched when asked for.
    """

    def __init__(
        self, packs: Sequence[int], reader: Callable[[int], PackReader], rank: int
    ) -> None:
        """`packs` are the ranks that have one, and `reader` opens that."""
        self._packs, self._reader, self._rank = packs, reader, rank
        self._reader_of: dict[str, PackReader] = {}
        for each in sorted({0, rank}.intersection(packs)):
            opened = reader(each)
            for key, entry in opened.entries.items():
                if tag_of(entry.value) == ABSENT:
                    self._reader_of.pop(key, None)
                else:
                    self._reader_of[key] = opened

    def __contains__(self, key: str) -> bool:
        return key in self._reader_of

    def borrow(self, suffixes: tuple[str, ...]) -> None:
        """Adds the entries with such keys that only other ranks have."""
        for rank in sorted(self._packs):
            reader = self._reader(rank)
            for key, entry in reader.entries.items():
                if key.endswith(suffixes) and tag_of(entry.value) != ABSENT:
                    self._reader_of.setdefault(key, reader)

    def has_piece(self, key: str, offsets: Sequence[int], shape: Sequence[int]) -> bool:
        """Whether some rank saved exactly that box of a tensor."""
        if tag_of(self._entry(key).value) != SHARDED:
            return self.shape(key) == tuple(shape)
        box = [list(offsets), list(shape)]
        return any([corner, size] == box for _, _, corner, size in self._pieces(key))

    def keys(self, prefix: str = "") -> list[str]:
        return [key for key in self._reader_of if key.startswith(prefix)]

    def tensor_type(self, key: str) -> tuple[str, tuple[int, ...]] | None:
        """The dtype and whole shape of an entry, without fetching it. None if it is no tensor."""
        entry = self._entry(key)
        if tag_of(entry.value) == SHARDED:
            layout = decode_tagged(entry.value).value
            return layout["dtype"], tuple(layout["shape"])
        if tag_of(entry.value) == TENSOR and len(entry.arrays) == 1:
            return entry.arrays[0].dtype, tuple(entry.arrays[0].shape)
        return None

    def shape(self, key: str) -> tuple[int, ...] | None:
        found = self.tensor_type(key)
        return found[1] if found else None

    def alias(self, key: str) -> tuple[str, str] | None:
        """The table and column that hold an entry's values, if it is tied to one."""
        if tag_of(self._entry(key).value) != ALIAS:
            return None
        table, column = self.value(key).value
        return table, column

    def prefetch(self, keys: Iterable[str]) -> None:
        """Fetches the chunks of many entries in parallel."""
        wanted: dict[PackReader, list[PackedArray]] = {}
        for key in keys:
            entry = self._entry(key)
            if tag_of(entry.value) != SHARDED:  # Which pieces are needed is not known yet.
                for reader, places in self._reader_of[key].places_of(key):
                    wanted.setdefault(reader, []).extend(places)
        if wanted:
            next(iter(wanted)).folder.map(lambda each: each[0].arrays(each[1]), wanted.items())

    def pack_of(self, key: str) -> PackReader:
        """This rank's if that has the entry, and else rank 0's."""
        return self._reader_of[key]

    def value(self, key: str, revive: Revive = Tagged) -> Any:
        """`revive` rebuilds what only a higher package knows, such as a tensor."""
        reader, entry = self._reader_of[key], self._entry(key)
        arrays = reader.entry_arrays(key)
        try:
            node = json.loads(arrays[-1].tobytes()) if tag_of(entry.value) == JSON else entry.value
            return decode_tagged(node, arrays, revive)
        except MALFORMED:
            raise reader.damaged(f"has a malformed entry {key!r}") from None

    def tensor(self, key: str) -> Array:
        """The whole of an entry that has a `tensor_type`."""
        shape = self.shape(key) or ()
        return self.region(key, [0] * len(shape), shape)

    def region(self, key: str, offsets: Sequence[int], shape: Sequence[int]) -> Array:
        """A box of a tensor, however it was sharded when it was saved."""
        entry = self._entry(key)
        if tag_of(entry.value) == SHARDED:
            return self._assemble(key, offsets, shape)
        (whole,) = self._reader_of[key].entry_arrays(key)
        box = tuple(slice(at, at + size) for at, size in zip(offsets, shape, strict=True))
        return whole[box] if box else whole

    def _assemble(self, key: str, offsets: Sequence[int], shape: Sequence[int]) -> Array:
        """Puts a box together from the ranks' pieces, and opens no more packs than it needs."""
        out = np.empty(shape, numpy_dtype(decode_tagged(self._entry(key).value).value["dtype"]))
        missing, seen = out.size, set()
        pieces = self._pieces(key)
        while missing and (found := next(pieces, None)):
            reader, position, corner, size = found
            low = np.maximum(corner, offsets)
            high = np.minimum(np.add(corner, size), np.add(offsets, shape))
            if (low < high).all() and tuple(corner) not in seen:
                seen.add(tuple(corner))
                (piece,) = reader.entry_arrays(key, [position])
                overlap = piece[tuple(map(slice, low - corner, high - corner))]
                out[tuple(map(slice, low - offsets, high - offsets))] = overlap
                missing -= overlap.size
        if missing:
            raise self._reader_of[key].damaged(f"lacks some pieces of {key!r}")
        return out

    def _pieces(self, key: str) -> Iterator[tuple[PackReader, int, list[int], list[int]]]:
        """Each piece of a sharded tensor, from the nearest rank outwards.

        It comes as its pack, its position in the entry there, its offsets and its shape.
        """
        for rank in sorted(self._packs, key=lambda rank: abs(rank - self._rank)):
            reader = self._reader(rank)
            entry = reader.entries.get(key)
            if entry is not None and tag_of(entry.value) == SHARDED:
                corners = decode_tagged(entry.value).value["offsets"]
                for at, (corner, place) in enumerate(zip(corners, entry.arrays, strict=True)):
                    yield reader, at, corner, place.shape

    def _entry(self, key: str) -> PackedEntry:
        return self._reader_of[key].entries[key]
