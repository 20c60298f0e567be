"""Dense state: named values, packed per rank into one byte array."""

import bisect
import hashlib
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct, convert

from deltastore.storage import dtypes
from deltastore.storage.arrays import stamp_of
from deltastore.storage.dtypes import Array, as_bytes
from deltastore.storage.parallel import run_all
from deltastore.store import tree
from deltastore.store.layer import Layer
from deltastore.store.layer_writer import LayerWriter
from deltastore.store.manifest import Pack
from deltastore.store.records import Count
from deltastore.store.tree import Encoded, Tagged

MODEL = "model/"
"""The prefix of the entries that hold the model's `state_dict`, less its tables."""
SHARDED = "sharded"
"""Tags `{"dtype", "shape", "offsets"}`: a tensor of which each rank's entry has some pieces."""
ABSENT = "absent"
"""Tags an entry that rank 0 has and this rank does not."""

_ALIGNMENT = 16


class _Slot(Struct, array_like=True):
    offset: Count
    dtype: str
    shape: Annotated[list[Count], Meta(max_length=32)]

    @property
    def stop(self) -> int:
        return self.offset + math.prod(self.shape) * dtypes.numpy_dtype(self.dtype).itemsize


class _Entry(Struct):
    value: Any
    arrays: list[_Slot] = []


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

    def arrays(self, slots: Sequence[_Slot]) -> list[Array]:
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
        if tree.tag_of(entry.value) == "tensor" and len(entry.arrays) == 1:
            return entry.arrays[0].dtype, tuple(entry.arrays[0].shape)
        return None

    def alias(self, key: str) -> tuple[str, str] | None:
        """The table and column that hold an entry's values, if it is tied to one."""
        if tree.tag_of(self._homes[key].entries[key].value) != "alias":
            return None
        table, column = self.value(key).value
        return table, column

    def prefetch(self, keys: Iterable[str]) -> None:
        """Fetches the chunks of many entries in parallel."""
        slots: dict[PackReader, list[_Slot]] = {}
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
