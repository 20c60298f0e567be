"""What all modules have in common whose tables are inside FBGEMM's kernels.

Such a kernel is a *table-batched embedding* (TBE): one module with the rows of several tables.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from deltastore.errors import UnsupportedError
from deltastore.store.format import weight_key
from deltastore.tables.kind import Inventory, Site, TableKind
from deltastore.tables.optimizer_state import optimizers_in_backward
from deltastore.tables.plain import ParameterShard
from deltastore.tables.registered import adapter_of, keyed_shard
from deltastore.tables.shard import Region, Shard
from deltastore.tables.tensors import is_a
from deltastore.tables.torchrec.fused import FusedKernel, FusedShard, FusedState, memory_of
from deltastore.tables.torchrec.quantized import QuantizedShard
from deltastore.tables.torchrec.releases import check_releases
from deltastore.tables.torchrec.ssd import SsdKernel, SsdShard
from deltastore.tables.torchrec.triton import (
    TRITON_OWNER,
    TritonShard,
    TritonState,
    triton_optimizer,
)

FUSED_TBE = "SplitTableBatchedEmbeddingBagsCodegen"
DENSE_TBE = "DenseTableBatchedEmbeddingBagsCodegen"
SSD_TBE = "SSDTableBatchedEmbeddingBags"
QUANTIZED_TBE = "IntNBitTableBatchedEmbeddingBagsCodegen"


@dataclass(frozen=True)
class KernelTable:
    """One shard: table number `index` of a TBE.

    `owner` is TorchRec's module around the TBE, unless it is used bare. `weight` is the object
    that stands for the table's weight. The dense kernel's shards of a table lie one below the
    other in that parameter, and this one starts at `first_row`.
    """

    region: Region
    tbe: Any
    index: int
    weight: Any
    owner: Any = None
    first_row: int = 0

    @property
    def groups(self) -> list[dict[str, Any]]:
        """The parameter groups that set the TBE's learning rate: the kernel's, then the table's."""
        if self.owner is None:
            return [{}]
        optimizers = [self.owner._optim, *optimizers_in_backward(self.weight)]
        return [group for optimizer in optimizers for group in optimizer.param_groups]


class KernelModule(TableKind):
    """A kind of module whose tables are in TBEs. A subclass gives `weights` and `kernel_tables`."""

    @abstractmethod
    def kernel_tables(self, site: Site, weights: Mapping[str, Any]) -> Iterator[KernelTable]:
        """This rank's shards."""

    def is_machinery(self, module: Any, registry: str, name: str) -> bool:
        """Whether a parameter, buffer or child only serves the tables, and is not dense state."""
        of_tables = ("embedding_bags", "embeddings", "tbes", "_managed_collision_collection")
        private = name.startswith("_") and type(module).__module__.startswith("torchrec.")
        return name in of_tables or private

    def stand_in(self, module: Any) -> nn.Module:
        """The module's own `state_dict` would flush caches and snapshot SSD tables."""
        has_extra_state = type(module).get_extra_state is not nn.Module.get_extra_state
        stand_in = _StandInWithExtraState(module) if has_extra_state else StandIn(module)
        for registry in ("_parameters", "_buffers", "_modules"):
            for name, value in getattr(module, registry).items():
                if not self.is_machinery(module, registry, name):
                    getattr(stand_in, registry)[name] = value
        return stand_in

    def add_tables(self, site: Site, found: Inventory) -> None:
        check_releases()
        found.optional.add(f"{site.prefix}_extra_state")
        weights = self.weights(site)
        added = [found.add_table(name, weight) for name, weight in weights.items()]
        if not all(added):
            return  # The module is in the model twice, and this is its second name.
        found.fused |= {id(weight) for weight in weights.values()}
        in_2d = is_a(getattr(site.module, "_env", None), "ShardingEnv2D")
        rewritten_by = "2D sharding" if in_2d else site.rewritten_by
        for table in self.kernel_tables(site, weights):
            shard = _make_shard(table, rewritten_by, found)
            if len(shard.region.rows):
                found.shards.append(shard)


