"""The Zarr arrays and groups of a layer, where their bytes lie, and its root with the manifest."""

import hashlib
from collections.abc import Iterable, Sequence

import msgspec
from msgspec import Raw, Struct

from deltastore.storage import Codec, Folder, Place, Stamp, ZarrArray, group_metadata, path_segment
from deltastore.store.format.manifest import Manifest, Pack, Part, RankIndex
from deltastore.store.format.records import LayerRef, bundle_path, parse_document, prepare_parsing
from deltastore.store.format.schema import DELETED, IDS, Table

DENSE = "@dense"


def part_array(
    layer: str, codec: Codec, table: str, schema: Table, part: Part, name: str
) -> ZarrArray:
    path = f"{_group_path(layer, table, part.group)}/{path_segment(name)}"
    dtype, row = "int64", tuple[int, ...]()
    if name not in (IDS, DELETED):
        column = schema.columns[name]
        dtype, row = column.dtype, column.shape_within(part.arrays[name])
    return ZarrArray(path, dtype, (part.rows, *row), part.chunk_rows, codec, part.chunks_per_object)


def pack_array(layer: str, codec: Codec, pack: Pack) -> ZarrArray:
    path = f"{layer}/{DENSE}/{pack.rank}"
    return ZarrArray(path, "uint8", (pack.size,), pack.chunk_rows, codec, pack.chunks_per_object)


def place_in_part(layer: str, array: ZarrArray, part: Part, name: str, index: int) -> Place:
    """Of chunk number `index` of the part's array `name`."""
    at, block = list(part.arrays).index(name), part.blocks[index]
    if part.bundle:
        path = array.chunk_path(index)
        return _in_bundle(layer, part.bundle, path, block.stamps[at], block.offsets[at])
    blocks = part.blocks[_first_in_object(array, index) : index + 1]
    return _in_object(array, index, [each.stamps[at] for each in blocks])


def place_in_pack(layer: str, array: ZarrArray, pack: Pack, index: int) -> Place:
    if pack.bundle:
        path = array.chunk_path(index)
        return _in_bundle(layer, pack.bundle, path, pack.stamps[index], pack.offsets[1 + index])
    return _in_object(array, index, pack.stamps[_first_in_object(array, index) : index + 1])


def place_of_header(layer: str, array: ZarrArray, pack: Pack) -> Place:
    if pack.bundle:
        return _in_bundle(layer, pack.bundle, array.metadata_path, pack.header, pack.offsets[0])
    return Place(array.metadata_path, pack.header)


def part_documents(
    layer: str, codec: Codec, table: str, schema: Table, part: Part
) -> dict[str, bytes]:
    """The Zarr metadata of a part, by path. It follows from the index, so reads never fetch it."""
    arrays = [part_array(layer, codec, table, schema, part, name) for name in part.arrays]
    documents = {array.metadata_path: array.metadata() for array in arrays}
    return documents | {f"{_group_path(layer, table, part.group)}/zarr.json": group_metadata()}


def group_documents(
    layer: str, parts: Iterable[tuple[str, Part]], packs: Iterable[Pack], bundle: str = ""
) -> dict[str, bytes]:
    """The metadata of the groups that hold shards and packs, in that bundle or outside of any."""
    groups = [_group_path(layer, table) for table, p in parts if p.group and p.bundle == bundle]
    groups += [f"{layer}/{DENSE}" for pack in packs if pack.bundle == bundle]
    return {f"{group}/zarr.json": group_metadata() for group in groups}


def _group_path(layer: str, table: str, group: str = "") -> str:
    return f"{layer}/{path_segment(table)}" + (f"/{group}" if group else "")


def _in_bundle(layer: str, bundle: str, path: str, stamp: Stamp, offset: int) -> Place:
    return Place(bundle_path(layer, bundle), stamp, offset, path.removeprefix(f"{layer}/"))


def _first_in_object(array: ZarrArray, index: int) -> int:
    return index - index % (array.chunks_per_object or 1)


def _in_object(array: ZarrArray, index: int, stamps: Sequence[Stamp]) -> Place:
    """`stamps` are those of the object's chunks, up to this one."""
    *before, own = stamps
    if not array.chunks_per_object:
        return Place(array.chunk_path(index), own)
    return Place(array.chunk_path(index), own, sum(size for size, _ in before), f"chunk {index}")


class _Group(Struct):
    attributes: Raw


class _Wrapped(Struct):
    """Format 2's attributes. A running reader of format 1 must fail on them, not miss rows."""

    manifest: Manifest | None = None


prepare_parsing(_Group, _Wrapped, RankIndex)


def root_document(manifest: Manifest, format: int) -> bytes:
    return group_metadata(msgspec.json.encode(manifest if format == 1 else _Wrapped(manifest)))


def rewritten_root(manifest: Manifest, ref: LayerRef) -> bytes:
    """No record has its checksum. So it has its own, which ties it to the root that it replaces."""
    body = b'{"manifest":%b,"replaces":"%b"' % (msgspec.json.encode(manifest), ref.sha256.encode())
    return group_metadata(
        b'%b,"checksum":"%b"}' % (body, hashlib.sha256(body).hexdigest().encode())
    )


def is_root_of(data: bytes, ref: LayerRef) -> bool:
    if hashlib.sha256(data).hexdigest() == ref.sha256:
        return True
    start = len(group_metadata(b"")) - 1
    body = data[start : data.rfind(b',"checksum":"')]
    sealed = b'%b,"checksum":"%b"}' % (body, hashlib.sha256(body).hexdigest().encode())
    return body.endswith(b',"replaces":"%b"' % ref.sha256.encode()) and data == group_metadata(
        sealed
    )


def parse_root(folder: Folder, path: str, data: bytes) -> Manifest:
    """An upgraded store has layers of both formats."""
    attributes = bytes(parse_document(folder, path, data, _Group).attributes)
    wrapped = parse_document(folder, path, attributes, _Wrapped)
    return wrapped.manifest or parse_document(folder, path, attributes, Manifest)
