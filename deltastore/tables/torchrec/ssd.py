"""Tables in FBGEMM's SSD TBE: TorchRec's `key_value` kernel, and its virtual tables (KVZCH)."""

import functools
import time
import weakref
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deltastore.devices import Download, dtype_name
from deltastore.errors import UnsupportedError
from deltastore.storage import Array, Ids, as_bytes
from deltastore.store import Selection, as_ids
from deltastore.store.format import WEIGHT, Column
from deltastore.tables.shard import Region, Shard
from deltastore.tables.torchrec.ssd_capture import SsdCapture
from deltastore.tables.torchrec.ssd_rows import SsdRows
from deltastore.trackers import LogTracker, Tracker, listen

METADATA = "metadata"
_PIECE_BYTES = 32 << 20
# Each with its TBE and its table's index. A load may come from another object than they do.
_trackers = weakref.WeakKeyDictionary[Tracker, tuple[Any, int]]()


class SsdKernel:
    """One TBE, shared by the shards in it, and their `Cache`.

    `owner` is the TorchRec module around it, if any.
    """

    def __init__(self, tbe: Any, owner: Any) -> None:
        self.rows, self.owner = SsdRows(tbe), owner

    @functools.cached_property
    def capture(self) -> SsdCapture:
        return SsdCapture(self.rows.tbe)

    @property
    def is_tracked(self) -> bool:
        return "capture" in vars(self)

    def flush(self) -> None:
        """Reads look in L1 themselves. Writing it back would count as an access to each row."""
        if self.is_tracked:
            self.capture.log_lookups()
        self.rows.refresh()

    def release(self) -> None:
        """A snapshot keeps RocksDB from deleting what training overwrites."""
        self.rows.refresh()

    def drop(self) -> None:
        self.rows.refresh()  # The first write has emptied L1.


