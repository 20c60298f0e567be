"""Lists the objects of a layer, each with a way to check it. This is what `verify` goes through."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from deltastore.storage import Folder, group_metadata
from deltastore.store.format import DELETED, DENSE, IDS, LayerRef, group_documents, part_documents
from deltastore.store.read.layer import Layer
from deltastore.store.read.pack import PackReader


@dataclass(frozen=True)
class StoredObject:
    """`check` reads the object, and raises DamagedStoreError unless it is as it was written.

    Without it, its `table` cannot be read, or if `dense` the dense state. Some objects are needed
    by neither, and are there only for other Zarr readers.
    """

    path: str
    size: int
    check: Callable[[], object]
    table: str | None = None
    dense: bool = False


@dataclass(frozen=True)
class LayerContents:
    """`whole` says of each table whether the layer holds all of it. `objects` can be used once."""

    path: str
    whole: dict[str, bool]
    objects: Iterator[StoredObject]


def list_layer(folder: Folder, ref: LayerRef) -> LayerContents:
    """Reads and checks the manifest, and lists all other objects."""
    layer = Layer.open(folder, ref)
    whole = {name: entry.whole for name, entry in layer.manifest.tables.items()}
    objects = itertools.chain(_row_chunks(layer), _dense_objects(layer), _zarr_metadata(layer))
    return LayerContents(layer.path, whole, objects)


def _row_chunks(layer: Layer) -> Iterator[StoredObject]:
    for table, entry in layer.manifest.tables.items():
        for part in entry.parts:
            for name in part.arrays:
                array = layer.array(table, part, name)
                for index in range(len(part.blocks)):
                    stamp = part.stamp(index, name)
                    check = partial(array.fetch, layer.folder, index, stamp)
                    never_read = name in (IDS, DELETED) and part.is_consecutive(index)
                    needed_by = None if never_read else table
                    yield StoredObject(array.chunk_path(index), stamp[0], check, needed_by)


def _dense_objects(layer: Layer) -> Iterator[StoredObject]:
    for pack in layer.manifest.packs:
        array = pack.array(layer.path, layer.manifest.codec)
        check_header = partial(PackReader, layer, pack)
        yield StoredObject(array.metadata_path, pack.header[0], check_header, dense=True)
        for index, stamp in enumerate(pack.stamps):
            check = partial(array.fetch, layer.folder, index, stamp)
            yield StoredObject(array.chunk_path(index), stamp[0], check, dense=True)


def _zarr_metadata(layer: Layer) -> Iterator[StoredObject]:
    manifest = layer.manifest
    documents = group_documents(layer.path, manifest)
    for table, entry in manifest.tables.items():
        for part in entry.parts:
            documents |= part_documents(layer.path, manifest.codec, table, entry.schema, part)
    if manifest.packs:
        documents[f"{layer.path}/{DENSE}/zarr.json"] = group_metadata()
    for path, expected in documents.items():
        check = partial(_check_document, layer.folder, path, expected)
        yield StoredObject(path, len(expected), check)


def _check_document(folder: Folder, path: str, expected: bytes) -> None:
    if folder.require(path, len(expected)) != expected:
        raise folder.damaged(path, "differs from what the layer's index describes")
