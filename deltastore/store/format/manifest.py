"""A layer's manifest: which rows it holds, in which chunks, with which checksums.

A manifest lists tables, a table lists *parts* (one per shard that wrote rows), and a part lists
*blocks* (one per run of rows that share their chunks). Parsing checks every size, so that no
reader allocates memory on the word of a damaged store.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Annotated

from msgspec import Meta, Struct

from deltastore.storage import (
    DTYPE_NAMES,
    MAX_CHUNK_BYTES,
    Codec,
    Encoding,
    ZarrArray,
    ceil_div,
    group_metadata,
    numpy_dtype,
    path_segment,
)
from deltastore.store.format.schema import DELETED, IDS, Column, Span, Table

DENSE = "@dense"
MAX_HEADER_BYTES = 256 << 20

_Id = Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)]
_Positive = Annotated[int, Meta(ge=1, le=(1 << 63) - 1)]
_Stamp = tuple[Annotated[int, Meta(ge=4, le=MAX_CHUNK_BYTES + 64)], int]


class Block(Struct, frozen=True, array_like=True):
    """The chunks, one per array of the part, that hold the ids from `first` to `last`."""

    first: _Id
    last: _Id
    stamps: list[_Stamp]


class Part(Struct, frozen=True):
    """Rows from one shard, sorted by id, as arrays that are chunked alike.

    `arrays` maps the arrays' names, sorted, to the span of the column in each, or to None for all.
    Without `ids`, the ids are consecutive. A part of tombstones has `deleted` and nothing else.
    """

    group: Annotated[str, Meta(pattern=r"\A(\d{1,19}_\d{1,19})?\Z")]
    rows: _Positive
    chunk_rows: _Positive
    arrays: dict[str, Span | None]
    blocks: list[Block]

    def rows_in(self, block: int) -> int:
        return min(self.chunk_rows, self.rows - block * self.chunk_rows)

    def is_consecutive(self, block: int) -> bool:
        """Whether the block's ids have no gap, so that nobody needs to fetch them."""
        return self.blocks[block].last + 1 - self.blocks[block].first == self.rows_in(block)

    def stamp(self, block: int, array: str) -> tuple[int, int]:
        return self.blocks[block].stamps[list(self.arrays).index(array)]


class TableEntry(Struct, frozen=True):
    """`whole` says that the parts hold all of the table, so that older layers do not matter."""

    schema: Table
    whole: bool
    parts: list[Part]

    def __post_init__(self) -> None:
        for name, column in self.schema.columns.items():
            _check_column(name, column)
        _expect(0 <= (self.schema.rows or 0) < 1 << 63, "a table has an impossible size")
        for part in self.parts:
            _check_part(self.schema, part)
        if self.whole and not self.schema.keyed:
            _expect(covers(self.schema, self.parts), "a whole table lacks some rows")

    @property
    def rows(self) -> int:
        """How many rows were written. A row that is split by columns counts once."""
        count = 0
        for part in self.parts:
            has_first_column = all(span is None or span[0] == 0 for span in part.arrays.values())
            if has_first_column and DELETED not in part.arrays:
                count += part.rows
        return count


class Pack(Struct, frozen=True):
    """One rank's dense state: a byte array, and the stamp of the metadata that describes it."""

    rank: Annotated[int, Meta(ge=0)]
    size: Annotated[int, Meta(ge=0)]
    chunk_rows: Annotated[int, Meta(ge=1, le=MAX_CHUNK_BYTES)]
    header: tuple[Annotated[int, Meta(ge=0, le=MAX_HEADER_BYTES)], int]
    stamps: list[_Stamp]

    def __post_init__(self) -> None:
        _expect(len(self.stamps) == ceil_div(self.size, self.chunk_rows), "a pack lacks chunks")

    @property
    def object_sizes(self) -> list[int]:
        return [size for size, _ in [self.header, *self.stamps]]

    def array(self, layer: str, codec: Codec) -> ZarrArray:
        path = f"{layer}/{DENSE}/{self.rank}"
        return ZarrArray(path, "uint8", (self.size,), self.chunk_rows, codec)


class Manifest(Struct, frozen=True):
    """`varying` names the dense entries that are not the same on all `ranks`.

    `chunk_bytes` is the writer's setting, for compactions to keep. Reading does not need it, and
    layers from release 0.1 do not have it.
    """

    codec: Codec
    tables: dict[str, TableEntry]
    packs: list[Pack]
    ranks: _Positive
    varying: list[str]
    chunk_bytes: Annotated[int, Meta(ge=1, le=MAX_CHUNK_BYTES)] | None = None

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


def widest_row(schema: Table, arrays: Mapping[str, Span | None]) -> int:
    """The most bytes that a row takes in any of a part's arrays. An id takes 8."""
    sizes = [8]
    for name in arrays.keys() & schema.columns.keys():
        column = schema.columns[name]
        sizes.append(Column(column.dtype, column.shape_within(arrays[name])).row_bytes)
    return max(sizes)


def group_path(layer: str, table: str, group: str = "") -> str:
    return f"{layer}/{path_segment(table)}" + (f"/{group}" if group else "")


def part_array(
    layer: str, codec: Codec, table: str, schema: Table, part: Part, name: str
) -> ZarrArray:
    path = f"{group_path(layer, table, part.group)}/{path_segment(name)}"
    if name in (IDS, DELETED):
        return ZarrArray(path, "int64", (part.rows,), part.chunk_rows, codec)
    column = schema.columns[name]
    shape = (part.rows, *column.shape_within(part.arrays[name]))
    return ZarrArray(path, column.dtype, shape, part.chunk_rows, codec)


def part_documents(
    layer: str, codec: Codec, table: str, schema: Table, part: Part
) -> dict[str, bytes]:
    """The Zarr metadata of a part, by path. It follows from the index, so reads never fetch it."""
    arrays = [part_array(layer, codec, table, schema, part, name) for name in part.arrays]
    documents = {array.metadata_path: array.metadata() for array in arrays}
    return documents | {f"{group_path(layer, table, part.group)}/zarr.json": group_metadata()}


def group_documents(layer: str, manifest: Manifest) -> dict[str, bytes]:
    """The Zarr metadata of the groups that hold shards, which belong to no single rank."""
    sharded = [name for name, entry in manifest.tables.items() if any(p.group for p in entry.parts)]
    return {f"{group_path(layer, name)}/zarr.json": group_metadata() for name in sharded}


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


def _check_part(schema: Table, part: Part) -> None:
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
        _expect(previous < block.first and (gaps >= 0 if listed else gaps == 0), "bad id range")
        _expect(len(block.stamps) == len(part.arrays), "a block lacks chunks")
        previous = block.last
    _expect(schema.rows is None or previous < schema.rows, "an id is outside its table")


def _expect(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
