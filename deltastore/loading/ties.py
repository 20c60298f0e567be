"""Tells whether two names in a store have the same values, for a model that ties them."""

import math
from dataclasses import dataclass

import numpy as np

from deltastore.storage import Array, as_bytes
from deltastore.store.format import MODEL, WEIGHT
from deltastore.store.read import DenseState, Snapshot

_VALUES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class StoredTensor:
    """The weights of a `table`, or else the dense `entry`."""

    snapshot: Snapshot
    dense: DenseState
    table: str | None
    entry: str = ""

    @staticmethod
    def of(snapshot: Snapshot, dense: DenseState, key: str) -> "StoredTensor":
        if MODEL + key not in dense:
            return StoredTensor(snapshot, dense, key.removesuffix(WEIGHT).removesuffix("."))
        alias = dense.alias(MODEL + key)
        return StoredTensor(snapshot, dense, *((alias[0],) if alias else (None, MODEL + key)))

    @property
    def shape(self) -> tuple[int | None, ...] | None:
        if self.table is None:
            return self.dense.shape(self.entry)
        schema = self.snapshot.schema(self.table)
        return schema.rows, *schema.columns[WEIGHT].logical.shape

    def has_values_of(self, other: "StoredTensor") -> bool:
        if self == other or self.shape is None:
            return True
        if self.shape != other.shape:
            return False
        if self.table is None and other.table is None:
            return _same_bits(self.dense.tensor(self.entry), self.dense.tensor(other.entry))
        rows, *row = (size or 0 for size in self.shape)
        step = max(1, _VALUES_AT_ONCE // math.prod(row))
        windows = (range(start, min(start + step, rows)) for start in range(0, rows, step))
        return all(_same_bits(self._rows(ids, row), other._rows(ids, row)) for ids in windows)

    def _rows(self, ids: range, row: list[int]) -> Array:
        if self.table is None:
            return self.dense.region(self.entry, [ids.start, *[0] * len(row)], [len(ids), *row])
        return self.snapshot.read(self.table, ids, [WEIGHT]).columns[WEIGHT]


def _same_bits(one: Array, other: Array) -> bool:
    return np.array_equal(as_bytes(one), as_bytes(other))
