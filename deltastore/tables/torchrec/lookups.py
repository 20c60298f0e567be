"""Marks the rows that a fused table-batched embedding (TBE) updates during backward."""

import itertools
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from deltastore.trackers import Hook, Mask, listen


@dataclass(frozen=True)
class Lookup:
    """One batch of a TBE. `edges` are its features' first bags, if their batch sizes vary."""

    indices: Tensor
    offsets: Tensor
    edges: Tensor | None = None

    def linear(self, feature_starts: Tensor) -> Tensor:
        """The ids as if the tables lay end to end. It does not wait for the device."""
        indices, offsets = self.indices, self.offsets
        if not indices.numel():
            return feature_starts[:0].clone()
        if self.edges is None:
            bags_per_feature = (len(offsets) - 1) // len(feature_starts)
            firsts = offsets[:-1:bags_per_feature]
        else:
            firsts = offsets[self.edges[:-1].to(offsets.device, non_blocking=True)]
        counts = torch.diff(
            firsts[1:], prepend=firsts.new_zeros(1), append=firsts.new_full((1,), len(indices))
        )
        return feature_starts.repeat_interleave(counts, output_size=len(indices)).add_(indices)


def on_update(tbe: nn.Module, callback: Callable[[Lookup], None]) -> Callable[[], None]:
    """Calls back just before a batch's rows are updated. Returns the way to stop.

    The ids are those that the TBE prepared, in which the bounds check has rewritten bad ones. The
    call comes in backward, because a save may come between forward and backward.
    """
    prepared = threading.local()  # Several threads may be inside one TBE's forward.

    def after_prepare(inputs: tuple[Any, ...], *_: Any, **__: Any) -> None:
        prepared.lookup = Lookup(inputs[0], inputs[1], inputs[3].B_offsets)

    def after_forward(output: Tensor, *_: Any, **__: Any) -> None:
        lookup = vars(prepared).pop("lookup", None)
        if lookup is not None and output.requires_grad:
            output.register_hook(Hook(lambda _: callback(lookup)))

    def stop() -> None:
        for each in stops:
            each()

    if "torch._dynamo" in sys.modules:  # Code compiled before now would not listen.
        sys.modules["torch._dynamo"].reset_code_caches()
    # A forward hook would miss a direct call of `forward`.
    stops = [listen(tbe, "prepare_inputs", after_prepare), listen(tbe, "forward", after_forward)]
    return stop


class LookupMarks:
    """One mask for all of a TBE's tables, on the TBE's device."""

    def __init__(self, tbe: Any, rows: Sequence[int]) -> None:
        device = tbe.hash_size_cumsum.device
        self._starts = [0, *itertools.accumulate(rows)]
        self._mask = Mask(torch.zeros(self._starts[-1], dtype=torch.bool, device=device))
        starts = [self._starts[table] for table in tbe.feature_table_map]
        self._feature_starts = torch.tensor(starts, device=device)
        self._stops = [
            on_update(tbe, self._before_update),
            listen(tbe, "reset_embedding_weight_momentum", self._after_reset),
        ]

    def of_table(self, index: int) -> Mask:
        return self._mask.part(self._starts[index], self._starts[index + 1])

    def close(self) -> None:
        for stop in self._stops:
            stop()

    def _before_update(self, lookup: Lookup) -> None:
        rows, clears = lookup.linear(self._feature_starts), self._mask.clears
        self._mask.mark(rows)

        def after_backward() -> None:
            if self._mask.clears != clears:
                self._mask.mark(rows)

        torch.autograd.Variable._execution_engine.queue_callback(after_backward)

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
            ids = pruned_indices[offsets[buffer] : offsets[buffer + 1]]
            self._mask.mark(ids.to(self._feature_starts.device) + self._feature_starts[feature])
