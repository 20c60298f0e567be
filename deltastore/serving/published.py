"""A shard as followers need it: weights in the chosen precision, and identities."""

from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from deltastore.devices import Download
from deltastore.storage import Array
from deltastore.store import Selection
from deltastore.store.format import IDENTITIES, WEIGHT, Column
from deltastore.tables import Shard
from deltastore.trackers import Tracker

PRECISIONS = ("fp32", "fp16", "int8", "int4")
_PUBLISHED = (WEIGHT, IDENTITIES)


class PublishedShard(Shard):
    """Shows the saver only some columns of its `source`, so that it scans and saves no more."""

    def __init__(self, precision: str, source: Shard) -> None:
        super().__init__(source.region)
        self.source, self._precision = source, precision

    def tensors(self) -> dict[str, Tensor]:
        return {n: t for n, t in self.source.tensors().items() if n in _PUBLISHED}

    def columns(self) -> dict[str, Column]:
        return {n: c for n, c in self.source.columns().items() if n in _PUBLISHED}

    def as_stored(self, columns: dict[str, Column]) -> dict[str, Column]:
        columns = dict(columns)
        shape = columns[WEIGHT].shape
        if self._precision.startswith("int"):
            columns[WEIGHT] = Column.quantized(int(self._precision[3:]), (0, shape[0]))
        elif self._precision == "fp16":
            columns[WEIGHT] = Column("float16", shape)
        return columns

    def hooked_on(self, *, marks: bool) -> Hashable:
        return self.source.hooked_on(marks=marks)

    def track(self, *, marks: bool) -> Tracker:
        return self.source.track(marks=marks)

    def why_all_rows_move(self) -> str | None:
        return self.source.why_all_rows_move()

    def existing(self) -> Selection:
        return self.source.existing()

    def view(self, ids: Selection) -> dict[str, Array] | None:
        return None if self.source.view(ids) is None else super().view(ids)

    @property
    def device(self) -> torch.device:
        return self.source.device

    def start_read(self, ids: Selection, out: Mapping[str, Array], download: Download) -> None:
        self.source.start_read(ids, out, download)
