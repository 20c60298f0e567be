"""Finds the dense state that a delta need not write, because earlier versions hold it.

A large array is cut into blocks, which are scanned as a table's rows are. Only those that changed
are copied, and they are written as a patch. The *rest* is what follows an array's last whole block,
or all of a small one. It is always copied, and compared in the background.
"""

import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from deltastore.devices import Values, dtype_name
from deltastore.kernels import fingerprints
from deltastore.storage import Array, Ids, as_bytes, ceil_div, numpy_dtype
from deltastore.store.format import (
    SHARDED,
    ArrayType,
    Encoded,
    Patch,
    Patched,
    entry_digest,
    tag_of,
)
from deltastore.store.read import Snapshot
from deltastore.trackers import Found, Scan

_WORTH_COMPARING = 8 << 10  # Below that, writing again costs less than finding the old bytes.
_BLOCK_BYTES = 1024
# Of a second embedding table, as in an average, single rows change.
_ROW_AS_BLOCK = range(16, 4097)
_MOST_PATCHES = 256  # A restore opens a pack for each.


@dataclass(frozen=True)
class SavedEntry:
    """What a rank remembers of a large entry in its baseline.

    For each array, it has the fingerprints of its blocks and a hash of its rest. `since` and
    `patched_in` are as in `PackedEntry`. Without `since`, only rank 0's pack has the entry.
    """

    types: list[ArrayType]
    prints: list[Ids]
    rests: list[bytes]
    since: int | None
    patched_in: tuple[int, ...] = ()
    patched_bytes: int = 0

    @staticmethod
    def of(arrays: Sequence[Array], since: int | None) -> "SavedEntry | None":
        if sum(array.nbytes for array in arrays) < _WORTH_COMPARING:
            return None
        cut = list(map(_cut, arrays))
        prints = [np.empty(0, np.int64) if b is None else fingerprints([b]) for b, _ in cut]
        return SavedEntry(_types(arrays), prints, [_hash(rest) for _, rest in cut], since)


class EntryToSave(NamedTuple):
    """What a save needs of an entry: all of its `arrays`, unless it has an `old` self.

    Then `arrays` are only their rests, and `blocks` has by position the ids of the blocks that
    changed, and where to find them. That is among all blocks until it has been `copied`.
    """

    node: Any
    arrays: Sequence[Any]
    old: SavedEntry | None = None
    blocks: Mapping[int, tuple[Ids, Any]] | None = None

    @property
    def sizes(self) -> list[int]:
        changed = [len(ids) * blocks.shape[1] for ids, blocks in (self.blocks or {}).values()]
        return [array.nbytes for array in self.arrays] + changed

    def copied(self, copy: Callable[[Values, Ids | None], Array]) -> "EntryToSave":
        """`copy` takes those rows of an array, or with None all of it."""
        if not self.arrays:
            return self
        blocks = {at: (ids, copy(all_, ids)) for at, (ids, all_) in (self.blocks or {}).items()}
        return EntryToSave(self.node, [copy(each, None) for each in self.arrays], self.old, blocks)


class DenseScan:
    """Adds the large entries to a scan. Once that has run, `changes` says what to copy."""

    def __init__(
        self,
        scan: Scan,
        entries: Mapping[str, Encoded],
        before: Mapping[str, SavedEntry],
        format: int,
    ) -> None:
        self._entries, self._before, self._format = entries, before, format
        self._scanned: dict[str, list[tuple[Any, Values, Found | None]]] = {}
        for key in entries.keys() & before.keys():
            arrays, old = entries[key].arrays, before[key]
            if _types(arrays) == old.types:
                self._scanned[key] = [
                    (blocks, rest, None if blocks is None else scan.compare([blocks], prints))
                    for (blocks, rest), prints in zip(map(_cut, arrays), old.prints, strict=True)
                ]

    def changes(self) -> dict[str, EntryToSave]:
        return {
            key: (key in self._scanned and self._changed_blocks(key))
            or EntryToSave(entry.node, entry.arrays)
            for key, entry in self._entries.items()
        }

    def _changed_blocks(self, key: str) -> EntryToSave | None:
        """None if it is time to write it whole, so that a restore reads at most twice its size."""
        node, old, scanned = self._entries[key].node, self._before[key], self._scanned[key]
        changed = {
            position: (ids, blocks)
            for position, (blocks, _, found) in enumerate(scanned)
            if found is not None and len(ids := found.ids)
        }
        entry = EntryToSave(node, [rest for _, rest, _ in scanned], old, changed)
        new_bytes = sum(entry.sizes) + sum(ids.nbytes for ids, _ in changed.values())
        too_large = old.patched_bytes + (new_bytes if changed else 0) >= _size(old.types)
        if too_large or len(old.patched_in) >= _MOST_PATCHES:
            return None
        return entry if _can_patch(node, old, changed, self._format) else None


