"""A layer's manifest: which rows it holds, in which chunks, with which checksums.

A manifest lists tables, a table lists *parts* (one per shard that wrote rows), and a part lists
*blocks* (one per run of rows that share their chunks). Parsing checks every size, so that no
reader allocates memory on the word of a damaged store.

Every field that has a default, but for `chunk_bytes`, is new in format 2 and left out of format 1.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Annotated

from msgspec import Meta, Struct

from deltastore.storage import (
    DTYPE_NAMES,
    MAX_CHUNK_BYTES,
    MOST_CHUNKS_PER_OBJECT,
    Codec,
    Encoding,
    ceil_div,
    numpy_dtype,
)
from deltastore.store.format.records import MAX_MANIFEST_BYTES, Count
from deltastore.store.format.schema import DELETED, IDS, Column, Span, Table

MAX_HEADER_BYTES = 256 << 20

_Id = Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)]
_Positive = Annotated[int, Meta(ge=1, le=(1 << 63) - 1)]
_Stamp = tuple[Annotated[int, Meta(ge=4, le=MAX_CHUNK_BYTES + 64)], int]


_Bundle = Annotated[str, Meta(pattern=r"\A(\d{1,9}-\d{1,9})?\Z")]
_Chunks = Annotated[int, Meta(ge=0, le=MOST_CHUNKS_PER_OBJECT)]
_Offset = Annotated[int, Meta(ge=0, le=1 << 40)]


class Block(Struct, frozen=True, array_like=True, omit_defaults=True):
    """The chunks, one per array of the part, that hold the ids from `first` to `last`.

    `offsets` say where they are in their part's bundle.
    """

    first: _Id
    last: _Id
    stamps: list[_Stamp]
    offsets: list[_Offset] = []


class Part(Struct, frozen=True, omit_defaults=True):
    """Rows from one shard, sorted by id, as arrays that are chunked alike.

    `arrays` maps the arrays' names, sorted, to the span of the column in each, or to None for all.
    Without `ids`, the ids are consecutive. A part of tombstones has `deleted` and nothing else.
    The chunks are in a `bundle`, or `chunks_per_object` in each object, or else one in each.
    `erased` says, by block, how many rows have been taken out. A block may be left with none.
    """

    group: Annotated[str, Meta(pattern=r"\A(\d{1,19}_\d{1,19})?\Z")]
    rows: _Positive
    chunk_rows: _Positive
    arrays: dict[str, Span | None]
    blocks: list[Block]
    bundle: _Bundle = ""
    chunks_per_object: _Chunks = 0
    erased: dict[int, _Positive] = {}

    def rows_in(self, block: int) -> int:
        rows = min(self.chunk_rows, self.rows - block * self.chunk_rows)
        return rows - self.erased.get(block, 0) if self.erased else rows

    def is_consecutive(self, block: int) -> bool:
        """Whether the block's ids have no gap, so that nobody needs to fetch them."""
        return self.blocks[block].last + 1 - self.blocks[block].first == (self.rows_in(block) or 1)


class TableEntry(Struct, frozen=True):
    """`whole` says that the layer holds all of the table, so that older layers do not matter.

    Where the manifest has `indexes`, the parts are in those.
    """

    schema: Table
    whole: bool
    parts: list[Part]

    def __post_init__(self) -> None:
        for name, column in self.schema.columns.items():
            _check_column(name, column)
        _expect(0 <= (self.schema.rows or 0) < 1 << 63, "a table has an impossible size")
        for part in self.parts:
            check_part(self.schema, part)