class StandIn(nn.Module):
    """Acts as another module, but starts with none of its parameters, buffers and children."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.__dict__["_real"] = module
        self._non_persistent_buffers_set = module._non_persistent_buffers_set

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["_real"], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._real(*args, **kwargs)


class _StandInWithExtraState(StandIn):
    def get_extra_state(self) -> Any:
        return self._real.get_extra_state()

    def set_extra_state(self, state: Any) -> None:
        self._real.set_extra_state(state)


def tables_attribute(collection: Any) -> str:
    """The name under which a collection's `state_dict` has its tables."""
    pooled = hasattr(collection, "embedding_bags") or hasattr(collection, "_embedding_bag_configs")
    return "embedding_bags" if pooled else "embeddings"


def lookup_kernels(lookup: Any) -> Iterator[tuple[Any, Any, list[Any]]]:
    """For each TBE in a sharded module's lookup: its owner, itself, and its tables' configs."""
    while is_a(lookup, "DistributedDataParallel"):
        lookup = lookup.module
    for each in getattr(lookup, "_embedding_lookups_per_rank", [lookup]):
        for owner in each._emb_modules:
            yield owner, getattr(owner, "_emb_module", None), owner.config.embedding_tables


def tables_in_kernel(
    owner: Any, tbe: Any, configs: Sequence[Any], names: Sequence[str], weights: Mapping[str, Any]
) -> Iterator[KernelTable]:
    """The shards that TorchRec's `configs` describe. `names` has the table of each."""
    fully_sharded = type(owner).__name__.startswith("ShardedBatched")
    known = is_a(tbe, FUSED_TBE, DENSE_TBE, SSD_TBE, QUANTIZED_TBE) and not fully_sharded
    known = known or is_a(owner, TRITON_OWNER) or adapter_of(tbe) is not None
    rows_before = Counter[str]()
    for index, (name, config) in enumerate(zip(names, configs, strict=True)):
        if not known or (is_a(tbe, QUANTIZED_TBE) and config.use_virtual_table):
            raise UnsupportedError(
                f"Table {name!r} uses the kernel {type(owner).__name__}, whose rows "
                "deltastore cannot reach. Use the fused, dense or key-value kernel, or call "
                f"register_table_kind for {type(tbe).__name__}."
            )
        region = keyed_if_virtual(_region(name, config), tbe, index)
        yield KernelTable(region, tbe, index, weights[name], owner, rows_before[name])
        rows_before[name] += len(region.rows)


def keyed_if_virtual(region: Region, tbe: Any, index: int) -> Region:
    """A virtual table's shard is a range of buckets, whatever its shard metadata says."""
    zch = getattr(tbe, "kv_zch_params", None)
    if not zch:
        return region
    size = zch.bucket_sizes[index]
    start, stop = (min(bucket * size, region.table_rows) for bucket in zch.bucket_offsets[index])
    return region._replace(rows=range(start, stop), keyed=True)


def _region(name: str, config: Any) -> Region:
    rows, dim = config.num_embeddings, config.embedding_dim
    if getattr(config, "local_metadata", None) is None:
        return Region.whole(name, rows, dim)
    top, left = config.local_metadata.shard_offsets
    span = (left, left + config.local_cols)
    return Region(name, rows, dim, range(top, top + config.local_rows), span)


def _make_shard(table: KernelTable, rewritten_by: str | None, found: Inventory) -> Shard:
    region, tbe, index = table.region, table.tbe, table.index
    if adapter_of(tbe) is not None:
        name = table.owner.config.embedding_tables[index].name
        return keyed_shard(tbe, name, region.table, found, table.groups)
    if is_a(tbe, DENSE_TBE):
        found.fused.discard(id(table.weight))
        return ParameterShard(region, table.weight, found.holders_of(table.weight), table.first_row)
    if is_a(tbe, QUANTIZED_TBE):
        parts = found.keep(tbe, partial(tbe.split_embedding_weights_with_scale_bias, 1))
        return QuantizedShard(region, tbe, index, parts[index])
    key = weight_key(region.table)
    if is_a(table.owner, TRITON_OWNER):
        shard: Shard = TritonShard(region, tbe, index)
        found.states[key] = TritonState(tbe, table.groups, shard, triton_optimizer(table.owner))
        return shard
    if is_a(tbe, SSD_TBE):
        ssd = found.keep(tbe, partial(SsdKernel, tbe, table.owner))
        shard = SsdShard(region, ssd, index, rewritten_by)
    else:
        fused = found.keep((tbe, memory_of(tbe)), partial(FusedKernel, tbe))
        shard = FusedShard(region, fused, index, rewritten_by)
    found.states[key] = FusedState(tbe, table.groups, shard, tbe.optimizer.name)
    return shard
