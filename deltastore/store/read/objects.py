"""Lists the objects of a layer, each with a way to check it. This is what `verify` goes through."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from deltastore.storage import Folder, Place, ZarrArray, check_object, checked_chunk
from deltastore.store.format import (
    DELETED,
    IDS,
    LayerRef,
    Pack,
    Part,
    bundle_path,
    group_documents,
    index_path,
    pack_array,
    part_documents,
    place_in_pack,
    place_in_part,
    place_of_header,
)
from deltastore.store.read.layer import Layer
from deltastore.store.read.pack import PackReader


@dataclass(frozen=True)
class StoredObject:
    """`check` reads the object, and raises DamagedStoreError unless it is as it was written.

    Without it, its `table` cannot be read, or if `dense` the dense state. Some objects are needed
    by neither, and are there only for other Zarr readers. If an object of many chunks is damaged,
    its `members` tell which of those are lost.
    """

    path: str
    size: int
    check: Callable[[], object]
    table: str | None = None
    dense: bool = False
    members: Sequence["StoredObject"] = ()


@dataclass(frozen=True)
class LayerContents:
    """`objects` can be used once.

    Attributes:
        indexes: By path, the sizes of the manifest and the ranks' indexes, which have been checked.
        whole: Says of each table whether the layer holds all of it.
        inherits: The earlier versions that hold some of its dense state.
    """

    path: str
    indexes: dict[str, int]
    whole: dict[str, bool]
    inherits: set[int]
    objects: Iterator[StoredObject]


def list_layer(folder: Folder, ref: LayerRef) -> LayerContents:
    """Reads and checks the manifest and the indexes, and lists all other objects."""
    layer = Layer.open(folder, ref)
    layer.indexes(layer.manifest.indexes)
    parts = [(table, part) for table in layer.tables for part in layer.parts(table)]
    packs = [layer.pack(rank) for rank in layer.pack_ranks]
    return LayerContents(
        layer.path,
        {f"{layer.path}/zarr.json": ref.manifest_bytes}
        | {index_path(layer.path, index.rank): index.size for index in layer.manifest.indexes},
        {name: entry.whole for name, entry in layer.manifest.tables.items()},
        {version for pack in packs for version in pack.inherits},
        itertools.chain(_data(layer, parts, packs), _zarr_metadata(layer, parts, packs)),
    )


def _data(layer: Layer, parts: list[tuple[str, Part]], packs: list[Pack]) -> Iterator[StoredObject]:
    bundled: dict[str, list[StoredObject]] = {}
    for bundle, array, items in _arrays(layer, parts, packs):
        if bundle:
            bundled.setdefault(bundle, []).extend(items)
        elif array is None or not array.chunks_per_object:
            yield from items
        else:
            for start in range(0, len(items), array.chunks_per_object):
                chunks = items[start : start + array.chunks_per_object]
                yield _object_of_chunks(layer.folder, array, chunks)
    for name, stamp in layer.manifest.bundles.items():
        path = bundle_path(layer.path, name)
        check = partial(check_object, layer.folder, path, stamp)
        yield StoredObject(path, stamp[0], check, members=bundled.pop(name, []))
    yield from itertools.chain(*bundled.values())  # Of bundles that the manifest has left out.


def _arrays(
    layer: Layer, parts: list[tuple[str, Part]], packs: list[Pack]
) -> Iterator[tuple[str, ZarrArray | None, list[StoredObject]]]:
    """Each array's chunks, and with no array each pack's header. First comes their bundle."""
    for table, part in parts:
        for name in part.arrays:
            array, chunks = layer.array(table, part, name), []
            for index in range(len(part.blocks)):
                place = place_in_part(layer.path, array, part, name, index)
                never_read = name in (IDS, DELETED) and part.is_consecutive(index)
                chunks.append(_chunk(layer.folder, place, None if never_read else table))
            yield part.bundle, array, chunks
    for pack in packs:
        array = pack_array(layer.path, layer.manifest.codec, pack)
        header, check = (
            place_of_header(layer.path, array, pack),
            partial(PackReader, layer, pack.rank),
        )
        yield pack.bundle, None, [StoredObject(header.path, header.size, check, dense=True)]
        places = [place_in_pack(layer.path, array, pack, at) for at in range(len(pack.stamps))]
        yield pack.bundle, array, [_chunk(layer.folder, p, None, dense=True) for p in places]


def _chunk(folder: Folder, place: Place, table: str | None, *, dense: bool = False) -> StoredObject:
    def check() -> None:
        checked_chunk(folder, place, place.fetch(folder))

    return StoredObject(place.path, place.size, check, table, dense)


def _object_of_chunks(folder: Folder, array: ZarrArray, chunks: list[StoredObject]) -> StoredObject:
    path, sizes = chunks[0].path, [chunk.size for chunk in chunks]
    index = array.object_index(sizes)

    def check() -> None:
        for chunk in chunks:
            chunk.check()
        if folder.require_range(path, sum(sizes), len(index) + 1) != index:
            raise folder.damaged(path, "does not end with the index of its chunks")

    return StoredObject(path, sum(sizes) + len(index), check, members=chunks)


def _zarr_metadata(
    layer: Layer, parts: list[tuple[str, Part]], packs: list[Pack]
) -> Iterator[StoredObject]:
    documents, codec = group_documents(layer.path, parts, packs), layer.manifest.codec
    for table, part in parts:
        if not part.bundle:
            documents |= part_documents(layer.path, codec, table, layer.tables[table], part)
    for path, expected in documents.items():
        check = partial(_check_document, layer.folder, path, expected)
        yield StoredObject(path, len(expected), check)


def _check_document(folder: Folder, path: str, expected: bytes) -> None:
    if folder.require(path, len(expected)) != expected:
        raise folder.damaged(path, "differs from what the layer's index describes")
