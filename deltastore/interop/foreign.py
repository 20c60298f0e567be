"""Another tool's checkpoint: tensors under nested keys, read a range of rows at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from deltastore.storage import Array

Path = tuple[str, ...]


@dataclass(frozen=True)
class Source:
    """`read(start, stop)` returns those rows, or a scalar itself. Ranges come in rising order."""

    dtype: str
    shape: tuple[int, ...]
    read: Callable[[int, int], Array]

    @staticmethod
    def of(array: Array) -> "Source":
        return Source(
            array.dtype.name, array.shape, lambda a, b: array[a:b] if array.ndim else array
        )

    def whole(self) -> Array:
        return self.read(0, self.shape[0] if self.shape else 1)


@dataclass(frozen=True)
class Foreign:
    """`tables` and `step` are given where the format records them."""

    tensors: Mapping[Path, Source]
    tables: list[str] | None = None
    step: Any = None
    ignored: list[Path] = field(default_factory=list)
