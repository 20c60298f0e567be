"""The small JSON documents that name a store's versions. Each carries its own checksum."""

import hashlib
from datetime import datetime
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from deltastore.storage.folder import Folder
from deltastore.store.format import tagged_json as tree
from deltastore.store.version import Version

FORMAT = 1
MAX_RECORD_BYTES = 2 << 20
MAX_MANIFEST_BYTES = 1 << 30

Kind = Literal["checkpoints", "published", "rows", "tracker"]
Count = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
Number = Annotated[int, Meta(ge=0, lt=10**12)]
LAYER_NAME = r"\A(\d{1,12})-(full-)?[0-9a-f]{16}\Z"

D = TypeVar("D", bound=Struct)


class Identity(Struct, frozen=True):
    format: int
    id: str
    kind: Kind


class Head(Struct, frozen=True):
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
    """`base` is the number of the nearest version, up to this one, that was saved in full."""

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
            tree.decode(self.extra)
        except tree.MALFORMED:
            raise ValueError("its extra is malformed") from None

    def version(self) -> Version:
        return Version(
            number=self.number,
            step=self.step,
            time=self.time,
            extra=tree.decode(self.extra),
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
    """The pruned versions, as inclusive ranges, and the compactions that kept versions rest on."""

    store: str
    ranges: list[tuple[Number, Number]]
    anchors: list[Number]

    def __contains__(self, number: int) -> bool:
        return any(first <= number <= last for first, last in self.ranges)

    def kept(self, newest: int) -> list[int]:
        numbers: list[int] = []
        start = 1
        for first, last in [*sorted(self.ranges), (newest + 1, newest)]:
            numbers += range(start, min(first, newest + 1))
            start = max(start, last + 1)
        return numbers


def seal(document: Struct) -> bytes:
    body = msgspec.json.encode(document)[:-1]
    return body + _seal_of(body)


def unseal(folder: Folder, path: str, data: bytes, kind: type[D]) -> D:
    body = data[: -len(_seal_of(b""))]
    if data != body + _seal_of(body):
        raise folder.damaged(path, "fails its checksum: it was truncated or altered")
    return parse(folder, path, data, kind)


def parse(folder: Folder, path: str, data: bytes, kind: type[D]) -> D:
    try:
        return msgspec.json.decode(data, type=kind)
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise folder.damaged(path, f"is malformed ({ascii(str(error))[1:-1][:200]})") from None


def _seal_of(body: bytes) -> bytes:
    return b',"checksum":"%b"}\n' % hashlib.sha256(body).hexdigest().encode()
