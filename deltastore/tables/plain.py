"""Tables whose weight is a parameter that a torch optimizer steps: `nn.Embedding` and its kin."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from deltastore.errors import UnsupportedError
from deltastore.store.format import WEIGHT
from deltastore.tables.kind import Inventory, Site, TableKind
from deltastore.tables.optimizer_state import Holder
from deltastore.tables.shard import Region, Shard
from deltastore.tables.tensors import is_sharded, local_pieces

_CLASSES = (nn.Embedding, nn.EmbeddingBag)

_INSTEAD = "Adagrad for them, or SparseAdam with sparse=True"


class PlainTables(TableKind):
    def matches(self, module: nn.Module) -> bool:
        # A parametrized or pruned weight is computed from others, which are dense state.
        if not isinstance(module, _CLASSES):
            return False
        weight = module._parameters.get(WEIGHT)
        return weight is not None and weight.ndim == 2 and weight.shape[1] > 0

    def add_tables(self, site: Site, found: Inventory) -> None:
        weight: Tensor = site.module.weight
        if found.dense.get(site.prefix + WEIGHT) is not weight:
            return  # A hook has changed the `state_dict`, so whatever it holds is dense state.
        if not found.add_table(site.name, weight):
            return
        rows, dim = weight.shape
        pieces = local_pieces(weight, site.name)
        if len(pieces) > 1:
            raise UnsupportedError(
                f"Table {site.name!r} has several pieces on one rank. Use TorchRec."
            )
        for (top, left), piece in pieces:
            height, width = piece.shape
            region = Region(site.name, rows, dim, range(top, top + height), (left, left + width))
            found.shards.append(ParameterShard(region, weight, found.holders_of(weight)))


class ParameterShard(Shard):
    """`first_row` is where the shard starts in this rank's part of the parameter."""

    def __init__(
        self,
        region: Region,
        parameter: Tensor,
        holders: Sequence[Holder],
        first_row: int = 0,
    ) -> None:
        super().__init__(region)
        self._parameter, self._holders = parameter, holders
        self._rows = slice(first_row, first_row + len(region.rows))
        self._is_all = not is_sharded(parameter) and parameter.shape == (
            len(region.rows),
            region.dim,
        )

    def tensors(self) -> dict[str, Tensor]:
        tensors = {WEIGHT: self._local_rows(self._parameter)}
        for holder in self._holders[:1]:  # The state of any further optimizer is dense state.
            for name, key in holder.columns().items():
                state = self._local_rows(holder.state[key])
                row_wise = state.shape[1:] == (1,)
                tensors[name] = state[:, 0] if row_wise else state  # As fused kernels keep it.
        return tensors

    @property
    def device(self) -> torch.device:
        return self._parameter.device

    def why_all_rows_move(self) -> str | None:
        for holder in self._holders:
            name, group = type(holder.optimizer).__name__, holder.group
            is_lazy = isinstance(holder.optimizer, torch.optim.SparseAdam)
            has_momentum = (group.get("momentum") or group.get("betas")) and not is_lazy
            if group.get("weight_decay"):
                return (
                    f"{name} has weight decay, which shrinks every row at every step. Give the "
                    "tables a group with weight_decay=0" + f", and {_INSTEAD}" * bool(has_momentum)
                )
            if has_momentum:
                return (
                    f"{name}'s momentum goes on moving a row after its last lookup, so in time "
                    f"all rows move. Use {_INSTEAD}"
                )
        return None

    def _local_rows(self, tensor: Tensor) -> Tensor:
        if self._is_all:
            return tensor.detach()
        _, local = local_pieces(tensor, self.region.table)[0]
        if self._parameter.ndim == 1:  # FBGEMM's dense kernel keeps its rows in one flat tensor.
            local = local.view(-1, self.region.span[1] - self.region.span[0])
        return local[self._rows]
