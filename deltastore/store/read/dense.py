"""Dense state: everything that is not per row, as named values that each rank's pack holds."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from deltastore.storage import dtypes
from deltastore.storage.dtypes import Array, as_bytes
from deltastore.store.format import tagged_json as tree
from deltastore.store.format.tagged_json import Encoded, Tagged
from deltastore.store.read.layer import Layer
from deltastore.store.read.pack import PackReader, Slot

MODEL = "model/"
"""The prefix of the entries that hold the model's `state_dict`, less its tables."""
TENSOR = "tensor"
"""Tags an array that was a torch tensor."""
ALIAS = "alias"
"""Tags `[table, column]`: an entry whose values are that column."""
SORTED = "sorted"
"""Tags `[table, column]`: that column, or with None the slots, by raw id within each bucket."""
SHARDED = "sharded"
"""Tags `{"dtype", "shape", "offsets"}`: a tensor of which each rank's entry has some pieces."""
ABSENT = "absent"
"""Tags an entry that rank 0 has and this rank does not."""


def encode_pieces(
    dtype: str, shape: Sequence[int], pieces: Sequence[tuple[Sequence[int], Array]]
) -> Encoded:
    """One rank's pieces of a sharded tensor, each with its offsets in the whole."""
    layout = {"dtype": dtype, "shape": list(shape), "offsets": [list(at) for at, _ in pieces]}
    return Encoded(tree.encode(Tagged(SHARDED, layout), "").node, [array for _, array in pieces])


def digest(entry: Encoded) -> bytes:
    hasher = hashlib.sha256(json.dumps(entry.node).encode())
    for array in entry.arrays:
        hasher.update(f"{array.dtype}{array.shape}".encode())
        hasher.update(as_bytes(array).data)
    return hasher.digest()


class DenseState:
    """A version's dense state, as one rank sees it: its own entries, and else rank 0's."""

    def __init__(self, layer: Layer, rank: int = 0) -> None:
        self._layer = layer
        self._packs = {pack.rank: pack for pack in layer.manifest.packs}
        self._readers: dict[int, PackReader] = {}
        self._homes = {
            key: reader
            for reader in (self._reader(r) for r in (0, rank) if r in self._packs)
            for key in reader.entries
        }
        for key, reader in list(self._homes.items()):
            if tree.tag_of(reader.entries[key].value) == ABSENT:
                del self._homes[key]
        self._rank = rank

    def keys(self, prefix: str = "") -> list[str]:
        return [key for key in self._homes if key.startswith(prefix)]

    def __contains__(self, key: str) -> bool:
        return key in self._homes

    def is_sharded(self, key: str) -> bool:
        return tree.tag_of(self._homes[key].entries[key].value) == SHARDED

    def tensor_type(self, key: str) -> tuple[str, tuple[int, ...]] | None:
        """The dtype and whole shape of an entry that is a tensor, without fetching it."""
        entry = self._homes[key].entries[key]
        if self.is_sharded(key):
            layout = tree.decode(entry.value).value
            return layout["dtype"], tuple(layout["shape"])
        if tree.tag_of(entry.value) == TENSOR and len(entry.arrays) == 1:
            return entry.arrays[0].dtype, tuple(entry.arrays[0].shape)
        return None

    def alias(self, key: str) -> tuple[str, str] | None:
        """The table and column that hold an entry's values, if it is tied to one."""
        if tree.tag_of(self._homes[key].entries[key].value) != ALIAS:
            return None
        table, column = self.value(key).value
        return table, column

    def prefetch(self, keys: Iterable[str]) -> None:
        """Fetches the chunks of many entries in parallel."""
        slots: dict[PackReader, list[Slot]] = {}
        for key in keys:
            if not self.is_sharded(key):
                home = self._homes[key]
                slots.setdefault(home, []).extend(home.entries[key].arrays)
        for reader, some in slots.items():
            reader.arrays(some)

    def value(self, key: str, revive: Callable[[str, Any], Any] = Tagged) -> Any:
        reader = self._homes[key]
        entry = reader.entries[key]
        arrays = reader.arrays(entry.arrays)
        try:
            return tree.decode(entry.value, arrays, revive)
        except tree.MALFORMED:
            raise reader.damaged(f"has a malformed entry {key!r}") from None

    def tensor(self, key: str) -> Array:
        """The whole of an entry that has a `tensor_type`."""
        _, shape = self.tensor_type(key) or ("", ())
        return self.region(key, [0] * len(shape), shape)

    def region(self, key: str, offsets: Sequence[int], shape: Sequence[int]) -> Array:
        """A box of a tensor, however it was sharded. Other ranks' packs are opened only at need."""
        home = self._homes[key]
        if not self.is_sharded(key):
            whole = home.arrays(home.entries[key].arrays)[0]
            box = tuple(slice(at, at + n) for at, n in zip(offsets, shape, strict=True))
            return whole[box] if box else whole
        out = np.empty(
            shape, dtypes.numpy_dtype(tree.decode(home.entries[key].value).value["dtype"])
        )
        missing, seen = out.size, set()
        for rank in sorted(self._packs, key=lambda rank: abs(rank - self._rank)):
            if not missing:
                break
            reader = self._reader(rank)
            if (entry := reader.entries.get(key)) is None:
                continue
            for at, slot in zip(
                tree.decode(entry.value).value["offsets"], entry.arrays, strict=True
            ):
                low = np.maximum(at, offsets)
                high = np.minimum(np.add(at, slot.shape), np.add(offsets, shape))
                if (low < high).all() and tuple(at) not in seen:
                    seen.add(tuple(at))
                    piece = reader.arrays([slot])[0][tuple(map(slice, low - at, high - at))]
                    out[tuple(map(slice, low - offsets, high - offsets))] = piece
                    missing -= piece.size
        if missing:
            raise home.damaged(f"lacks some pieces of {key!r}")
        return out

    def _reader(self, rank: int) -> PackReader:
        if rank not in self._readers:
            self._readers[rank] = PackReader(self._layer, self._packs[rank])
        return self._readers[rank]
