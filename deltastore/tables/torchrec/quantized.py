"""Tables in FBGEMM's inference TBE, which TorchRec's quantized modules use."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from deltastore.errors import UnsupportedError
from deltastore.storage import Array
from deltastore.store import Selection
from deltastore.store.format import WEIGHT, Column
from deltastore.tables.shard import Region, Shard, scatter
from deltastore.trackers import Tracker

_BITS = {"INT8": 8, "INT4": 4, "INT2": 2}
_FLOATS = {"FP16": torch.float16, "FP32": torch.float32}


@dataclass(frozen=True)
class QuantizedCache:
    """Inference never changes a cached row, so there is nothing to flush."""

    tbe: Any

    def flush(self) -> None:
        pass

    def drop(self) -> None:
        if self.tbe.lxu_cache_weights.numel():  # A scripted TBE has no `reset_cache_states`.
            self.tbe.lxu_cache_state.fill_(-1)
            self.tbe.lxu_state.fill_(0)


class QuantizedShard(Shard):
    """Only for writing. `parts` are the table's codes, and their scale and bias if it has those."""

    def __init__(self, region: Region, tbe: Any, index: int, parts: tuple[Any, ...]) -> None:
        super().__init__(region)
        self._tbe, self._index, self.cache = tbe, index, QuantizedCache(tbe)
        kind = tbe.embedding_specs[index][3].name
        self._bits = _BITS.get(kind, 0)
        self._codes, self._scales = parts[:2]
        remapped = tbe.index_remappings_array.numel() or tbe.index_remapping_hash_table.numel()
        remapped = remapped or region.span[1] > region.dim
        if remapped or (kind not in _FLOATS and not (self._bits and self._scales.shape[1] == 4)):
            raise UnsupportedError(
                f"Table {region.table!r} is pruned or padded, or has a layout of {kind} that "
                "deltastore does not know. Use int8, int4, int2, fp16 or fp32."
            )
        if not self._bits:
            self._codes = self._codes.view(_FLOATS[kind])

    def tensors(self) -> dict[str, Tensor]:
        return {WEIGHT: self._codes}

    def columns(self) -> dict[str, Column]:
        columns = super().columns()
        width = self.region.span[1] - self.region.span[0]
        return {WEIGHT: Column.quantized(self._bits, (0, width))} if self._bits else columns

    def rebuild_key(self) -> Hashable:
        return self._tbe, self._index

    def track(self, *, compare: bool) -> Tracker:
        raise UnsupportedError(f"Table {self.region.table!r} is quantized. Save the float model.")

    def view(self, ids: Selection) -> dict[str, Array] | None:
        return None if self._bits else super().view(ids)

    def write(self, ids: Selection, values: Mapping[str, Array]) -> None:
        if not self._bits:
            return super().write(ids, values)
        # The quantizer puts scale and bias last, and the TBE keeps them wherever it likes.
        scatter(self._codes, ids, values[WEIGHT][:, :-4])
        scatter(self._scales, ids, values[WEIGHT][:, -4:])

    def after_writes(self) -> None:
        """No tracker is ever on a quantized table."""