@dataclass(frozen=True)
class SettledEntry:
    """A copied entry, compared in full. `saved` is for the next save, if the entry is large."""

    node: Any
    saved: SavedEntry | None
    whole: Sequence[Array] | None
    patches: Mapping[int, Patch]

    @staticmethod
    def of(entry: EntryToSave, version: int) -> "SettledEntry":
        old, changed = entry.old, entry.blocks or {}
        if old is None:
            return SettledEntry(entry.node, SavedEntry.of(entry.arrays, version), entry.arrays, {})
        prints, rests, patches = list(old.prints), list(map(_hash, entry.arrays)), {}
        for position, rest in enumerate(entry.arrays):
            pieces = [Patch(*changed[position])] if position in changed else []
            if pieces:
                prints[position] = prints[position].copy()
                prints[position][pieces[0].ids] = fingerprints([pieces[0].blocks])
            if rests[position] != old.rests[position]:
                pieces.append(_as_patch(rest, old.types[position], len(prints[position])))
            if pieces:
                patches[position] = _joined(pieces)
        size = old.patched_bytes + sum(p.ids.nbytes + p.blocks.nbytes for p in patches.values())
        if size >= _size(old.types) and not any(map(len, prints)):  # The rests are all of it.
            return SettledEntry.of(EntryToSave(entry.node, entry.arrays), version)
        patched_in = (*old.patched_in, version) if patches else old.patched_in
        saved = SavedEntry(old.types, prints, rests, old.since, patched_in, size)
        return SettledEntry(entry.node, saved, None, patches)

    @property
    def digest(self) -> bytes:
        """Lets ranks find out whether their entries are equal without sending them."""
        if self.saved is None:
            return entry_digest(Encoded(self.node, self.whole or ()))
        hasher = hashlib.sha256(json.dumps([self.node, self.saved.types]).encode())
        for prints, rest in zip(self.saved.prints, self.saved.rests, strict=True):
            hasher.update(prints.tobytes() + rest)
        return hasher.digest()

    def left_to_rank_0(self) -> SavedEntry | None:
        return self.saved and replace(self.saved, since=None, patched_in=(), patched_bytes=0)

    def to_write(
        self, version: int, format: int, stored: Callable[[bool], Sequence[Array]]
    ) -> tuple[Encoded | Patched, SavedEntry | None]:
        """`stored(own)` reads its arrays in the baseline, from this rank's pack or rank 0's.

        That is needed only if there is nothing to patch, as when a rank first differs from rank 0.
        """
        saved, arrays = self.saved, self.whole
        if arrays is None:
            assert saved is not None
            if saved.since is not None and _can_patch(self.node, saved, self.patches, format):
                where = saved.since, saved.patched_in
                return Patched(self.node, saved.types, *where, self.patches), saved
            arrays = [array.copy() for array in stored(saved.since is not None)]
            for position, patch in self.patches.items():
                patch.apply(as_bytes(arrays[position]))
            saved = replace(saved, since=version, patched_in=(), patched_bytes=0)
        return Encoded(self.node, list(arrays)), saved


def saved_entries(snapshot: Snapshot, rank: int, world_size: int) -> dict[str, SavedEntry]:
    """What a rank knows once it has restored that version. It goes by the stored bytes."""
    found, version, with_pieces = {}, snapshot.record.number, world_size == snapshot.ranks
    dense = snapshot.dense(rank if with_pieces else 0)
    as_saved = snapshot.entries_as_saved(rank if with_pieces else 0)
    for key in dense.keys():  # noqa: SIM118 (it is no dict)
        pack = dense.pack_of(key)
        entry = pack.entries[key]
        if tag_of(entry.value) == SHARDED and not (with_pieces and pack.rank == rank):
            continue
        saved = SavedEntry.of(pack.entry_arrays(key), None) if entry.arrays else None
        if saved is not None and pack.rank == rank and key in as_saved:
            entry = as_saved[key]
            patches = [patch for some in pack.patches_of(key).values() for patch in some]
            saved = replace(
                saved,
                since=entry.since or version,
                patched_in=tuple(entry.patched_in),
                patched_bytes=sum(patch.ids.nbytes + patch.blocks.nbytes for patch in patches),
            )
        if saved is not None:
            found[key] = saved
    return found


def _can_patch(node: Any, entry: SavedEntry, changed: Mapping[int, object], format: int) -> bool:
    """Format 2 patches only whole rows, and no sharded tensor."""
    if format > 2 or not changed:
        return True
    types = [entry.types[position] for position in changed]
    return tag_of(node) != SHARDED and all(_block_bytes(each) == _row_bytes(each) for each in types)


def _types(arrays: Sequence[Values]) -> list[ArrayType]:
    return [(dtype_name(array), tuple(array.shape)) for array in arrays]


def _size(types: Sequence[ArrayType]) -> int:
    return sum(math.prod(shape) * numpy_dtype(dtype).itemsize for dtype, shape in types)


def _row_bytes(array: ArrayType) -> int:
    """A vector or a scalar is one row."""
    dtype, shape = array
    return _size([(dtype, shape[1:] if len(shape) > 1 else shape)])


def _block_bytes(array: ArrayType) -> int:
    row = _row_bytes(array)
    return row if row in _ROW_AS_BLOCK or _size([array]) < _WORTH_COMPARING else _BLOCK_BYTES


def _cut(array: Values) -> tuple[Any, Values]:
    """Its whole blocks as rows of bytes, or None if it is small, and its rest."""
    if array.nbytes < _WORTH_COMPARING:
        return None, array
    block = _block_bytes(*_types([array]))
    if isinstance(array, Tensor):
        flat: Values = array.resolve_conj().contiguous().view(-1).view(torch.uint8)
    else:
        flat = as_bytes(array)
    body = len(flat) // block * block
    return flat[:body].reshape(-1, block), flat[body:]


def _hash(rest: Any) -> bytes:
    return hashlib.sha256(as_bytes(rest).data).digest()


def _as_patch(rest: Array, array: ArrayType, first: int) -> Patch:
    block = _block_bytes(array)
    blocks = np.zeros((ceil_div(rest.nbytes, block), block), np.uint8)
    blocks.reshape(-1)[: rest.nbytes] = as_bytes(rest)
    return Patch(np.arange(first, first + len(blocks)), blocks)


def _joined(patches: Sequence[Patch]) -> Patch:
    if len(patches) == 1:
        return patches[0]
    ids, blocks = [patch.ids for patch in patches], [patch.blocks for patch in patches]
    return Patch(np.concatenate(ids), np.concatenate(blocks))
