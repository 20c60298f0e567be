"""One layer, opened for reading: its manifest, checked against the record that points to it."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property

from deltastore.errors import DamagedStoreError
from deltastore.storage import Folder, Place, Stamp, ZarrArray, stamp_of
from deltastore.store.format import (
    MAX_MANIFEST_BYTES,
    IndexRef,
    LayerRef,
    Manifest,
    Pack,
    Part,
    RankIndex,
    Record,
    Table,
    check_part,
    check_whole,
    index_path,
    is_root_of,
    number_of_layer,
    parse_document,
    parse_root,
    part_array,
    place_in_part,
)
from deltastore.store.read.history import History
from deltastore.store.selection import Selection, overlaps

MOVED = ".new"
_ALTERED = "fails its checksum: it was truncated, altered or swapped"


@dataclass(frozen=True)
class Layer:
    """It fetches a rank's index when that is first needed. Thread-safe.

    `root` is the stamp of its root document, which changes if rows are erased.
    """

    folder: Folder
    path: str
    ref: LayerRef
    manifest: Manifest
    root: Stamp
    fetched_indexes: dict[int, RankIndex] = field(default_factory=dict)

    @staticmethod
    def open(folder: Folder, ref: LayerRef, path: str | None = None) -> "Layer":
        """Give `path` only for a layer outside a store, as an export is."""
        path = path or ref.path
        root = f"{path}/zarr.json"
        data = folder.require(root, min(4 * ref.manifest_bytes + (1 << 20), MAX_MANIFEST_BYTES))
        if not is_root_of(data, ref):
            raise folder.damaged(root, _ALTERED)
        return Layer(folder, path, ref, parse_root(folder, root, data), stamp_of(data))

    def located(self, path: str) -> str:
        """Where an object is now."""
        is_moved = self.manifest.moved and path.removeprefix(f"{self.path}/") in self.manifest.moved
        return path + MOVED if is_moved else path

    def moved(self, place: Place) -> Place:
        return replace(place, path=self.located(place.path)) if self.manifest.moved else place

    @property
    def number(self) -> int:
        return number_of_layer(self.ref.name)

    @cached_property
    def tables(self) -> dict[str, Table]:
        return {name: entry.schema for name, entry in self.manifest.tables.items()}

    @property
    def pack_ranks(self) -> list[int]:
        """The ranks that wrote dense state."""
        elsewhere = [index.rank for index in self.manifest.indexes if index.has_pack]
        return [pack.rank for pack in self.manifest.packs] + elsewhere

    def pack(self, rank: int) -> Pack:
        refs = [index for index in self.manifest.indexes if index.rank == rank]
        packs = self.manifest.packs + [pack for each in self.indexes(refs) for pack in each.packs]
        found = next((pack for pack in packs if pack.rank == rank), None)
        if found is None:
            raise self.folder.damaged(self.path, f"lacks the dense state of rank {rank}")
        return found

    def parts(self, table: str, within: Selection | None = None) -> list[Part]:
        """At least those that may hold one of the ids."""
        entry = self.manifest.tables[table]
        if not self.manifest.indexes:
            return entry.parts
        refs = self.refs_of(table, within)
        parts = entry.parts + [p for each in self.indexes(refs) for p in each.parts.get(table, ())]
        if len(refs) == len(self._ranges[table]):
            try:
                check_whole(entry, parts)
            except ValueError as error:
                raise self.folder.damaged(self.path, f"is malformed ({error})") from None
        return parts

    def refs_of(self, table: str, within: Selection | None) -> list[IndexRef]:
        """The indexes that may have one of the ids."""
        found = []
        for ref, first, last in self._ranges.get(table, ()):
            if within is None or overlaps(within, first, last):
                found.append(ref)
        return found

    def indexes(self, refs: list[IndexRef]) -> list[RankIndex]:
        missing = {ref.rank: ref for ref in refs if ref.rank not in self.fetched_indexes}
        if missing:
            fetched = self.folder.map(self._read_index, missing.values())
            self.fetched_indexes.update(zip(missing, fetched, strict=True))
        return [self.fetched_indexes[ref.rank] for ref in refs]

    def array(self, table: str, part: Part, name: str) -> ZarrArray:
        schema = self.manifest.tables[table].schema
        return part_array(self.path, self.manifest.codec, table, schema, part, name)

    def place(self, table: str, part: Part, name: str, index: int) -> Place:
        return self.moved(
            place_in_part(self.path, self.array(table, part, name), part, name, index)
        )

    @cached_property
    def _ranges(self) -> dict[str, list[tuple[IndexRef, int, int]]]:
        names = sorted(self.manifest.tables)
        found: dict[str, list[tuple[IndexRef, int, int]]] = {name: [] for name in names}
        for ref in self.manifest.indexes:
            for at, first, last in ref.ranges:
                found[names[at]].append((ref, first, last))
        return found

    def _read_index(self, ref: IndexRef) -> RankIndex:
        path = self.located(index_path(self.path, ref.rank))
        data = _fetch(self.folder, path, ref.size, ref.sha256)
        index = parse_document(self.folder, path, data, RankIndex)
        try:
            for table, parts in index.parts.items():
                for part in parts:
                    check_part(self.tables[table], part)
        except (ValueError, KeyError):
            raise self.folder.damaged(path, "does not fit its layer's tables") from None
        return index


def _fetch(folder: Folder, path: str, size: int, sha256: str) -> bytes:
    data = folder.require(path, size)
    if hashlib.sha256(data).hexdigest() != sha256:
        raise folder.damaged(path, _ALTERED)
    return data


def tables_of(history: History, record: Record) -> dict[str, Table]:
    """A version's tables. Every layer lists them all, so this opens only the last of the chain."""
    try:
        return dict(Layer.open(history.folder, history.layer_of(record)).tables)
    except DamagedStoreError:
        history.check_kept(record)
        raise