class Pack(Struct, frozen=True, omit_defaults=True):
    """One rank's dense state: a byte array, and the stamp of the metadata that describes it.

    In a `bundle`, `offsets` are those of the header and then of the chunks. `inherits` maps each
    version that holds some of its entries' arrays to their bytes.
    """

    rank: Annotated[int, Meta(ge=0)]
    size: Annotated[int, Meta(ge=0)]
    chunk_rows: Annotated[int, Meta(ge=1, le=MAX_CHUNK_BYTES)]
    header: tuple[Annotated[int, Meta(ge=0, le=MAX_HEADER_BYTES)], int]
    stamps: list[_Stamp]
    bundle: _Bundle = ""
    offsets: list[_Offset] = []
    chunks_per_object: _Chunks = 0
    inherits: dict[int, Count] = {}

    def __post_init__(self) -> None:
        _expect(len(self.stamps) == ceil_div(self.size, self.chunk_rows), "a pack lacks chunks")
        _expect(len(self.offsets) == (1 + len(self.stamps) if self.bundle else 0), "bad offsets")

    @property
    def object_sizes(self) -> list[int]:
        return [size for size, _ in [self.header, *self.stamps]]


class RankIndex(Struct, frozen=True):
    """What one of several ranks has written to a layer."""

    parts: dict[str, list[Part]]
    packs: list[Pack]


class IndexRef(Struct, frozen=True, array_like=True):
    """`ranges` has, for each table with parts there, its place among the sorted names of all
    tables, and its lowest and highest id.
    """

    rank: Count
    size: Annotated[int, Meta(ge=0, le=MAX_MANIFEST_BYTES)]
    sha256: str
    has_pack: bool
    ranges: list[tuple[Count, _Id, _Id]]


class Manifest(Struct, frozen=True, omit_defaults=True):
    """`varying` names the dense entries that are not the same on all `ranks`.

    `chunk_bytes` is the writer's setting, for compactions to keep. Reading does not need it, and
    layers from release 0.1 do not have it. While an erasure replaces the objects in `moved`, they
    are read from beside their usual paths.
    """

    codec: Codec
    tables: dict[str, TableEntry]
    packs: list[Pack]
    ranks: _Positive
    varying: list[str]
    chunk_bytes: Annotated[int, Meta(ge=1, le=MAX_CHUNK_BYTES)] | None = None
    bundles: dict[_Bundle, tuple[_Offset, int]] = {}
    indexes: list[IndexRef] = []
    moved: set[str] = set()

    def __post_init__(self) -> None:
        for entry in () if self.indexes else self.tables.values():
            check_whole(entry, entry.parts)
        places = (table for index in self.indexes for table, _, _ in index.ranges)
        _expect(max(places, default=-1) < len(self.tables), "an index is of no table")

    @property
    def encoding(self) -> Encoding:
        """The settings that the layer was written with, as far as it shows them."""
        if self.chunk_bytes is not None:
            return Encoding(self.codec, self.chunk_bytes)
        # Only an array that was cut into several chunks tells: each is over half the setting.
        sizes = [pack.chunk_rows for pack in self.packs if len(pack.stamps) > 1]
        for entry in self.tables.values():
            for part in entry.parts:
                if len(part.blocks) > 1:
                    sizes.append(part.chunk_rows * widest_row(entry.schema, part.arrays))
        largest = max(sizes, default=Encoding.chunk_bytes)
        next_power_of_two = 1 << (largest - 1).bit_length()
        return Encoding(self.codec, min(next_power_of_two, MAX_CHUNK_BYTES))


def id_ranges_of(parts: Mapping[str, list[Part]], tables: list[str]) -> list[tuple[int, int, int]]:
    """The `ranges` of an `IndexRef`. `tables` are all of the layer's, sorted."""
    ranges = []
    for at, table in enumerate(tables):
        blocks = [b for p in parts.get(table, ()) for i, b in enumerate(p.blocks) if p.rows_in(i)]
        if table in parts:
            firsts, lasts = [b.first for b in blocks], [b.last for b in blocks]
            ranges.append((at, min(firsts, default=0), max(lasts, default=0)))
    return ranges


def row_sizes(schema: Table, arrays: Mapping[str, Span | None]) -> list[int]:
    """The bytes that a row takes in each of a part's arrays."""
    sizes = [8 for name in arrays if name in (IDS, DELETED)]
    for name in arrays.keys() & schema.columns.keys():
        column = schema.columns[name]
        sizes.append(Column(column.dtype, column.shape_within(arrays[name])).row_bytes)
    return sizes


