"""Whole rows of FBGEMM's SSD TBE, wherever they are: L1 cache, scratch pad or backend.

Ids here are linear: a table's own ids plus the rows of the tables before it.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deltastore.devices import upload
from deltastore.storage import Array, Ids
from deltastore.store import common_ids, distinct

HEADER_BYTES = 16
"""A DRAM backend keeps this much before each row: the key, a timestamp and a counter."""

# DRAM_SSD is not here: its backend cannot read or write whole rows by id.
_ATTACH = {"SSD": "set_embedding_rocks_dp_wrapper", "DRAM": "set_dram_db_wrapper"}
_QUEUES = (
    "timesteps_prefetched",
    "ssd_prefetch_data",
    "ssd_scratch_pad_eviction_data",
    "ssd_location_update_data",
    "ssd_scratch_pads",
)


def _as_bytes(rows: Tensor) -> Array:
    return rows.detach().cpu().contiguous().view(torch.uint8).numpy()


class SsdRows:
    """Rows are bytes. Reads see the backend as it was at the first read after a `refresh`.

    The device must be idle, because FBGEMM fills scratch pads and evicts on streams of its own.
    """

    def __init__(self, tbe: Any) -> None:
        self.tbe = tbe
        self._dtype = tbe.weights_precision.as_dtype()
        self.row_bytes: int = tbe.cache_row_dim * self._dtype.itemsize
        self.header = HEADER_BYTES if tbe.backend_return_whole_row else 0
        self._snapshot: list[Any] = []
        self._emptied = False

    @staticmethod
    def supports(tbe: Any) -> bool:
        odd = getattr(tbe, "_enrichment_enabled", 0) or getattr(tbe, "load_ckpt_without_opt", 0)
        return tbe.backend_type.name in _ATTACH and not odd

    def refresh(self) -> None:
        self._snapshot, self._emptied = [], False

    def read_cached(self, ids: Ids) -> tuple[Array, Array]:
        """The rows of sorted ids that are in L1 or a scratch pad, and which those are."""
        on_device = upload(ids, self.tbe.lxu_cache_state.device)
        (fetched,), mask = self.tbe.fetch_from_l1_sp_w_row_ids(on_device)
        rows, found = _as_bytes(fetched), mask.cpu().numpy()
        # The fetch looks in the oldest scratch pad only, and a later one has the newer value.
        for pad_ids, pad in list(self._pads())[1:]:
            in_l1 = np.isin(pad_ids, self.tbe.lxu_cache_state.cpu().numpy())
            order = np.argsort(pad_ids)
            order = order[~in_l1[order]]
            if len(order):
                source, at, _ = common_ids(pad_ids[order], ids)
                rows[at], found[at] = pad[order[source]], True
        return rows, found

    def read_backend(self, ids: Ids) -> Array:
        """With their headers. What comes back for a row that was never written is made up."""
        handle = self._handle(self._open_snapshot())
        rows = _as_bytes(handle.get_weights_by_ids(torch.from_numpy(ids)))
        if self.header:  # Most of such a row is uninitialised memory, but its key is zero.
            rows[rows[:, :8].copy().view(np.int64)[:, 0] != ids] = 0
        return rows

    def keys(self, start: int, stop: int) -> Ids:
        """The ids in a range that have a row."""
        snapshot = self._open_snapshot()
        stored = self.tbe.ssd_db.get_keys_in_range_by_snapshot(start, stop, 0, snapshot)
        cached = [self.tbe.lxu_cache_state.cpu().numpy(), *(ids for ids, _ in self._pads())]
        ids = np.concatenate([part.reshape(-1) for part in (stored.numpy(), *cached)])
        return distinct(ids[(ids >= start) & (ids < stop)])

    def write(self, ids: Ids, rows: Array) -> None:
        """`rows` are whole, header included: a narrower row would wipe its optimizer state."""
        if not self._emptied:
            self._empty_caches()
        if self.header:  # The backend takes the key from the header, and ignores `ids`.
            rows[:, :8] = ids.view(np.uint8).reshape(-1, 8)
        values = torch.from_numpy(rows).view(self._dtype)
        if self.tbe.backend_type.name == "SSD":
            # A direct write would leave an older copy in L2, and resetting L2 frees it for good.
            self.tbe.ssd_db.wait_util_filling_work_done()  # It queues a copy of what it is given.
            self._set(torch.from_numpy(ids), values)
        else:
            self._handle(None).set_weights_and_ids(values, torch.from_numpy(ids))

    def _set(self, ids: Tensor, rows: Tensor) -> None:
        self.tbe.ssd_db.set(ids, rows, torch.tensor([len(ids)], device="cpu"))

    def _empty_caches(self) -> None:
        """Writes go around L1 and the scratch pads, so those may hold no older copy of a row."""
        tbe, state = self.tbe, self.tbe.lxu_cache_state.view(-1)
        pads = [
            (torch.from_numpy(i), torch.from_numpy(r).view(self._dtype)) for i, r in self._pads()
        ]
        in_l1 = (state[state >= 0].cpu(), tbe.lxu_cache_weights[state >= 0].cpu())
        for ids, rows in [*pads, in_l1]:  # `flush` does nothing in eval mode, and skips the pads.
            self._set(ids, rows)
        tbe.ssd_db.flush()
        state.fill_(-1)
        tbe.lxu_cache_locking_counter.zero_()
        for queue in _QUEUES:
            getattr(tbe, queue, []).clear()
        if tbe.prefetch_pipeline:
            tbe.scratch_pad_idx_queue = torch.classes.fbgemm.SSDScratchPadIndicesQueue(-1)
        self._emptied = True

    def _pads(self) -> Iterator[tuple[Ids, Array]]:
        """The rows that wait in scratch pads to be evicted, oldest pad first."""
        for rows, ids, count, _ in self.tbe.ssd_scratch_pad_eviction_data:
            ids = ids[: int(count)].numpy()
            yield ids[ids >= 0], _as_bytes(rows[: len(ids)])[ids >= 0]

    def _open_snapshot(self) -> Any:
        """None for a DRAM backend, which has no snapshots."""
        if not self._snapshot:
            backend = self.tbe.ssd_db
            backend.flush()  # Its L2 cache, and writes that are still queued.
            if self.tbe.backend_type.name == "SSD":
                self._snapshot = [backend.create_snapshot()]
            else:
                backend.wait_until_eviction_done()
                self._snapshot = [None]
        return self._snapshot[0]

    def _handle(self, snapshot: Any) -> Any:
        # Those of `split_embedding_weights` leave out the optimizer state, and scan all keys.
        handle = torch.classes.fbgemm.KVTensorWrapper(
            shape=[
                self.tbe.total_hash_size,
                (self.header + self.row_bytes) // self._dtype.itemsize,
            ],
            dtype=self._dtype,
            row_offset=0,
            snapshot_handle=snapshot,
        )
        getattr(handle, _ATTACH[self.tbe.backend_type.name])(self.tbe.ssd_db)
        return handle
