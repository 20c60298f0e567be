"""A shard as followers need it: weights in the chosen precision, and identities."""

from collections.abc import Hashable, Mapping

from torch import Tensor

from deltastore.loading.rows import WINDOW_BYTES, empty_rows
from deltastore.storage.dtypes import Array
from deltastore.store.format.quantization import encode_as
from deltastore.store.format.schema import IDENTITIES, WEIGHT, Column
from deltastore.store.selection import Selection
from deltastore.tables.shard import Shard
from deltastore.trackers.tracker import Tracker

PRECISIONS = ("fp32", "fp16", "int8", "int4")


class PublishedShard(Shard):
    def __init__(self, precision: str, source: Shard) -> None:
        super().__init__(source.region)
        self.source = source
        self._own = {n: c for n, c in source.columns().items() if n in (WEIGHT, IDENTITIES)}
        weight = self._own[WEIGHT]
        if precision.startswith("int"):
            weight = Column.quantized(int(precision[3:]), (0, weight.shape[0]))
        elif precision == "fp16":
            weight = Column("float16", weight.shape)
        self._columns = {**self._own, WEIGHT: weight}

    def tensors(self) -> dict[str, Tensor]:
        return self.source.tensors()

    def identity(self) -> Hashable:
        return self.source.identity()

    def track(self) -> Tracker:
        return self.source.track()

    def columns(self) -> dict[str, Column]:
        return self._columns

    def existing(self) -> Selection:
        return self.source.existing()

    def view(self, ids: Selection) -> dict[str, Array] | None:
        live = self.source.view(ids) if self._own == self._columns else None
        return live and {name: live[name] for name in self._columns}

    def read(self, ids: Selection, out: Mapping[str, Array]) -> None:
        if self._own == self._columns or WEIGHT not in out:
            return self.source.read(ids, out)
        self.source.read(ids, {name: array for name, array in out.items() if name != WEIGHT})
        step = max(1, WINDOW_BYTES // self._own[WEIGHT].row_bytes)
        for start in range(0, len(ids), step):
            some = ids[start : start + step]
            self.source.read(some, exact := empty_rows({WEIGHT: self._own[WEIGHT]}, len(some)))
            out[WEIGHT][start : start + step] = encode_as(exact[WEIGHT], self._columns[WEIGHT])
