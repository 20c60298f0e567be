"""What a table looks like: how many rows it has, and which columns of which types."""

import itertools
import math
from collections.abc import Mapping
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from deltastore.storage import Array, ceil_div, numpy_dtype

IDS = "ids"
DELETED = "deleted"
"""These two name a part's arrays of ids, so no column may be called so."""

WEIGHT = "weight"
IDENTITIES = "identities"
BOOKKEEPING = (IDENTITIES, "metadata", "runtime_meta", "counts", "last_access_iter")
"""The columns that say which raw id owns a row, and when to evict it."""

FUSED_STATE_KEYS = {
    "momentum1": "momentum1",
    "momentum2": "exp_avg_sq",
    "prev_iter": "prev_iter",
    "row_counter": "row_counter",
}
"""The columns that a fused optimizer may have, each with TorchRec's key for it."""

LOG_INDEX, LOG_VALUE = "/lookups", "value"
LOG_FIELDS = ("ids", "states", "raw_ids", "runtime_meta")
"""In a store of kind `tracker`, as `interop/lookup_log.py` describes."""

_Int64 = Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)]
Span = tuple[int, int]
"""A half-open range of the first axis of a column's values."""


class Column(Struct, frozen=True, omit_defaults=True):
    """`shape` is that of one row's value.

    Row-wise optimizer state of a table sharded by columns has one value per shard. `splits` then
    holds the shards' edges in the weight's columns. A column with `bits` holds quantized weights:
    for each pair of edges, packed codes and then a scale and a bias.
    """

    dtype: str
    shape: tuple[int, ...]
    splits: tuple[int, ...] = ()
    bits: int = 0

    @staticmethod
    def quantized(bits: int, edges: tuple[int, ...]) -> "Column":
        return Column("uint8", (byte_edges(bits, edges)[-1],), edges, bits)

    @property
    def logical(self) -> "Column":
        """What a reader gets."""
        return Column("float32", self.splits[-1:]) if self.bits else self

    def __str__(self) -> str:
        if self.bits:
            return f"int{self.bits}[{self.splits[-1]}] (lossy)"
        return f"{self.dtype}{list(self.shape) if self.shape else ''}"

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * numpy_dtype(self.dtype).itemsize

    @property
    def width(self) -> int:
        """The length of the axis that spans refer to. A single value has none, and gives 0."""
        return self.shape[0] if self.shape else 0

    def empty(self, rows: int) -> Array:
        """Uninitialised memory for that many rows."""
        return np.empty((rows, *self.shape), numpy_dtype(self.dtype))

    def shape_within(self, span: Span | None) -> tuple[int, ...]:
        return self.shape if span is None else (span[1] - span[0], *self.shape[1:])


def empty_rows(columns: Mapping[str, Column], rows: int) -> dict[str, Array]:
    return {name: column.empty(rows) for name, column in columns.items()}


def column_key(table: str, column: str) -> str:
    """As in a `state_dict`. A model that is itself a table has the empty name."""
    return f"{table}.{column}" if table else column


def weight_key(table: str) -> str:
    return column_key(table, WEIGHT)


def log_table(fqn: str, field: str, variant: int) -> str:
    return f"{fqn}/{field}" + (f"#{variant}" if variant else "")


def byte_edges(bits: int, edges: tuple[int, ...]) -> list[int]:
    """Where each column shard starts in a quantized row. Scale and bias take 4 bytes per shard."""
    sizes = [ceil_div((stop - start) * bits, 8) + 4 for start, stop in itertools.pairwise(edges)]
    return [0, *itertools.accumulate(sizes)]


class Slots(Struct, frozen=True):
    """Says that a table's rows are slots, each holding the raw id in the column `identities`.

    The slots from `edges[b]` to `edges[b + 1]` are bucket `b`. A slot's raw id is
    `identity * scale + b * step`, unless its identity is `empty`. `input_size` is the range of raw
    ids by which the model finds their buckets, where that is known.
    """

    edges: tuple[_Int64, ...]
    empty: _Int64
    input_size: int | None
    scale: _Int64 = 1
    step: _Int64 = 0

    def erased(self, dtype: str) -> int:
        """The identity of a slot whose raw id has been erased.

        MPZCH stops looking at an empty slot, so one in the middle would hide the ids behind it.
        """
        return int(np.iinfo(dtype).min) if self.empty == -1 else self.empty

    def fits(self, stored: "Slots") -> bool:
        """Whether raw ids would find the slots that they had. An import knows less than a save."""
        if stored.input_size is None:
            return stored.empty == self.empty and stored.edges in (self.edges, ())
        return stored == self

    def __str__(self) -> str:
        return f"buckets at {list(self.edges)[:9]} for input_hash_size {self.input_size}"


class Table(Struct, frozen=True, omit_defaults=True):
    """A fixed table has the ids `0..rows-1`. A keyed one has `rows=None`, and any ids."""

    rows: int | None
    columns: dict[str, Column]
    slots: Slots | None = None

    def __str__(self) -> str:
        columns = ", ".join(f"{name} {column}" for name, column in self.columns.items())
        rows = "keyed" if self.keyed else f"{self.rows:,}"
        return f"{rows} rows of {columns}"

    @property
    def keyed(self) -> bool:
        return self.rows is None

    @property
    def row_bytes(self) -> int:
        return sum(column.row_bytes for column in self.columns.values())