class SsdShard(Shard):
    """A row's bytes hold its weights, and its optimizer state too if that is offloaded."""

    self_changing = (METADATA,)

    def __init__(
        self, region: Region, kernel: SsdKernel, index: int, rewritten_by: str | None
    ) -> None:
        super().__init__(region)
        tbe = kernel.rows.tbe
        if rewritten_by or not SsdRows.supports(tbe):
            reason = (
                f"{rewritten_by} rewrites rows that were not looked up"
                if rewritten_by
                else "it uses a parameter server, the DRAM_SSD backend, enrichment or "
                "load_ckpt_without_opt"
            )
            raise UnsupportedError(
                f"SSD table {region.table!r} cannot be tracked, because {reason}."
            )
        self._kernel, self._rows, self._tbe, self._index = kernel, kernel.rows, tbe, index
        self.cache = kernel
        self._start = sum(rows for rows, _ in tbe.embedding_specs[:index])
        self._in_row = _row_layout(tbe, tbe.embedding_specs[index][1], self._rows.header)

    def tensors(self) -> dict[str, Tensor]:
        """Only the optimizer state that is not offloaded."""
        tbe = self._tbe
        if tbe.enable_optimizer_offloading:
            return {}
        state = tbe._split_optimizer_states_non_kv_zch()[self._index]
        tensors = dict(zip(tbe.optimizer.state_names(), state, strict=True))
        if hasattr(tbe, "row_counter_dev"):
            tensors["row_counter"] = tbe.row_counter_dev[self._start :][: len(state[0])]
        return tensors

    @property
    def device(self) -> torch.device:
        return torch.device(self._tbe.lxu_cache_state.device)

    def columns(self) -> dict[str, Column]:
        return {name: column for name, (_, column) in self._in_row.items()} | super().columns()

    def hooked_on(self, *, marks: bool) -> Hashable:
        return self._kernel, self._index

    def track(self, *, marks: bool) -> Tracker:
        """Its rows are not in memory, so it needs hooks in any case."""
        policy = self._tbe.kv_zch_params and self._tbe.kv_zch_params.eviction_policy
        evicts = bool(policy and policy.eviction_trigger_mode)
        capture = self._kernel.capture
        keys = self.existing if self.region.keyed else None
        changes = capture.logs[self._index]
        tracker = LogTracker(len(self.region.rows), changes, keys, evicts=evicts)
        tracker.on_close(capture.close)
        _trackers[tracker] = self._tbe, self._index
        if self._kernel.owner is not None:  # TorchRec purges the cache when it loads a state_dict.
            tracker.on_close(listen(self._kernel.owner, "purge", lambda _: tracker.mark()))
        return tracker

    def existing(self) -> Ids:
        ids = self._rows.keys(self._start, self._start + self._tbe.embedding_specs[self._index][0])
        if len(ids) and ids[-1] - self._start >= len(self.region.rows):
            raise UnsupportedError(
                f"Table {self.region.table!r} was given ids beyond its num_embeddings, which "
                "ranks would confuse with each other's. Hash the ids into range."
            )
        return ids - self._start

    def view(self, ids: Selection) -> None:
        return None

    def start_read(self, ids: Selection, out: Mapping[str, Array], download: Download) -> None:
        beside = {name: out[name] for name in out if name not in self._in_row}
        super().start_read(ids, beside, download)
        step = max(1, _PIECE_BYTES // self._rows.row_bytes)
        for start in range(0, len(ids), step):
            rows = self._whole_rows(as_ids(ids[start : start + step]))
            for name in out.keys() & self._in_row.keys():
                target = as_bytes(out[name][start : start + step]).reshape(len(rows), -1)
                target[:] = rows[:, self._in_row[name][0] :][:, : target.shape[1]]

    def write(self, ids: Selection, values: Mapping[str, Array]) -> None:
        super().write(ids, {name: values[name] for name in values if name not in self._in_row})
        if self._in_row.keys() <= values.keys() or self.region.keyed:
            rows = np.zeros((len(ids), self._rows.header + self._rows.row_bytes), np.uint8)
        else:
            rows = self._whole_rows(as_ids(ids))
        for name in values.keys() & self._in_row.keys():
            source = as_bytes(values[name]).reshape(len(ids), -1)
            rows[:, self._in_row[name][0] :][:, : source.shape[1]] = source
        if self._rows.header:  # A row with no timestamp would be evicted at once.
            stamps = rows.view(np.uint32)[:, 2]
            stamps[stamps == 0] = int(time.time())
        self._rows.write(as_ids(ids) + self._start, rows)

    def after_writes(self) -> None:
        super().after_writes()
        for tracker, (tbe, index) in list(_trackers.items()):
            if tbe is self._tbe and index == self._index:
                tracker.mark()

    def _whole_rows(self, ids: Ids) -> Array:
        linear, header = ids + self._start, self._rows.header
        cached, found = self._rows.read_cached(linear)
        if self._kernel.is_tracked:
            self._kernel.capture.logs[self._index].fill(ids, cached, found)
        if header:  # Only the backend has the headers. It is in memory, so asking is cheap.
            rows = self._rows.read_backend(linear)
            rows[found, header:] = cached[found]
            return rows
        if not found.all():
            cached[~found] = self._rows.read_backend(linear[~found])
        return cached


def _row_layout(tbe: Any, dim: int, header: int) -> dict[str, tuple[int, Column]]:
    """Each column in a whole row, with its first byte."""
    dtype = dtype_name(tbe.lxu_cache_weights)
    layout = {WEIGHT: (header, Column(dtype, (dim,)))}
    if tbe.enable_optimizer_offloading:
        optimizer, dtypes = tbe.optimizer, tbe.optimizer_state_dtypes
        offsets = optimizer.byte_offsets_along_row(dim, tbe.weights_precision, dtypes)
        for name, width in optimizer.state_size_table(dim).items():
            kind = dtype_name(torch.empty(0, dtype=optimizer._extract_dtype(dtypes, name)))
            layout[name] = (header + offsets[name][0], Column(kind, (dim,) if width > 1 else ()))
    if header:
        layout[METADATA] = (8, Column("uint32", (2,)))
    return layout
