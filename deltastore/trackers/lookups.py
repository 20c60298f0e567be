"""Marks the rows that a fused table-batched embedding (TBE) updates during backward."""

import itertools
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from deltastore.trackers.hook import Hook


class LookupMarks:
    """One mask for all of a TBE's tables, set without waiting for the device.

    The hook runs after forward, because the bounds check rewrites bad ids in place. It marks in
    backward, because a save may come between the two.
    """

    def __init__(self, tbe: nn.Module, rows: Sequence[int], device: torch.device) -> None:
        self._starts = [0, *itertools.accumulate(rows)]
        self._mask = torch.zeros(self._starts[-1], dtype=torch.bool, device=device)
        tables: Any = tbe.feature_table_map
        self._feature_starts = torch.tensor([self._starts[t] for t in tables], device=device)
        self._handle = tbe.register_forward_hook(Hook(self._after_forward), with_kwargs=True)
        self._unseen = self._last_lookup(tbe)
        if "torch._dynamo" in sys.modules:  # Code compiled before now would skip the hook.
            sys.modules["torch._dynamo"].reset_code_caches()

    def mask(self, table: int) -> Tensor:
        return self._mask[self._starts[table] : self._starts[table + 1]]

    def unseen(self, table: int) -> Tensor:
        """The rows of the last forward before the hook existed. Its backward may be to come."""
        start, stop = self._starts[table : table + 2]
        return self._unseen[(self._unseen >= start) & (self._unseen < stop)] - start

    def close(self) -> None:
        self._handle.remove()

    def _after_forward(
        self, _: nn.Module, args: Sequence[Any], kwargs: dict[str, Any], output: Tensor
    ) -> None:
        if not output.requires_grad:
            return
        names = ("indices", "offsets", "weights", "grads", "batch_size_per_feature_per_rank")
        given = dict(zip(names, args, strict=False)) | kwargs
        batches = given.get("batch_size_per_feature_per_rank")
        edges = None
        if batches is not None:
            edges = torch.tensor([0, *itertools.accumulate(map(sum, batches))])
            edges = edges.pin_memory() if given["offsets"].is_cuda else edges

        def mark(_: Tensor) -> None:
            self._mask.index_fill_(0, self._rows(given["indices"], given["offsets"], edges), True)

        output.register_hook(mark)

    def _rows(self, indices: Tensor, offsets: Tensor, edges: Tensor | None) -> Tensor:
        """Positions in the mask. `edges` are the features' first bags, if batch sizes vary."""
        if not indices.numel() or not len(self._mask):
            return indices[:0].long()
        if edges is None:
            firsts = offsets[: -1 : (len(offsets) - 1) // len(self._feature_starts)]
        else:
            firsts = offsets[edges[:-1].to(offsets.device, non_blocking=True)]
        counts = torch.diff(firsts, append=firsts.new_full((1,), len(indices)))
        starts = self._feature_starts.repeat_interleave(counts, output_size=len(indices))
        return starts.add_(indices).clamp_(0, len(self._mask) - 1)

    def _last_lookup(self, tbe: Any) -> Tensor:
        indices = getattr(tbe, "_indices", None)
        if indices is None or not all(
            tensor.untyped_storage().nbytes() for tensor in (indices, tbe._offsets)
        ):
            return self._feature_starts[:0]
        rows: Tensor = self._rows(indices, tbe._offsets, tbe._vbe_B_offsets).unique()
        return rows
