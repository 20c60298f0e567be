"""What a table looks like."""

import math

from msgspec import Struct

from deltastore.storage.dtypes import numpy_dtype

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


class Table(Struct, frozen=True):
    """A fixed table has the ids `0..rows-1`. A keyed one has `rows=None`, and any ids."""

    rows: int | None
    columns: dict[str, Column]

    def __str__(self) -> str:
        columns = ", ".join(f"{name} {column}" for name, column in self.columns.items())
        return f"{'keyed' if self.keyed else f'{self.rows:,}'} rows of {columns}"

    @property
    def keyed(self) -> bool:
        return self.rows is None

    @property
    def row_bytes(self) -> int:
        return sum(column.row_bytes for column in self.columns.values())
