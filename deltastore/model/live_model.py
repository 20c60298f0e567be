"""Everything in a model that a version holds, as it is right now."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import nn

from deltastore.errors import InvalidInputError, UnsupportedError
from deltastore.model.module_tree import ModuleTree, Node
from deltastore.model.optimizers import find_optimizers
from deltastore.model.parameter_state import OptimizerState, ParameterState
from deltastore.store.arguments import check_name
from deltastore.store.format.schema import WEIGHT, column_key
from deltastore.store.format.tagged_json import Tagged
from deltastore.store.read.dense import ALIAS
from deltastore.tables.classes import is_a
from deltastore.tables.plain import ParameterShard, is_table, plain_shards, shares_memory
from deltastore.tables.shard import Shard
from deltastore.tables.torchrec import collection as torchrec
from deltastore.tables.torchrec.collisions import Collisions, ManagedShard
from deltastore.tables.torchrec.fused import FusedShard, FusedState, Kernel, memory_of
from deltastore.tables.torchrec.mch import Mch
from deltastore.tables.torchrec.mpzch import Mpzch
from deltastore.tables.torchrec.quantized import QuantizedShard
from deltastore.tables.torchrec.releases import check_releases
from deltastore.tables.torchrec.ssd import SsdKernel, SsdShard

T = TypeVar("T")


class LiveModel:
    """A survey of a model, cheap enough to repeat at each save. It hooks nothing.

    `tables` names every table, also those with no shard on this rank. `dense` is the rest of the
    `state_dict`, where a key whose values are in a table holds a `Tagged` that says where.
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
        self._inherited = previous._kept if previous else {}
        self._kept: dict[Hashable, Any] = {}
        self._table_of: dict[int, str] = {}
        self._fused: set[int] = set()
        for node in self.tree.nodes:
            if torchrec.is_collection(node.module):
                self._add_collection(node)
            elif (
                is_table(node.module) and self.dense.get(node.prefix + WEIGHT) is node.module.weight
            ):
                self._add_plain(node)
        for node in self.tree.nodes:
            for managed in torchrec.managed_tables(node.prefix, node.module):
                self._add_collisions(managed)
        self._inherited = {}
        for key, value in self.dense.items():
            if id(value) in self._table_of:
                self.dense[key] = Tagged(ALIAS, [self._table_of[id(value)], WEIGHT])
        self._add_parameter_states()

    def flush(self) -> None:
        """Makes reads from the calling thread see all of training so far."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        for shard in self.shards:
            shard.flush()

    def _parameter_names(self) -> dict[int, tuple[Any, str]]:
        names: dict[int, tuple[Any, str]] = {}
        for node in self.tree.nodes:
            found: dict[str, Any] = {node.prefix + n: p for n, p in node.module._parameters.items()}
            if torchrec.is_collection(node.module):
                weights = torchrec.table_weights(node.prefix, node.module)
                found |= {weight_key(table): weight for table, weight in weights.items()}
            for name, parameter in found.items():
                if parameter is not None:
                    names.setdefault(id(parameter), (parameter, name))
        return names

    def _add_table(self, name: str, weight: Any) -> bool:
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
            shared = module.sparse and shares_memory(weight, (p for p, _ in self._names.values()))
            holders = self.optimizers.holders.get(id(weight), [])
            self.shards += plain_shards(node.prefix[:-1], module, holders, shared)

    def _add_collection(self, node: Node) -> None:
        check_releases()
        weights = torchrec.table_weights(node.prefix, node.module)
        added = [self._add_table(name, weight) for name, weight in weights.items()]
        if all(added):
            doubt = node.doubt or torchrec.doubt_within(node.module)
            self._fused |= {id(weight) for weight in weights.values()}
            shards = [
                self._shard(p, doubt) for p in torchrec.placed_shards(node.prefix, node.module)
            ]
            self.shards += [shard for shard in shards if len(shard.region.rows)]

    def _shard(self, placed: torchrec.Placed, doubt: str | None) -> Shard:
        region, tbe, index = placed.region, placed.tbe, placed.index
        if is_a(tbe, torchrec.DENSE):
            self._fused.discard(id(placed.parameter))
            holders = self.optimizers.holders.get(id(placed.parameter), [])
            why = "the dense kernel's gradients are dense"
            return ParameterShard(region, placed.parameter, holders, why, placed.first)
        if is_a(tbe, torchrec.QUANTIZED):
            parts = self._keep(tbe, lambda: tbe.split_embedding_weights_with_scale_bias(1))
            return QuantizedShard(region, tbe, index, parts[index])
        if is_a(tbe, torchrec.SSD):
            shard: Shard = SsdShard(
                region, self._keep(tbe, lambda: SsdKernel(tbe, placed.owner)), index, doubt
            )
        else:
            shard = FusedShard(
                region, self._keep((tbe, memory_of(tbe)), lambda: Kernel(tbe)), index, doubt
            )
        self.optimizer_states[weight_key(region.table)] = FusedState(tbe, placed.groups, shard)
        return shard

    def _add_collisions(self, managed: torchrec.Managed) -> None:
        module, table = managed.module, managed.table
        if is_a(module, "HashZchManagedCollisionModule"):
            collisions: Collisions = self._keep(module, lambda: Mpzch(module))
        elif is_a(module, "MCHManagedCollisionModule"):
            key = (module, module._mch_sorted_raw_ids.device)
            collisions = self.optimizer_states[f"{table}.history"] = self._keep(
                key, lambda: Mch(module)
            )
        else:
            raise UnsupportedError(
                f"{managed.prefix[:-1]} is a {type(module).__name__}, whose state deltastore does "
                "not know. Use HashZchManagedCollisionModule or MCHManagedCollisionModule."
            )
        places = [at for at, shard in enumerate(self.shards) if shard.region.table == table]
        inner = self.shards[places[0]] if len(places) == 1 else None
        if (
            inner is None
            or isinstance(inner, SsdShard)
            or len(inner.region.rows) != module.output_size()
        ):
            raise UnsupportedError(
                f"The slots of {managed.prefix[:-1]} are not the rows of {table!r}. Give the "
                "table zch_size rows, a fused or dense kernel, and no second name."
            )
        short_name = managed.prefix[:-1].rpartition(".")[2]
        self.shards[places[0]] = ManagedShard(inner, collisions, managed.evictor, short_name)
        for name, alias in collisions.aliases(table).items():
            self.dense[managed.prefix + name] = alias

    def _keep(self, key: Hashable, make: Callable[[], T]) -> T:
        """What holds hooks or copies must last from one survey to the next."""
        if key not in self._kept:
            self._kept[key] = self._inherited.get(key) or make()
        return cast(T, self._kept[key])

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
                state = ParameterState(
                    holder, key in self._table_of and not at, key not in self._names
                )
                self.optimizer_states[f"{name}#{at + 1}" if at else name] = state


def weight_key(table: str) -> str:
    return column_key(table, WEIGHT)
