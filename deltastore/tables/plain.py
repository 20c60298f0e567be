"""Tables whose weight is a parameter that a torch optimizer steps: `nn.Embedding` and its kin."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor, nn

from deltastore.errors import UnsupportedError
from deltastore.store.format import WEIGHT
from deltastore.tables.kind import Inventory, Site, TableKind
from deltastore.tables.optimizer_state import Holder
from deltastore.tables.shard import Region, Shard
from deltastore.tables.tensors import is_in_shared_memory, is_sharded, local_pieces
from deltastore.trackers import Tracker, track_steps


class PlainTables(TableKind):
    def matches(self, module: nn.Module) -> bool:
        # A parametrized or pruned weight is computed from others, which are dense state.
        return (
            isinstance(module, nn.Embedding | nn.EmbeddingBag)
            and module._parameters.get(WEIGHT) is not None
            and module.weight.ndim == 2
            and module.weight.shape[1] > 0
        )

    def add_tables(self, site: Site, found: Inventory) -> None:
        weight: Tensor = site.module.weight
        if found.dense.get(site.prefix + WEIGHT) is not weight:
            return  # A hook has changed the `state_dict`, so whatever it holds is dense state.
        if not found.add_table(site.name, weight):
            return
        pieces = local_pieces(weight, site.name)
        if len(pieces) > 1:
            raise UnsupportedError(
                f"Table {site.name!r} has several pieces on one rank. Use TorchRec."
            )
        reason = _reason_to_compare(site.module, found)
        for (top, left), piece in pieces:
            rows, span = range(top, top + len(piece)), (left, left + piece.shape[1])
            region = Region(site.name, len(weight), weight.shape[1], rows, span)
            found.shards.append(ParameterShard(region, weight, found.holders_of(weight), reason))


class ParameterShard(Shard):
    """`first_row` is where the shard starts in this rank's part of the parameter.

    `reason_to_compare` says why a sparse gradient would not show every change, if it would not.
    """

    def __init__(
        self,
        region: Region,
        parameter: Tensor,
        holders: Sequence[Holder],
        reason_to_compare: str | None,
        first_row: int = 0,
    ) -> None:
        super().__init__(region)
        self._parameter, self._holders = parameter, holders
        self._reason_to_compare = reason_to_compare
        self._rows = slice(first_row, first_row + len(region.rows))

    def tensors(self) -> dict[str, Tensor]:
        tensors = {WEIGHT: self._local_rows(self._parameter)}
        for holder in self._holders[:1]:  # The state of any further optimizer is dense state.
            for name, key in holder.columns().items():
                state = self._local_rows(holder.state[key])
                row_wise = state.shape[1:] == (1,)
                tensors[name] = state[:, 0] if row_wise else state  # As fused kernels keep it.
        return tensors

    def rebuild_key(self) -> Hashable:
        optimizers = tuple(id(holder.optimizer) for holder in self._holders)
        return id(self._parameter), self._parameter.device, optimizers, self._reason_to_compare

    def hook(self, tracker: Tracker) -> None:
        if self._reason_to_compare:
            tracker.use_comparing(self._reason_to_compare)
        elif len(self._holders) != 1:
            tracker.use_comparing("optimizer= does not hold exactly one optimizer for them")
        elif self._holders[0].wrapper:
            tracker.use_comparing(f"{self._holders[0].wrapper} may write to them as it steps")
        else:
            track_steps(tracker, self._parameter, self._holders[0].optimizer)

    def why_all_rows_move(self) -> str | None:
        for holder in self._holders:
            name, group = type(holder.optimizer).__name__, holder.group
            if group.get("weight_decay"):
                return f"{name} has weight decay, which shrinks every row at every step"
            has_momentum = group.get("momentum") or group.get("betas")
            if has_momentum and not isinstance(holder.optimizer, torch.optim.SparseAdam):
                return f"{name}'s momentum goes on moving a row after its last lookup"
        return None

    def _local_rows(self, tensor: Tensor) -> Tensor:
        _, local = local_pieces(tensor, self.region.table)[0]
        if self._parameter.ndim == 1:  # FBGEMM's dense kernel keeps its rows in one flat tensor.
            local = local.view(-1, self.region.span[1] - self.region.span[0])
        return local[self._rows]


def _reason_to_compare(module: nn.Embedding | nn.EmbeddingBag, found: Inventory) -> str | None:
    weight = module.weight
    if not module.sparse:
        return "their gradients are dense (sparse=False)"
    if module.max_norm is not None:
        return "max_norm rewrites rows during forward"
    if is_sharded(weight) or is_in_shared_memory(weight) or found.shares_memory(weight):
        return "their memory is shared"
    return None
