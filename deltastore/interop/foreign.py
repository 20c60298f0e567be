"""Another tool's checkpoint: tensors under nested keys, read a range of rows at a time."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from deltastore.storage import Array, numpy_dtype
from deltastore.store.format import Encoded
from deltastore.store.read import Snapshot

Path = tuple[str, ...]

EXTRA_STATE = "_extra_state"
STEP_KEYS = ("step", "global_step")


@dataclass(frozen=True)
class Source:
    """A tensor that is not in memory yet.

    `pieces` gives a range of its rows in consecutive runs. A scalar is its own one row. Some files
    can only be read in rising order.
    """

    dtype: str
    shape: tuple[int, ...]
    pieces: Callable[[range], Iterable[Array]]

    @staticmethod
    def reading(dtype: str, shape: tuple[int, ...], read: Callable[[int, int], Array]) -> "Source":
        """For a `read(start, stop)` that returns those rows as one piece."""
        return Source(dtype, shape, lambda rows: [read(rows.start, rows.stop)])

    @staticmethod
    def of(array: Array) -> "Source":
        return Source.reading(
            array.dtype.name, array.shape, lambda a, b: array[a:b] if array.ndim else array
        )

    @property
    def rows(self) -> range:
        return range(self.shape[0] if self.shape else 1)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * numpy_dtype(self.dtype).itemsize

    def read(self, rows: range) -> Array:
        shape = (len(rows), *self.shape[1:]) if self.shape else ()
        out, at = np.empty(shape, numpy_dtype(self.dtype)), 0
        for piece in self.pieces(rows):
            if piece.size == out.size:
                return piece.reshape(shape)
            out.reshape(-1)[at : at + piece.size] = piece.reshape(-1)
            at += piece.size
        return out

    def whole(self) -> Array:
        return self.read(self.rows)


class Contents(msgspec.Struct, frozen=True):
    """What our own exports say of themselves. `keyed` tables have their keys as `<table>.ids`."""

    step: int
    tables: list[str]
    keyed: list[str]

    @staticmethod
    def of(snapshot: Snapshot) -> "Contents":
        tables, from_model = snapshot.tables, snapshot.has_dense_state
        keyed = [name for name, table in tables.items() if table.keyed and not from_model]
        return Contents(snapshot.record.step, list(tables), keyed)

    @staticmethod
    def parse(text: Any) -> "Contents | None":
        try:
            return msgspec.json.decode(text, type=Contents)
        except (TypeError, msgspec.DecodeError):
            return None

    def __str__(self) -> str:
        return msgspec.json.encode(self).decode()


@dataclass(frozen=True)
class Foreign:
    """All that a checkpoint holds.

    Attributes:
        values: What would be a model's state if it lay among its weights, and is no plain tensor.
            Each encodes itself, or raises an error that names it.
        ignored: The other values.
        step: Whatever the checkpoint calls its step. It need not be a number.
    """

    tensors: Mapping[Path, Source]
    values: Mapping[Path, Callable[[], Encoded]] = field(default_factory=dict)
    ignored: list[Path] = field(default_factory=list)
    step: Any = None
    contents: Contents | None = None
