"""The small JSON documents that name a store's versions. Each carries its own checksum."""

import hashlib
import operator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct

from deltastore.errors import InvalidInputError, UnsupportedError
from deltastore.storage.folder import Folder
from deltastore.store import tree

FORMAT = 1
MAX_RECORD_BYTES = 2 << 20
MAX_EXTRA_BYTES = 1 << 20
MAX_MANIFEST_BYTES = 1 << 30

Kind = Literal["checkpoints", "published", "rows", "tracker"]
Count = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
Number = Annotated[int, Meta(ge=0, lt=10**12)]
LAYER_NAME = r"\A(\d{1,12})-(full-)?[0-9a-f]{16}\Z"

D = TypeVar("D", bound=Struct)


@dataclass(frozen=True)
class Version:
    """One committed state of a store. Numbers start at 1.

    `kind`, `rows` and `bytes` describe what the save wrote. `restored_from` is set on the first
    version after a rollback, and is 0 after starting over. Only the result of a save has `stall`
    and `duration`: the seconds that the call blocked, and that passed until it was durable.
    Only the result of `load` has `skipped`: what did not match, each with the reason.
    """

    number: int
    step: int
    time: datetime
    extra: Any
    kind: Literal["full", "delta"]
    rows: int
    bytes: int
    restored_from: int | None
    stall: float | None = field(default=None, compare=False)
    duration: float | None = field(default=None, compare=False)
    skipped: dict[str, str] = field(default_factory=dict, compare=False)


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


def to_integer(value: Any, what: str) -> int:
    try:
        if not isinstance(value, bool) and abs(number := operator.index(value)) < 1 << 63:
            return number
    except TypeError:
        pass
    raise InvalidInputError(f"{what} must be a 64-bit integer, not {value!r}.")


def encode_extra(extra: Any) -> Any:
    def plain(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if hasattr(value, "shape"):
            raise UnsupportedError("extra must be JSON. Call .item() or .tolist() on tensors.")
        return value

    node = tree.encode(extra, "extra", plain).node
    try:
        size = len(msgspec.json.encode(node))
    except UnicodeEncodeError:
        raise InvalidInputError("extra holds a string that is not valid Unicode.") from None
    if size > MAX_EXTRA_BYTES:
        raise InvalidInputError(f"extra takes {size:,} bytes, above 1 MiB. Pass it in state=.")
    return node


def _seal_of(body: bytes) -> bytes:
    return b',"checksum":"%b"}\n' % hashlib.sha256(body).hexdigest().encode()
