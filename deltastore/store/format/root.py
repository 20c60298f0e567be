"""A layer's root document, which is a Zarr group with the manifest in its attributes."""

import msgspec
from msgspec import Raw, Struct

from deltastore.storage import Folder, group_metadata
from deltastore.store.format.manifest import Manifest, RankIndex
from deltastore.store.format.records import parse_document, prepare_parsing


class _Group(Struct):
    attributes: Raw


class _Wrapped(Struct):
    """Format 2's attributes. A running reader of format 1 must fail on them, not miss rows."""

    manifest: Manifest | None = None


prepare_parsing(_Group, _Wrapped, RankIndex)


def root_document(manifest: Manifest, format: int) -> bytes:
    return group_metadata(msgspec.json.encode(manifest if format == 1 else _Wrapped(manifest)))


def parse_root(folder: Folder, path: str, data: bytes) -> Manifest:
    """An upgraded store has layers of both formats."""
    attributes = bytes(parse_document(folder, path, data, _Group).attributes)
    wrapped = parse_document(folder, path, attributes, _Wrapped)
    return wrapped.manifest or parse_document(folder, path, attributes, Manifest)
