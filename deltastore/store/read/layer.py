"""One layer, opened for reading: its manifest, checked against the record that points to it."""

import hashlib
from dataclasses import dataclass

from msgspec import Struct

from deltastore.errors import DamagedStoreError
from deltastore.storage import Folder, ZarrArray
from deltastore.store.format import (
    LAYERS,
    LayerRef,
    Manifest,
    Part,
    Record,
    Table,
    parse_document,
    part_array,
)
from deltastore.store.read.history import History


class _RootGroup(Struct):
    attributes: Manifest


@dataclass(frozen=True)
class Layer:
    folder: Folder
    path: str
    ref: LayerRef
    manifest: Manifest

    @staticmethod
    def open(folder: Folder, ref: LayerRef, path: str | None = None) -> "Layer":
        """Give `path` only for a layer outside a store, as an export is."""
        path = path or f"{LAYERS}/{ref.name}"
        root = f"{path}/zarr.json"
        data = folder.require(root, ref.manifest_bytes)
        if hashlib.sha256(data).hexdigest() != ref.sha256:
            raise folder.damaged(root, "fails its checksum: it was truncated, altered or swapped")
        return Layer(folder, path, ref, parse_document(folder, root, data, _RootGroup).attributes)

    @property
    def tables(self) -> dict[str, Table]:
        return {name: entry.schema for name, entry in self.manifest.tables.items()}

    def array(self, table: str, part: Part, name: str) -> ZarrArray:
        schema = self.manifest.tables[table].schema
        return part_array(self.path, self.manifest.codec, table, schema, part, name)


def tables_of(history: History, record: Record) -> dict[str, Table]:
    """A version's tables. Every layer lists them all, so this opens only the last of the chain."""
    try:
        return Layer.open(history.folder, history.layer_of(record)).tables
    except DamagedStoreError:
        history.check_kept(record)
        raise
