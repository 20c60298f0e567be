"""Logs what an SSD TBE touches, and captures updated rows before they leave its caches."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deltastore.storage import Array
from deltastore.tables.torchrec.lookups import Lookup, on_update
from deltastore.trackers import ChangeLog, Hook, listen

CAPTURE_BYTES = 256 << 20


class SsdCapture:
    """Keeps one `ChangeLog` per table of the TBE.

    Any access logs a row without a value. A lookup counts even with no backward, because it may
    create the row. After an update, the row is logged again with its value, if that can be fetched.
    """

    def __init__(self, tbe: Any) -> None:
        self._tbe = tbe
        self.starts = [0, *itertools.accumulate(rows for rows, _ in tbe.embedding_specs)]
        tables = len(tbe.embedding_specs)
        self.logs = [ChangeLog(CAPTURE_BYTES // tables) for _ in range(tables)]
        self._updating: list[Lookup] = []
        self._hook = Hook(self._before_eviction)
        tbe.register_backward_hook_before_eviction(self._hook)
        self._stops = [
            on_update(tbe, self._updating.append),
            listen(tbe, "_prefetch", self._after_prefetch),
            listen(tbe, "direct_write_embedding", self._after_write),
        ]

    def close(self) -> None:
        for stop in self._stops:
            stop()
        hooks = self._tbe.placeholder_autograd_tensor._backward_hooks  # FBGEMM gives no handle.
        for key in [key for key, hook in hooks.items() if hook is self._hook]:
            del hooks[key]

    def _after_prefetch(
        self,
        _: None,
        indices: Tensor,
        offsets: Tensor,
        weights: Any = None,
        vbe: Any = None,
        *_rest: Any,
    ) -> None:
        self._log(self._linear(Lookup(indices, offsets, vbe and vbe.B_offsets)))

    def _after_write(self, _: None, indices: Tensor, offsets: Tensor, weights: Tensor) -> None:
        self._log(self._linear(Lookup(indices, offsets)))

    def _before_eviction(self, _: Tensor) -> None:
        tbe, batch = self._tbe, self._tbe.current_iter_data
        lookups = self._updating or [Lookup(batch.indices, batch.offsets, batch.B_offsets)]
        ids = torch.cat([self._linear(lookup) for lookup in lookups]).unique()
        self._updating.clear()
        pads = tbe.ssd_scratch_pad_eviction_data
        if len(pads) != 1 + len(tbe.ssd_prefetch_data):
            # A forward had no backward. The fetch would read its scratch pad instead of this
            # batch's, and FBGEMM is about to write that one to the backend.
            self._log(ids)
            for _rows, evicted, count, _evict in pads[:1]:
                self._log(evicted[: int(count)].unique())
            return
        (rows,), found = tbe.fetch_from_l1_sp_w_row_ids(ids)
        self._log(ids[~found])
        self._log(ids[found], rows[found].cpu().view(torch.uint8).numpy())

    def _linear(self, lookup: Lookup) -> Tensor:
        ids: Tensor = lookup.linear(self._tbe.hash_size_cumsum[:-1])[lookup.indices >= 0].unique()
        return ids

    def _log(self, linear: Tensor, rows: Array | None = None) -> None:
        ids = linear.cpu().numpy()
        edges = np.searchsorted(ids, self.starts)
        for index, changes in enumerate(self.logs):
            own = slice(edges[index], edges[index + 1])
            changes.add(ids[own] - self.starts[index], None if rows is None else rows[own].copy())
