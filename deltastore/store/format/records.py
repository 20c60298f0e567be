"""The small JSON documents that name a store's versions. Each carries its own checksum."""

import bisect
import hashlib
import itertools
import math
import re
import secrets
import unicodedata
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec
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
MERGED = "merged"
TAGS = "tags"
TAGS_HEAD = f"{TAGS}/{HEAD}"
COPYING = "copying.json"
ERASURES = "erasures.json"

LAYER_NAME = r"\A(\d{1,12})-(full-)?[0-9a-f]{16}\Z"
"""Its groups are the version's number, and `full-` if a compaction wrote the layer."""
MERGE_NAME = r"\A(\d{1,12})-from(\d{1,12})(-[0-9a-f]{16}|\.json)\Z"
"""Of a merged layer or its marker. Its groups are a `Merge`, and the rest."""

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


class Merge(NamedTuple):
    """A merged layer stands for the layers from version `first` to `last`, or with 0 for all.

    It serves only chains that go on with version `last + 1`, and lacks what that has replaced.
    """

    last: int
    first: int

    @staticmethod
    def named(name: str) -> "Merge | None":
        found = re.match(MERGE_NAME, name)
        return Merge(int(found[1]), int(found[2])) if found else None

    @property
    def marker_path(self) -> str:
        return f"{MERGED}/{self.last}-from{self.first}.json"

    def new_layer_path(self) -> str:
        return f"{MERGED}/{self.last}-from{self.first}-{secrets.token_hex(8)}"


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

    name: Annotated[str, Meta(pattern=r"\A\d{1,12}-(full-|from\d{1,12}-)?[0-9a-f]{16}\Z")]
    sha256: str
    manifest_bytes: Annotated[int, Meta(ge=0, le=MAX_MANIFEST_BYTES)]
    rows: Count
    bytes: Count
    objects: Count
    dense_bytes: Count

    @property
    def merge(self) -> Merge | None:
        return Merge.named(self.name)

    @property
    def path(self) -> str:
        return f"{MERGED if self.merge else LAYERS}/{self.name}"


class Record(Struct, frozen=True, omit_defaults=True):
    """One version. Creating this document is what commits it.

    `parent` is the `id` of the record before. `base` is the number of the nearest version, up to
    this one, that was saved in full or made by a rollback. After a rollback, `rests_on` has the
    ranges of versions whose layers come before that of `base`. `not_finite` names tables and
    dense entries that have turned NaN or infinite. A repair has made up a record that is `lost`.
    `erasures` is the store's count of those when the last of them ended. A version that `amends`
    its parent has seen no more training, and only has rows reverted or erased.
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
    rests_on: tuple[tuple[Number, Number], ...] = ()
    not_finite: tuple[str, ...] = ()
    stall: float | None = None
    duration: float | None = None
    lost: bool = False
    erasures: Count = 0
    amends: bool = False

    def __post_init__(self) -> None:
        edges = [0, *(edge for first, last in self.spans for edge in (first - 1, last))]
        in_order = edges == sorted(edges) and all(first <= last for first, last in self.spans)
        if not in_order or (self.restored_from or 0) >= self.number:
            raise ValueError("it refers to a version that is not before it")
        try:
            decode_tagged(self.extra)
        except MALFORMED:
            raise ValueError("its extra is malformed") from None

    @property
    def spans(self) -> tuple[tuple[int, int], ...]:
        """The ranges of versions, both ends included, whose saves add up to this one."""
        return (*self.rests_on, (self.base, self.number))

    def version(self) -> Version:
        return Version(
            number=self.number,
            step=self.step,
            time=self.time,
            extra=decode_tagged(self.extra),
            kind="full" if self.base == self.number and not self.rests_on else "delta",
            rows=self.layer.rows,
            bytes=self.layer.bytes,
            restored_from=self.restored_from,
            stall=self.stall,
            duration=self.duration,
            not_finite=self.not_finite,
            amends=self.amends,
        )


class Chain:
    """The numbers of the versions whose layers make up a version, with no merged layer.

    `spans` are its record's. `compacted` are the sorted numbers of those with a compacted layer.
    """

    def __init__(self, spans: Sequence[tuple[int, int]], compacted: Sequence[int]) -> None:
        self.ranges: list[range] = []
        for first, last in reversed(spans):
            at = bisect.bisect(compacted, last)
            nearest = compacted[at - 1] if at else 0
            self.ranges.insert(0, range(max(first, nearest), last + 1))
            self.is_compacted = nearest >= first
            """Whether the first layer is a compacted one."""
            if self.is_compacted:
                break
        self.start = self.ranges[0].start

    def __contains__(self, number: int) -> bool:
        return any(number in numbers for numbers in self.ranges)

    def __iter__(self) -> Iterator[int]:
        return itertools.chain(*self.ranges)

    def before(self, number: int) -> int:
        return max(min(number - 1, each[-1]) for each in self.ranges if each.start < number)

    def can_use(self, merge: Merge) -> bool:
        ends = (merge.first, merge.last + 1) if merge.first else (merge.last + 1,)
        return merge.first <= merge.last and all(n > self.start and n in self for n in ends)


class Compacted(Struct, frozen=True):
    """Points to a compacted or merged layer. `version` is the id of the record that it serves."""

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

    def kept(self, newest: int) -> Iterator[int]:
        """The numbers from 1 to `newest` that are in no range."""
        start = 1
        for first, last in [*sorted(self.ranges), (newest + 1, newest)]:
            yield from range(start, min(first, newest + 1))
            start = max(start, last + 1)


class Tags(Struct, frozen=True):
    """All tags, as of change number `number`. Creating the next such document changes them.

    A prune makes a change too, before it drops anything: it adds its versions to the `closed`
    ranges, which can never be tagged. Of a tag and a prune that race, only one gets the number.
    """

    store: str
    number: Number
    names: dict[str, Number]
    closed: list[tuple[Number, Number]]

    def spelling(self, name: str) -> str:
        """The stored name that reads the same. Releases before 0.3 did not normalize them."""
        twins = (each for each in self.names if unicodedata.normalize("NFC", each) == name)
        return name if name in self.names else next(twins, name)

    def find(self, name: str) -> int | None:
        return self.names.get(self.spelling(name))

    def is_closed(self, number: int) -> bool:
        return _is_within(number, self.closed)

    def of(self, number: int) -> tuple[str, ...]:
        return tuple(sorted(name for name, tagged in self.names.items() if tagged == number))


def _is_within(number: int, ranges: list[tuple[int, int]]) -> bool:
    return any(first <= number <= last for first, last in ranges)


def encode_extra(extra: Any) -> Any:
    """Checks the `extra` that a user attaches to a version, and returns it as tagged JSON."""

    def plain(value: Any) -> Any:
        if hasattr(value, "shape") and (math.prod(value.shape) != 1 or not hasattr(value, "item")):
            raise UnsupportedError("extra must be JSON. Call .tolist() on tensors.")
        return value.item() if hasattr(value, "shape") else value

    node = encode_tagged(extra, "extra", plain, most_values=MAX_EXTRA_BYTES // 2).node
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
