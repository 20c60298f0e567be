"""A shard as followers need it: weights in the chosen precision, and identities."""

from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from deltastore.devices import Download
from deltastore.storage import Array
from deltastore.store import Selection
from deltastore.store.format import IDENTITIES, WEIGHT, Column, encode_as
from deltastore.tables import Shard
from deltastore.trackers import Tracker

PRECISIONS = ("fp32", "fp16", "int8", "int4")
_WINDOW_BYTES = 64 << 20


class PublishedShard(Shard):
    """Shows the saver only some columns of its `source`, and converts weights as they are read."""

    def __init__(self, precision: str, source: Shard) -> None:
        super().__init__(source.region)
        self.source, self.per_replica = source, source.per_replica
        self._own = {n: c for n, c in source.columns().items() if n in (WEIGHT, IDENTITIES)}
        weight = self._own[WEIGHT]
        if precision.startswith("int"):
            weight = Column.quantized(int(precision[3:]), (0, weight.shape[0]))
        elif precision == "fp16":
            weight = Column("float16", weight.shape)
        self._columns = {**self._own, WEIGHT: weight}

    def tensors(self) -> dict[str, Tensor]:
        return self.source.tensors()

    def rebuild_key(self) -> Hashable:
        return self.source.rebuild_key()

    def track(self, *, compare: bool) -> Tracker:
        return self.source.track(compare=compare)

    def why_all_rows_move(self) -> str | None:
        return self.source.why_all_rows_move()

    def columns(self) -> dict[str, Column]:
        return self._columns

    def existing(self) -> Selection:
        return self.source.existing()

    def view(self, ids: Selection) -> dict[str, Array] | None:
        live = self.source.view(ids) if self._own == self._columns else None
        return None if live is None else {name: live[name] for name in self._columns}

    @property
    def device(self) -> torch.device:
        return self.source.device

    def start_read(self, ids: Selection, out: Mapping[str, Array], download: Download) -> None:
        if self._own == self._columns or WEIGHT not in out:
            return self.source.start_read(ids, out, download)
        others = {name: array for name, array in out.items() if name != WEIGHT}
        self.source.start_read(ids, others, download)
        step = max(1, _WINDOW_BYTES // self._own[WEIGHT].row_bytes)
        for start in range(0, len(ids), step):
            some = ids[start : start + step]
            exact = self._own[WEIGHT].empty(len(some))
            self.source.read(some, {WEIGHT: exact})
            out[WEIGHT][start : start + step] = encode_as(exact, self._columns[WEIGHT])
