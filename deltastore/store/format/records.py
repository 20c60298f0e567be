"""The small JSON documents that name a store's versions. Each carries its own checksum."""

import hashlib
import secrets
from datetime import datetime
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct

from deltastore.errors import InvalidInputError, UnsupportedError
from deltastore.storage import Folder
from deltastore.store.format.tagged_json import MALFORMED, decode_tagged, encode_tagged
from deltastore.store.results import Version

IDENTITY = "deltastore.json"
HEAD = "head.json"
VERSIONS = "versions"
FULL = "full"
EXPIRED = "expired"
LAYERS = "layers"
TAGS = "tags"
TAGS_HEAD = f"{TAGS}/{HEAD}"
COPYING = "copying.json"

LAYER_NAME = r"\A(\d{1,12})-(full-)?[0-9a-f]{16}\Z"
"""Its groups are the version's number, and `full-` if a compaction wrote the layer."""

FORMAT = 3
"""That of new stores, and the newest that this release reads."""
MAX_RECORD_BYTES = 2 << 20
MAX_MANIFEST_BYTES = 1 << 30
MAX_EXTRA_BYTES = 1 << 20

Kind = Literal["checkpoints", "published", "rows", "tracker"]
Count = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
Number = Annotated[int, Meta(ge=0, lt=10**12)]

D = TypeVar("D", bound=Struct)


def numbered(folder: str, number: int) -> str:
    """The path of a document in VERSIONS, FULL or TAGS."""
    return f"{folder}/{number:012d}.json"


def number_of_layer(path: str) -> int:
    """The number of a layer's version, from its name or its path."""
    return int(path.rpartition("/")[2].partition("-")[0])


def bundle_path(layer: str, name: str) -> str:
    return f"{layer}/{name}.zip"


def index_path(layer: str, rank: int) -> str:
    return f"{layer}/{rank}.json"


def new_layer_path(number: int, *, compacted: bool = False) -> str:
    """The random part keeps two attempts at the same version apart."""
    return f"{LAYERS}/{number}-{'full-' if compacted else ''}{secrets.token_hex(8)}"


class Identity(Struct, frozen=True):
    """The random `id` tells this store from a later one at the same URL. Only `format` changes."""

    format: int
    id: str
    kind: Kind


class Head(Struct, frozen=True):
    """A lower bound on the newest version's number, which spares readers a listing."""

    store: str
    number: Number


class LayerRef(Struct, frozen=True):
    """`sha256` and `manifest_bytes` are of the layer's root document, and `bytes` of all of it."""

    name: Annotated[str, Meta(pattern=LAYER_NAME)]
    sha256: str
    manifest_bytes: Annotated[int, Meta(ge=0, le=MAX_MANIFEST_BYTES)]
    rows: Count
    bytes: Count
    objects: Count
    dense_bytes: Count


class Record(Struct, frozen=True):
    """One version. Creating this document is what commits it.

    `parent` is the `id` of the record before. `base` is the number of the nearest version, up to
    this one, that was saved in full.
    """

    store: str
    number: Number
    id: str
    parent: str | None
    base: Number
    restored_from: Number | None
    step: int
    time: Annotated[datetime, Meta(tz=True)]
    extra: Any
    layer: LayerRef

    def __post_init__(self) -> None:
        if not 0 < self.base <= self.number or (self.restored_from or 0) >= self.number:
            raise ValueError("it refers to a version that is not before it")
        try:
            decode_tagged(self.extra)
        except MALFORMED:
            raise ValueError("its extra is malformed") from None

    def version(self) -> Version:
        return Version(
            number=self.number,
            step=self.step,
            time=self.time,
            extra=decode_tagged(self.extra),
            kind="full" if self.base == self.number else "delta",
            rows=self.layer.rows,
            bytes=self.layer.bytes,
            restored_from=self.restored_from,
        )


class Compacted(Struct, frozen=True):
    """Points to a full layer for the version whose record has the id `version`."""

    store: str
    version: str
    layer: LayerRef


class Expiry(Struct, frozen=True):
    """What prunes have dropped.

    `ranges` are the pruned numbers, both ends included. `anchors` are the versions whose
    compacted layer must exist, because the layers that it replaced may be gone.
    """

    store: str
    ranges: list[tuple[Number, Number]]
    anchors: list[Number]

    def __contains__(self, number: int) -> bool:
        return _is_within(number, self.ranges)

    def kept(self, newest: int) -> list[int]:
        """The numbers from 1 to `newest` that are in no range."""
        numbers: list[int] = []
        start = 1
        for first, last in [*sorted(self.ranges), (newest + 1, newest)]:
            numbers += range(start, min(first, newest + 1))
            start = max(start, last + 1)
        return numbers


class Tags(Struct, frozen=True):
    """All tags, as of change number `number`. Creating the next such document changes them.

    A prune makes a change too, before it drops anything: it adds its versions to the `closed`
    ranges, which can never be tagged. Of a tag and a prune that race, only one gets the number.
    """

    store: str
    number: Number
    names: dict[str, Number]
    closed: list[tuple[Number, Number]]

    def is_closed(self, number: int) -> bool:
        return _is_within(number, self.closed)

    def of(self, number: int) -> tuple[str, ...]:
        return tuple(sorted(name for name, tagged in self.names.items() if tagged == number))


def _is_within(number: int, ranges: list[tuple[int, int]]) -> bool:
    return any(first <= number <= last for first, last in ranges)


def encode_extra(extra: Any) -> Any:
    """Checks the `extra` that a user attaches to a version, and returns it as tagged JSON."""

    def plain(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if hasattr(value, "shape"):
            raise UnsupportedError("extra must be JSON. Call .item() or .tolist() on tensors.")
        return value

    node = encode_tagged(extra, "extra", plain).node
    try:
        size = len(msgspec.json.encode(node))
    except UnicodeEncodeError:
        raise InvalidInputError("extra holds a string that is not valid Unicode.") from None
    if size > MAX_EXTRA_BYTES:
        raise InvalidInputError(f"extra takes {size:,} bytes, above 1 MiB. Pass it in state=.")
    return node


def with_checksum(document: Struct) -> bytes:
    """The document as JSON, whose last field is a checksum of all bytes before it."""
    body = msgspec.json.encode(document)[:-1]
    return body + _checksum_field(body)


def parse_checked(folder: Folder, path: str, data: bytes, kind: type[D]) -> D:
    """Undoes `with_checksum`. `folder` and `path` only name the object if it is damaged."""
    body = data[: -len(_checksum_field(b""))]
    if data != body + _checksum_field(body):
        raise folder.damaged(path, "fails its checksum: it was truncated or altered")
    return parse_document(folder, path, data, kind)


def parse_document(folder: Folder, path: str, data: bytes, kind: type[D]) -> D:
    try:
        return msgspec.json.decode(data, type=kind)
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        printable = ascii(str(error))[1:-1]  # The message may quote the store's own bytes.
        raise folder.damaged(path, f"is malformed ({printable[:200]})") from None


def prepare_parsing(*kinds: type[Struct]) -> None:
    """Call it at import, for every type that is parsed.

    msgspec studies a type when it first meets it. Before its release 0.23, a second thread could
    use the half-built result, and crash the process. A restore opens its layers on several threads.
    """
    for kind in kinds:
        msgspec.json.Decoder(kind)


prepare_parsing(Identity, Head, Record, Compacted, Expiry, Tags)


def _checksum_field(body: bytes) -> bytes:
    return b',"checksum":"%b"}\n' % hashlib.sha256(body).hexdigest().encode()
