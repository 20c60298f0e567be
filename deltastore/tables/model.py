"""Everything in a model that a version holds, as it is right now."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from deltastore.errors import InvalidInputError
from deltastore.store.rows import check_name
from deltastore.store.tree import Tagged
from deltastore.tables import torchrec
from deltastore.tables.fused import FusedShard, FusedState, Kernel
from deltastore.tables.module_tree import ModuleTree, Node
from deltastore.tables.optimizer_state import OptimizerState, ParameterState
from deltastore.tables.optimizers import find_optimizers
from deltastore.tables.plain import ParameterShard, is_table, plain_shards
from deltastore.tables.shard import WEIGHT, Shard
from deltastore.tables.tensors import is_sharded


class LiveModel:
    """A survey of a model, cheap enough to repeat at each save. It copies and hooks nothing.

    `tables` names every table, also those with no shard on this rank. `dense` is the rest of the
    `state_dict`, where a key that is tied to a table holds `Tagged("alias", table)`.
    """

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Any] = (), previous: "LiveModel | None" = None
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InvalidInputError(f"Expected an nn.Module, but got a {type(model).__name__}.")
        self.tree = ModuleTree.of(model)
        with self.tree.plain() as plain:  # First, because it makes FSDP2 put its shards back.
            self.dense: dict[str, Any] = plain.state_dict(keep_vars=True)
        self._names = self._parameter_names()
        self.optimizers = find_optimizers(optimizers, (p for p, _ in self._names.values()))
        self.tables: list[str] = []
        self.shards: list[Shard] = []
        self.optimizer_states: dict[str, OptimizerState] = {}
        self._known = previous._kernels if previous else {}
        self._kernels: dict[int, Kernel] = {}
        self._table_of: dict[int, str] = {}
        self._fused: set[int] = set()
        for node in self.tree.nodes:
            if torchrec.is_collection(node.module):
                self._add_collection(node)
            elif (
                is_table(node.module) and self.dense.get(node.prefix + WEIGHT) is node.module.weight
            ):
                self._add_plain(node)
        self._known = {}
        for key, value in self.dense.items():
            if id(value) in self._table_of:
                self.dense[key] = Tagged("alias", self._table_of[id(value)])
        self._add_parameter_states()

    def flush(self) -> None:
        """Makes reads from the calling thread see all of training so far."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        for shard in self.shards:
            shard.flush()

    def _parameter_names(self) -> dict[int, tuple[Tensor, str]]:
        names: dict[int, tuple[Tensor, str]] = {}
        for node in self.tree.nodes:
            modules = [(node.prefix, node.module)]
            if torchrec.is_collection(node.module):
                modules = [
                    (f"{node.prefix}{p}.", m) for p, m in torchrec.table_modules(node.module)
                ]
            for prefix, module in modules:
                for name, parameter in module._parameters.items():
                    if parameter is not None:
                        names.setdefault(id(parameter), (parameter, prefix + name))
        return names

    def _add_table(self, name: str, weight: Tensor) -> bool:
        """Returns False if the weight is already a table under another name."""
        check_name(name, "table")
        if self._table_of.setdefault(id(weight), name) != name:
            self.dense[weight_key(name)] = weight
            return False
        self.tables.append(name)
        self._names[id(weight)] = (weight, weight_key(name))
        self.dense.pop(weight_key(name), None)
        return True

    def _add_plain(self, node: Node) -> None:
        module = cast(nn.Embedding, node.module)
        weight = module.weight
        if self._add_table(node.prefix[:-1], weight):
            shared = module.sparse and any(
                _overlaps(weight, other) for other, _ in self._names.values()
            )
            holders = self.optimizers.holders.get(id(weight), [])
            self.shards += plain_shards(node.prefix[:-1], module, holders, shared)

    def _add_collection(self, node: Node) -> None:
        tables = [(node.prefix + p, m.weight) for p, m in torchrec.table_modules(node.module)]
        added = [self._add_table(name, weight) for name, weight in tables]
        if not all(added):
            return
        doubt = node.doubt or torchrec.doubt_within(node.module)
        self._fused |= {id(weight) for _, weight in tables}
        for placed in torchrec.placed_shards(node.prefix, node.module):
            region, tbe = placed.region, placed.tbe
            if not placed.fused:
                self._fused.discard(id(placed.parameter))
                holders = self.optimizers.holders.get(id(placed.parameter), [])
                why = "the dense kernel's gradients are dense"
                shard: Shard = ParameterShard(region, placed.parameter, holders, why, placed.first)
            else:
                kernel = self._kernel(tbe)
                shard = FusedShard(region, kernel, placed.index, doubt)
                state = FusedState(tbe, placed.groups, shard.tensors())
                self.optimizer_states[weight_key(region.table)] = state
            if len(region.rows):
                self.shards.append(shard)

    def _kernel(self, tbe: Any) -> Kernel:
        if id(tbe) not in self._kernels:
            known = self._known.get(id(tbe))
            self._kernels[id(tbe)] = known if known and known.is_current(tbe) else Kernel(tbe)
        return self._kernels[id(tbe)]

    def _add_parameter_states(self) -> None:
        strangers = 0
        for key, holders in self.optimizers.holders.items():
            if key in self._fused:  # A torch optimizer never gets a gradient for these.
                continue
            if key in self._names:
                name = self._names[key][1]
            else:
                strangers += 1
                name = f"<parameter {strangers} outside the model>"
            for at, holder in enumerate(holders):
                state = ParameterState(holder, key in self._table_of and not at)
                self.optimizer_states[f"{name}#{at + 1}" if at else name] = state


def weight_key(table: str) -> str:
    return f"{table}.{WEIGHT}" if table else WEIGHT


def _overlaps(weight: Tensor, other: Tensor) -> bool:
    if other is weight or any(is_sharded(t) or t.is_sparse for t in (weight, other)):
        return False
    return weight.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()
