"""Logs what an SSD TBE touches, and captures updated rows before they leave its caches."""

import itertools
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deltastore.devices import Download, queue_behind, upload
from deltastore.storage import Array, Ids
from deltastore.store import distinct
from deltastore.tables.torchrec.lookups import Lookup, on_update
from deltastore.trackers import ChangeLog, Hook, listen

CAPTURE_BYTES = 256 << 20


class SsdCapture:
    """Keeps one `ChangeLog` per table of the TBE.

    Any access logs a row without a value. A lookup counts even with no backward, because it may
    create the row. After an update, the row is logged again with its value, if that can be fetched.
    The host waits for the device twice per backward, and never in a forward.
    """

    def __init__(self, tbe: Any) -> None:
        self._tbe = tbe
        self.starts = [0, *itertools.accumulate(rows for rows, _ in tbe.embedding_specs)]
        tables = len(tbe.embedding_specs)
        self.logs = [ChangeLog(CAPTURE_BYTES // tables) for _ in range(tables)]
        self._updating: list[Lookup] = []
        self._on_their_way: deque[tuple[Download, Tensor]] = deque()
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

    def log_lookups(self, *, wait: bool = True) -> None:
        """Logs the ids that were sent to the host, in order. Without `wait`, those that came."""
        while self._on_their_way and (wait or self._on_their_way[0][0].is_done()):
            download, ids = self._on_their_way[0]
            download.wait()
            self._log(_distinct(ids.numpy()))
            self._on_their_way.popleft()

    def _after_prefetch(
        self,
        _: None,
        indices: Tensor,
        offsets: Tensor,
        weights: Any = None,
        vbe: Any = None,
        *_rest: Any,
    ) -> None:
        if not self._tbe.training or self._tbe._embedding_cache_mode:
            for changes in self.logs:  # The rows that such a lookup makes never reach the backend.
                changes.doubts += 1
        self._send(Lookup(indices, offsets, vbe and vbe.B_offsets))

    def _after_write(self, _: None, indices: Tensor, offsets: Tensor, weights: Tensor) -> None:
        self._send(Lookup(indices, offsets))

    def _send(self, lookup: Lookup) -> None:
        """Starts a batch's ids on their way to the host."""
        download = Download()
        linear = lookup.linear(self._tbe.hash_size_cumsum[:-1])
        ids = download.add(linear.masked_fill_(lookup.indices < 0, -1).sort().values)
        download.end()
        self._on_their_way.append((download, ids))
        self.log_lookups(wait=False)

    def _before_eviction(self, _: Tensor) -> None:
        tbe, batch = self._tbe, self._tbe.current_iter_data
        for lookup in self._updating or [Lookup(batch.indices, batch.offsets, batch.B_offsets)]:
            self._send(lookup)
        self._updating.clear()
        if not tbe.lxu_cache_state.is_cpu:  # That stream brings a pad's ids to the host.
            queue_behind(tbe.ssd_eviction_stream, tbe.lxu_cache_state.device)
        lines = batch.lxu_cache_locations.unique().long()  # The first wait.
        self.log_lookups()
        pads = tbe.ssd_scratch_pad_eviction_data
        if len(pads) == 1 + len(tbe.ssd_prefetch_data):
            self._log_values(lines, pads[0])
        elif pads:
            # A forward had no backward, so the oldest pad is not this batch's. FBGEMM is about to
            # write it to the backend all the same.
            _rows, ids, count, _evict = pads[0]
            self._log(distinct(ids[: int(count)].numpy()))

    def _log_values(self, lines: Tensor, pad: tuple[Tensor, Tensor, Tensor, bool]) -> None:
        """Of those lines of L1, and of a scratch pad. A line or an id of -1 stands for none."""
        tbe, download = self._tbe, Download()
        pad_rows, pad_ids, count, _ = pad
        ids = pad_ids[: int(count)].numpy()
        used = np.flatnonzero(ids >= 0)
        in_pad = download.add(pad_rows.index_select(0, upload(used, pad_rows.device)))
        keys = download.add(tbe.lxu_cache_state.view(-1)[lines].masked_fill_(lines < 0, -1))
        in_l1 = download.add(tbe.lxu_cache_weights[lines])
        download.wait()  # The second.
        for linear, rows in ((ids[used], in_pad), (keys.numpy(), in_l1)):
            order = np.argsort(linear)
            self._log(linear[order], rows.detach().view(torch.uint8).numpy()[order])

    def _log(self, ids: Ids, rows: Array | None = None) -> None:
        """`ids` are linear and sorted. Negative ones are left out."""
        edges = np.searchsorted(ids, self.starts)
        for index, changes in enumerate(self.logs):
            own = slice(edges[index], edges[index + 1])
            changes.add(ids[own] - self.starts[index], None if rows is None else rows[own].copy())


def _distinct(sorted_ids: Ids) -> Ids:
    return sorted_ids[np.flatnonzero(np.diff(sorted_ids, prepend=-1))]
