"""What a table looks like."""

import math
from typing import Annotated

from msgspec import Meta, Struct

from deltastore.storage.dtypes import numpy_dtype

IDENTITIES = "identities"

_Int64 = Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)]
Span = tuple[int, int]
"""A half-open range of the first axis of a column's values."""


class Column(Struct, frozen=True, omit_defaults=True):
    """`shape` is that of one row's value.

    Row-wise optimizer state of a table sharded by columns has one value per shard. `splits` then
    holds the shards' edges in the weight's columns.
    """

    dtype: str
    shape: tuple[int, ...]
    splits: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape) if self.shape else ''}"

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * numpy_dtype(self.dtype).itemsize

    def shape_within(self, span: Span | None) -> tuple[int, ...]:
        return self.shape if span is None else (span[1] - span[0], *self.shape[1:])


class Slots(Struct, frozen=True):
    """Says that a table's rows are slots, each holding the raw id in the column `identities`.

    The slots from `edges[b]` to `edges[b + 1]` are bucket `b`. A slot's raw id is
    `identity * scale + b * step`, unless its identity is `empty`. `input_size` is the range of raw
    ids by which the model finds their buckets.
    """

    edges: tuple[_Int64, ...]
    empty: _Int64
    input_size: int
    scale: _Int64 = 1
    step: _Int64 = 0

    def __str__(self) -> str:
        return f"buckets at {list(self.edges)[:9]} for input_hash_size {self.input_size}"


class Table(Struct, frozen=True, omit_defaults=True):
    """A fixed table has the ids `0..rows-1`. A keyed one has `rows=None`, and any ids."""

    rows: int | None
    columns: dict[str, Column]
    slots: Slots | None = None

    def __str__(self) -> str:
        columns = ", ".join(f"{name} {column}" for name, column in self.columns.items())
        return f"{'keyed' if self.keyed else f'{self.rows:,}'} rows of {columns}"

    @property
    def keyed(self) -> bool:
        return self.rows is None

    @property
    def row_bytes(self) -> int:
        return sum(column.row_bytes for column in self.columns.values())
