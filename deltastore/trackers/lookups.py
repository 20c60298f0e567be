"""Marks the rows that a fused table-batched embedding (TBE) updates during backward."""

import itertools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from deltastore.trackers.hook import Hook, listen


@dataclass(frozen=True)
class Lookup:
    """One batch of a TBE. `edges` are its features' first bags, if their batch sizes vary."""

    indices: Tensor
    offsets: Tensor
    edges: Tensor | None = None

    @staticmethod
    def of_call(args: Sequence[Any], kwargs: dict[str, Any]) -> "Lookup":
        given = dict(zip(("indices", "offsets"), args, strict=False)) | kwargs
        batches = given.get("batch_size_per_feature_per_rank") or next(
            (argument for argument in args if isinstance(argument, list)), None
        )
        edges = None
        if batches is not None:
            edges = torch.tensor([0, *itertools.accumulate(map(sum, batches))])
            edges = edges.pin_memory() if given["offsets"].is_cuda else edges
        return Lookup(given["indices"], given["offsets"], edges)

    def linear(self, feature_starts: Tensor) -> Tensor:
        """Adds to each id the start of its feature's table, without waiting for the device."""
        indices, offsets = self.indices, self.offsets
        if not indices.numel():
            return feature_starts[:0].clone()
        if self.edges is None:
            firsts = offsets[: -1 : (len(offsets) - 1) // len(feature_starts)]
        else:
            firsts = offsets[self.edges[:-1].to(offsets.device, non_blocking=True)]
        counts = torch.diff(firsts, append=firsts.new_full((1,), len(indices)))
        return feature_starts.repeat_interleave(counts, output_size=len(indices)).add_(indices)


def on_update(tbe: nn.Module, callback: Callable[[Lookup], None]) -> Callable[[], None]:
    """Calls back just before a batch's rows are updated. Returns the way to stop.

    The hook runs after forward, because the bounds check rewrites bad ids in place. It calls back
    in backward, because a save may come between the two.
    """

    def after_forward(_: Any, args: Sequence[Any], kwargs: dict[str, Any], output: Tensor) -> None:
        if output.requires_grad:
            lookup = Lookup.of_call(args, kwargs)
            output.register_hook(lambda _: callback(lookup))

    if "torch._dynamo" in sys.modules:  # Code compiled before now would skip the hook.
        sys.modules["torch._dynamo"].reset_code_caches()
    return tbe.register_forward_hook(Hook(after_forward), with_kwargs=True).remove


class LookupMarks:
    """One mask for all of a TBE's tables, on the TBE's device."""

    def __init__(self, tbe: Any, rows: Sequence[int]) -> None:
        device = tbe.hash_size_cumsum.device
        self._starts = [0, *itertools.accumulate(rows)]
        self._mask = torch.zeros(self._starts[-1], dtype=torch.bool, device=device)
        starts = [self._starts[table] for table in tbe.feature_table_map]
        self._feature_starts = torch.tensor(starts, device=device)
        self._stops = [
            on_update(tbe, lambda lookup: self._mark(lookup.linear(self._feature_starts))),
            listen(tbe, "reset_embedding_weight_momentum", self._after_reset),
        ]
        self._unseen = self._last_lookup(tbe)

    def mask(self, table: int) -> Tensor:
        return self._mask[self._starts[table] : self._starts[table + 1]]

    def unseen(self, table: int) -> Tensor:
        """The rows of the last forward before the hook existed. Its backward may be to come."""
        start, stop = self._starts[table : table + 2]
        return self._unseen[(self._unseen >= start) & (self._unseen < stop)] - start

    def close(self) -> None:
        for stop in self._stops:
            stop()

    def _mark(self, rows: Tensor) -> None:
        if len(self._mask):
            self._mask.index_fill_(0, rows.clamp_(0, len(self._mask) - 1), True)

    def _after_reset(
        self,
        _: None,
        pruned_indices: Tensor,
        pruned_indices_offsets: Tensor,
        logical_table_ids: Tensor,
        buffer_ids: Tensor,
    ) -> None:
        """The kernel takes "logical tables" to be features, whatever its caller meant."""
        offsets = pruned_indices_offsets.tolist()
        for feature, buffer in zip(logical_table_ids.tolist(), buffer_ids.tolist(), strict=True):
            ids = pruned_indices[offsets[buffer] : offsets[buffer + 1]].to(self._mask.device)
            self._mark(ids + self._feature_starts[feature])

    def _last_lookup(self, tbe: Any) -> Tensor:
        indices = getattr(tbe, "_indices", None)
        if indices is None or not all(
            t.untyped_storage().nbytes() for t in (indices, tbe._offsets)
        ):
            return self._feature_starts[:0]
        lookup = Lookup(indices, tbe._offsets, tbe._vbe_B_offsets)
        rows: Tensor = lookup.linear(self._feature_starts).unique()
        return rows