def widest_row(schema: Table, arrays: Mapping[str, Span | None]) -> int:
    """At least that of an id."""
    return max([8, *row_sizes(schema, arrays)])


def written_rows(parts: Iterable[Part]) -> int:
    """A row that is split by columns counts once."""
    count = 0
    for part in parts:
        has_first_column = all(span is None or span[0] == 0 for span in part.arrays.values())
        if has_first_column and DELETED not in part.arrays:
            count += part.rows
    return count


def check_whole(entry: TableEntry, parts: Iterable[Part]) -> None:
    if entry.whole and not entry.schema.keyed:
        _expect(covers(entry.schema, parts), "a whole table lacks some rows")


def covers(schema: Table, parts: Iterable[Part]) -> bool:
    """Whether parts that do not overlap hold every value of a fixed table."""
    cells: Counter[str] = Counter()
    for part in parts:
        for name in part.arrays.keys() & schema.columns.keys():
            cells[name] += part.rows * math.prod(
                schema.columns[name].shape_within(part.arrays[name])
            )
    return schema.rows is not None and all(
        cells[name] == schema.rows * math.prod(column.shape)
        for name, column in schema.columns.items()
    )


@functools.lru_cache(maxsize=1024)
def _check_column(name: str, column: Column) -> None:
    _expect(name not in (IDS, DELETED), "a column has a reserved name")
    _expect(column.dtype in DTYPE_NAMES, "a column has an unknown dtype")
    _expect(len(column.shape) < 32 and min(column.shape, default=1) > 0, "bad shape")
    _expect(column.row_bytes <= MAX_CHUNK_BYTES, "a row is larger than 1 GiB")
    edges = column.splits
    _expect(edges[:1] in ((), (0,)) and list(edges) == sorted(set(edges)), "bad splits")
    if column.bits:
        known = column.bits in (4, 8) and len(edges) > 1
        _expect(known and column == Column.quantized(column.bits, edges), "bad bits")
    else:
        _expect(not edges or column.shape == (len(edges) - 1,), "bad splits")


def check_part(schema: Table, part: Part) -> None:
    _expect(len(part.blocks) == ceil_div(part.rows, part.chunk_rows), "a part lacks chunks")
    _expect(list(part.arrays) == sorted(part.arrays), "a part's arrays are out of order")
    if DELETED in part.arrays:
        _expect(schema.keyed and len(part.arrays) == 1, "tombstones are out of place")
    elif schema.keyed:
        _expect(part.arrays == dict.fromkeys([IDS, *schema.columns]), "keyed rows are not whole")
    for name, span in part.arrays.items():
        if name in (IDS, DELETED):
            _expect(part.chunk_rows * 8 <= MAX_CHUNK_BYTES, "a chunk is larger than 1 GiB")
            continue
        _expect(name in schema.columns, "an array belongs to no column")
        column = schema.columns[name]
        _expect(span is None or 0 <= span[0] < span[1] <= column.width, "bad span")
        size = math.prod(column.shape_within(span)) * numpy_dtype(column.dtype).itemsize
        _expect(part.chunk_rows * size <= MAX_CHUNK_BYTES, "a chunk is larger than 1 GiB")
    listed = IDS in part.arrays or DELETED in part.arrays
    previous = -(1 << 64) if schema.keyed else -1
    for index, block in enumerate(part.blocks):
        gaps = block.last + 1 - block.first - part.rows_in(index)
        _expect(len(block.stamps) == len(part.arrays), "a block lacks chunks")
        _expect(len(block.offsets) == (len(part.arrays) if part.bundle else 0), "bad offsets")
        _expect(part.rows_in(index) >= 0 and (schema.keyed or not part.erased), "bad erasure")
        if part.rows_in(index):
            _expect(previous < block.first and (gaps >= 0 if listed else gaps == 0), "bad id range")
            previous = block.last
    _expect(schema.rows is None or previous < schema.rows, "an id is outside its table")


def _expect(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
