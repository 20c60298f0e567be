"""One whole layer: named, sealed with its index, and opened for reading."""

import hashlib
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import msgspec
from msgspec import Struct

from deltastore.errors import DamagedStoreError, UnsupportedError
from deltastore.storage.arrays import ZarrArray, group_metadata
from deltastore.storage.codecs import Codec
from deltastore.storage.folder import Folder
from deltastore.storage.parallel import run_all
from deltastore.store.format.manifest import (
    Manifest,
    Part,
    TableEntry,
    covers,
    group_documents,
    part_array,
)
from deltastore.store.format.records import MAX_MANIFEST_BYTES, LayerRef, Record, parse
from deltastore.store.format.schema import Table
from deltastore.store.read.history import History
from deltastore.store.write.layer_writer import Share

LAYERS = "layers"


class _Root(Struct):
    attributes: Manifest


@dataclass(frozen=True)
class Layer:
    folder: Folder
    path: str
    ref: LayerRef
    manifest: Manifest

    @staticmethod
    def open(folder: Folder, ref: LayerRef, root: str | None = None) -> "Layer":
        """`root` is its path, for one that is not in a store."""
        root = root or f"{LAYERS}/{ref.name}"
        path = f"{root}/zarr.json"
        data = folder.require(path, ref.manifest_bytes)
        if hashlib.sha256(data).hexdigest() != ref.sha256:
            raise folder.damaged(path, "fails its checksum: it was truncated, altered or swapped")
        return Layer(folder, root, ref, parse(folder, path, data, _Root).attributes)

    @staticmethod
    def last_of(history: History, record: Record) -> "Layer":
        try:
            return Layer.open(history.folder, history.layer_of(record))
        except DamagedStoreError:
            history.check_kept(record)
            raise

    @property
    def tables(self) -> dict[str, Table]:
        return {name: entry.schema for name, entry in self.manifest.tables.items()}

    def array(self, table: str, part: Part, name: str) -> ZarrArray:
        schema = self.manifest.tables[table].schema
        return part_array(self.path, self.manifest.codec, table, schema, part, name)


def new_layer_path(number: int, *, compacted: bool = False) -> str:
    return f"{LAYERS}/{number}-{'full-' if compacted else ''}{secrets.token_hex(8)}"


def build_manifest(
    codec: Codec,
    tables: Mapping[str, Table],
    whole: Collection[str],
    shares: Sequence[Share],
    ranks: int = 1,
    varying: Collection[str] = (),
) -> Manifest:
    parts: dict[str, list[Part]] = {name: [] for name in tables}
    for share in shares:
        for name, part in share.parts:
            parts[name].append(part)
    entries = {
        name: TableEntry(schema, name in whole or covers(schema, parts[name]), parts[name])
        for name, schema in tables.items()
    }
    packs = [pack for share in shares for pack in share.packs]
    return Manifest(codec, entries, packs, ranks, sorted(varying))


def seal_layer(folder: Folder, path: str, manifest: Manifest, shares: Sequence[Share]) -> LayerRef:
    """Completes a layer, durably. It stays invisible until a record points to it."""
    root = group_metadata(msgspec.json.encode(manifest))
    if len(root) > MAX_MANIFEST_BYTES:
        raise UnsupportedError("The layer's index would pass 1 GiB. Raise chunk_bytes.")
    documents = {**group_documents(path, manifest), f"{path}/zarr.json": root}
    run_all(lambda item: folder.put(*item), documents.items())
    folder.sync(list(documents))
    return LayerRef(
        name=path.rpartition("/")[2],
        sha256=hashlib.sha256(root).hexdigest(),
        manifest_bytes=len(root),
        rows=sum(entry.rows for entry in manifest.tables.values()),
        bytes=sum(share.bytes for share in shares) + sum(map(len, documents.values())),
        objects=sum(share.objects for share in shares) + len(documents),
        dense_bytes=sum(n for pack in manifest.packs for n, _ in [pack.header, *pack.stamps]),
    )
