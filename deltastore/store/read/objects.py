"""Lists the objects of a layer, each with a way to check it. This is what `verify` goes through."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from deltastore.storage import ChunkError, Folder, Place, ZarrArray, check_object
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
from deltastore.store.read.blocks import checked_ids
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

    @property
    def is_needed(self) -> bool:
        return self.table is not None or self.dense or bool(self.members)


@dataclass(frozen=True)
class _Member:
    """A chunk or a header. `accept` checks its bytes as a reader would."""

    place: Place
    accept: Callable[[bytes], object]
    table: str | None = None
    dense: bool = False

    def alone(self, folder: Folder) -> StoredObject:
        def check() -> None:
            self.accept(self.place.fetch(folder))

        return StoredObject(self.place.path, self.place.size, check, self.table, self.dense)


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
    return contents_of(Layer.open(folder, ref))


def contents_of(layer: Layer) -> LayerContents:
    layer.indexes(layer.manifest.indexes)
    parts = [(table, part) for table in layer.tables for part in layer.parts(table)]
    packs = [layer.pack(rank) for rank in layer.pack_ranks]
    return LayerContents(
        layer.path,
        {f"{layer.path}/zarr.json": layer.root[0]}
        | {
            layer.located(index_path(layer.path, index.rank)): index.size
            for index in layer.manifest.indexes
        },
        {name: entry.whole for name, entry in layer.manifest.tables.items()},
        {version for pack in packs for version in pack.inherits},
        itertools.chain(_data(layer, parts, packs), _zarr_metadata(layer, parts, packs)),
    )


def _data(layer: Layer, parts: list[tuple[str, Part]], packs: list[Pack]) -> Iterator[StoredObject]:
    folder, bundled = layer.folder, dict[str, list[_Member]]()
    for bundle, array, members in _arrays(layer, parts, packs):
        if bundle:
            bundled.setdefault(bundle, []).extend(members)
        elif array is None or not array.chunks_per_object:
            yield from (member.alone(folder) for member in members)
        else:
            for start in range(0, len(members), array.chunks_per_object):
                chunks = members[start : start + array.chunks_per_object]
                yield _object_of_chunks(folder, array, [chunk.alone(folder) for chunk in chunks])
    for name, stamp in layer.manifest.bundles.items():
        path, members = bundle_path(layer.path, name), bundled.pop(name, [])
        check = partial(check_object, folder, path, stamp, {m.place: m.accept for m in members})
        yield StoredObject(path, stamp[0], check, members=[m.alone(folder) for m in members])
    for member in itertools.chain(*bundled.values()):  # Of bundles that the manifest has left out.
        yield member.alone(folder)


def _arrays(
    layer: Layer, parts: list[tuple[str, Part]], packs: list[Pack]
) -> Iterator[tuple[str, ZarrArray | None, list[_Member]]]:
    """Each array's chunks, and with no array each pack's header. First comes their bundle."""
    folder = layer.folder
    for table, part in parts:
        for name in part.arrays:
            array, chunks = layer.array(table, part, name), []
            for index in range(len(part.blocks)):
                place = layer.moved(place_in_part(layer.path, array, part, name, index))
                accept: Callable[[bytes], object] = partial(array.checked, folder, place)
                never_read = name in (IDS, DELETED) and part.is_consecutive(index)
                if name in (IDS, DELETED) and not never_read:
                    accept = partial(_accept_ids, folder, place, array, part, index)
                chunks.append(_Member(place, accept, None if never_read else table))
            yield part.bundle, array, chunks
    for pack in packs:
        array = pack_array(layer.path, layer.manifest.codec, pack)
        header, accept = (
            layer.moved(place_of_header(layer.path, array, pack)),
            partial(_accept_header, layer, pack),
        )
        yield pack.bundle, None, [_Member(header, accept, dense=True)]
        places = [
            layer.moved(place_in_pack(layer.path, array, pack, at))
            for at in range(len(pack.stamps))
        ]
        chunks = [_Member(at, partial(array.checked, folder, at), dense=True) for at in places]
        yield pack.bundle, array, chunks


def _accept_ids(
    folder: Folder, place: Place, array: ZarrArray, part: Part, index: int, stored: bytes
) -> None:
    try:
        checked_ids(part, index, array.decode(folder, place, stored))
    except ChunkError as error:
        raise place.damaged(folder, str(error)) from None


def _accept_header(layer: Layer, pack: Pack, stored: bytes) -> None:
    PackReader(layer, pack.rank, header=stored)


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
