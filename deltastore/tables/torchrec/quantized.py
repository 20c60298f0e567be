"""Tables in FBGEMM's inference TBE, which TorchRec's quantized modules use."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deltastore.devices import Download, to_numpy
from deltastore.errors import UnsupportedError
from deltastore.storage import Array
from deltastore.store import Selection, as_ids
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

    def release(self) -> None:
        pass

    def drop(self) -> None:
        if self.tbe.lxu_cache_weights.numel():  # A scripted TBE has no `reset_cache_states`.
            self.tbe.lxu_cache_state.fill_(-1)
            self.tbe.lxu_state.fill_(0)


def _remapping(tbe: Any, index: int) -> Array | None:
    """For a table that has lost some rows to pruning: each id's row, or -1."""
    if not tbe.index_remappings_array.numel():
        return None
    start, stop = tbe.index_remappings_array_offsets[index : index + 2].tolist()
    return tbe.index_remappings_array[start:stop].cpu().numpy() if start < stop else None


class QuantizedShard(Shard):
    """It cannot be saved. `parts` are the table's codes, and any scales and biases."""

    def __init__(self, region: Region, tbe: Any, index: int, parts: tuple[Any, ...]) -> None:
        self._row_of = _remapping(tbe, index)
        if len(region.rows) == region.table_rows:  # Pruning leaves the config's size as it was.
            rows = len(parts[0] if self._row_of is None else self._row_of)
            region = region._replace(table_rows=rows, rows=range(rows))
        super().__init__(region)
        self.cache = QuantizedCache(tbe)
        kind = tbe.embedding_specs[index][3].name
        self._bits = _BITS.get(kind, 0)
        self._codes, self._scales = parts[:2]
        hashed_on_cpu = getattr(tbe, "index_remapping_hash_table_cpu", None) is not None
        if hashed_on_cpu or tbe.index_remapping_hash_table.numel():
            raise UnsupportedError(
                f"Table {region.table!r} is pruned through a hash table, which does not say how "
                "many ids the table had. Pass use_array_for_index_remapping=True."
            )
        known = kind in _FLOATS or (self._bits and self._scales.shape[1] == 4)
        if not known or region.span[1] > region.dim:
            raise UnsupportedError(
                f"Table {region.table!r} is padded, or has a layout of {kind} that deltastore "
                "does not know. Use int8, int4, int2, fp16 or fp32."
            )
        if not self._bits:
            self._codes = self._codes.view(_FLOATS[kind])

    def tensors(self) -> dict[str, Tensor]:
        return {WEIGHT: self._codes}

    def columns(self) -> dict[str, Column]:
        columns = super().columns()
        width = self.region.span[1] - self.region.span[0]
        return {WEIGHT: Column.quantized(self._bits, (0, width))} if self._bits else columns

    def track(self, *, marks: bool) -> Tracker:
        raise UnsupportedError(f"Table {self.region.table!r} is quantized. Save the float model.")

    def view(self, ids: Selection) -> dict[str, Array] | None:
        return None if self._bits or self._row_of is not None else super().view(ids)

    def start_read(self, ids: Selection, out: Mapping[str, Array], download: Download) -> None:
        """An id that pruning has dropped reads as row 0."""
        if self._row_of is not None:
            ids = np.maximum(self._row_of[as_ids(ids)], 0).astype(np.int64)
        at = torch.from_numpy(as_ids(ids)).to(self._codes.device)
        parts = [self._codes, self._scales] if self._bits else [self._codes]
        out[WEIGHT][:] = to_numpy(torch.cat([part.index_select(0, at) for part in parts], 1).cpu())

    def owned(self, ids: Selection) -> Selection:
        return ids if self._row_of is None else as_ids(ids)[self._row_of[as_ids(ids)] >= 0]

    def write(self, ids: Selection, values: Mapping[str, Array]) -> None:
        if self._row_of is not None:
            rows = self._row_of[as_ids(ids)].astype(np.int64)
            ids, values = rows[rows >= 0], {WEIGHT: values[WEIGHT][rows >= 0]}
        if not self._bits:
            return super().write(ids, values)
        # The quantizer puts scale and bias last, and the TBE keeps them wherever it likes.
        scatter(self._codes, ids, values[WEIGHT][:, :-4])
        scatter(self._scales, ids, values[WEIGHT][:, -4:])

    def after_writes(self) -> None:
        """Autograd never sees a quantized table."""
