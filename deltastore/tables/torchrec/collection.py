"""Finds the tables inside TorchRec's and FBGEMM's modules, whose layout is known only here."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from deltastore.errors import UnsupportedError
from deltastore.tables.classes import is_a
from deltastore.tables.shard import Region

FUSED = "SplitTableBatchedEmbeddingBagsCodegen"
DENSE = "DenseTableBatchedEmbeddingBagsCodegen"
SSD = "SSDTableBatchedEmbeddingBags"
QUANTIZED = "IntNBitTableBatchedEmbeddingBagsCodegen"

_QUANT_SHARDED = ("ShardedQuantEmbeddingBagCollection", "ShardedQuantEmbeddingCollection")
_SHARDED = ("ShardedEmbeddingBagCollection", "ShardedEmbeddingCollection")
_UNSHARDED = ("FusedEmbeddingBagCollection", "FusedEmbeddingCollection")
_MANAGED = "BaseManagedCollisionEmbeddingCollection"
_MANAGED_SHARDED = "BaseShardedManagedCollisionEmbeddingCollection"
# All their state is in `state_dict`, or in modules below them that are known.
_TRANSPARENT = (
    "ShardedFeatureProcessedEmbeddingBagCollection",
    "ShardedManagedCollisionCollection",
    "ShardedTensorPool",
    "ShardedKeyedJaggedTensorPool",
    _MANAGED_SHARDED,
)


@dataclass(frozen=True)
class Placed:
    """One shard: table number `index` of a TBE, which `owner` wraps unless it is used bare.

    The dense kernel's shards of a table lie one below the other in `parameter`, from row `first`.
    """

    region: Region
    tbe: Any
    index: int
    owner: Any
    parameter: Any
    first: int

    @property
    def groups(self) -> list[dict[str, Any]]:
        """The parameter groups that set the TBE's learning rate: the kernel's, then the table's."""
        if self.owner is None:
            return [{}]
        optimizers = [self.owner._optim, *getattr(self.parameter, "_in_backward_optimizers", ())]
        return [group for optimizer in optimizers for group in optimizer.param_groups]


@dataclass(frozen=True)
class Managed:
    """A managed collision module at `prefix`, and the table whose rows are its slots."""

    table: str
    prefix: str
    module: Any
    evictor: Any


def is_collection(module: nn.Module) -> bool:
    """Whether a module's tables are in TBEs, whose `state_dict` does not show their rows."""
    return is_a(module, *_SHARDED, *_UNSHARDED, FUSED, SSD) or _is_quantized(module)


def is_internal(module: nn.Module, kind: str, name: str) -> bool:
    """Whether a parameter, buffer or child of a collection is part of its tables' machinery."""
    if is_a(module, FUSED, SSD):
        return kind == "_buffers" or name in ("placeholder_autograd_tensor", "weights_dev")
    machinery = ("embedding_bags", "embeddings", "tbes", "_managed_collision_collection")
    private = name.startswith("_") and type(module).__module__.startswith("torchrec.")
    return name in machinery or private


def doubt_below(name: str, module: nn.Module) -> str | None:
    """Why the tables below a module may change without a lookup. Refuses what it cannot read."""
    if not is_a(module, "ShardedModule") or is_a(module, *_TRANSPARENT):
        return None
    if is_a(module, "ShardedEmbeddingTower") or not any(map(is_collection, module.children())):
        raise UnsupportedError(
            f"{name or 'The model'} is a {type(module).__name__}, whose rows deltastore cannot "
            "reach. Use an EmbeddingBagCollection or an EmbeddingCollection."
        )
    return f"{type(module).__name__} may rewrite rows that were not looked up"


def doubt_within(module: Any) -> str | None:
    if is_a(getattr(module, "_env", None), "ShardingEnv2D"):
        return "2D sharding averages their replicas"
    return None


def table_weights(prefix: str, module: Any) -> dict[str, Any]:
    """Maps the name of each table in a collection to the object that stands for its weight."""
    if is_a(module, FUSED, SSD):
        given = getattr(module, "table_names", None)  # FBGEMM 1.4 does not keep them.
        names = given or map(str, range(len(module.embedding_specs)))
        if len(tables := {prefix + name: object() for name in names}) != len(
            module.embedding_specs
        ):
            raise UnsupportedError(
                f"Give each table of the TBE {prefix[:-1]!r} its own table_names."
            )
        return tables
    if _is_quantized(module):
        return {
            _table_name(prefix, module, c.name): object()
            for *_, configs in _kernels(module)
            for c in configs
        }
    tables = getattr(module, _holder(module))
    return {_table_name(prefix, module, name): table.weight for name, table in tables.items()}


def placed_shards(prefix: str, module: Any) -> Iterator[Placed]:
    weights = table_weights(prefix, module)
    if is_a(module, FUSED, SSD):
        for index, (name, spec) in enumerate(zip(weights, module.embedding_specs, strict=True)):
            yield Placed(
                _keyed(Region.whole(name, *spec[:2]), module, index), module, index, None, None, 0
            )
        return
    for kernel, tbe, configs in _kernels(module):
        before = Counter[str]()
        for index, config in enumerate(configs):
            name = _table_name(prefix, module, config.name)
            fully_sharded = type(kernel).__name__.startswith("ShardedBatched")
            if (
                fully_sharded
                or not is_a(tbe, FUSED, DENSE, SSD, QUANTIZED)
                or (is_a(tbe, QUANTIZED) and config.use_virtual_table)
            ):
                raise UnsupportedError(
                    f"Table {name!r} uses the kernel {type(kernel).__name__}, whose rows "
                    "deltastore cannot reach. Use the fused, dense or key-value kernel."
                )
            region = _keyed(_region(name, config), tbe, index)
            yield Placed(region, tbe, index, kernel, weights[name], before[name])
            before[name] += len(region.rows)


def managed_tables(prefix: str, module: Any) -> Iterator[Managed]:
    if is_a(module, _MANAGED, _MANAGED_SHARDED):
        tables = f"{prefix}_embedding_module.{_holder(module._embedding_module)}"
    elif _is_quantized(module) and hasattr(module, "_managed_collision_collection"):
        tables = _table_name(prefix, module, "")[:-1]
    else:
        return
    modules = f"{prefix}_managed_collision_collection._managed_collision_modules"
    evictor = module if is_a(module, _MANAGED_SHARDED) else None
    for name, each in module._managed_collision_collection._managed_collision_modules.items():
        yield Managed(f"{tables}.{name}", f"{modules}.{name}.", each, evictor)


def _is_quantized(module: Any) -> bool:
    return is_a(module, *_QUANT_SHARDED) or (
        is_a(module, "ModuleNoCopyMixin") and hasattr(module, "_key_to_tables")
    )


def _holder(module: Any) -> str:
    pooled = hasattr(module, "embedding_bags") or hasattr(module, "_embedding_bag_configs")
    return "embedding_bags" if pooled else "embeddings"


def _table_name(prefix: str, module: Any, name: str) -> str:
    """Quantizing merges a managed collision collection with its tables. They keep their names."""
    inner = "_embedding_module." if hasattr(module, "_managed_collision_collection") else ""
    return f"{prefix}{inner}{_holder(module)}.{name}"


def _kernels(module: Any) -> Iterator[tuple[Any, Any, list[Any]]]:
    """Yields each TBE with its owner and the configs of its tables."""
    name = type(module).__name__
    if _is_quantized(module) and ("FeatureProcessed" in name or "ShardedQuantManaged" in name):
        raise UnsupportedError(f"deltastore cannot reach all the state of a quantized {name}.")
    if is_a(module, *_UNSHARDED):
        yield from ((k, k._emb_module, k._embedding_tables) for k in module._emb_modules)
    elif not is_a(module, *_SHARDED, *_QUANT_SHARDED):
        pairs = zip(module._emb_modules, module._key_to_tables.values(), strict=True)
        yield from ((None, tbe, configs) for tbe, configs in pairs)
    for lookup in getattr(module, "_lookups", ()):
        while is_a(lookup, "DistributedDataParallel"):
            lookup = lookup.module
        for each in getattr(lookup, "_embedding_lookups_per_rank", [lookup]):
            for kernel in each._emb_modules:
                yield kernel, getattr(kernel, "_emb_module", None), kernel.config.embedding_tables


def _region(name: str, config: Any) -> Region:
    rows, dim = config.num_embeddings, config.embedding_dim
    if getattr(config, "local_metadata", None) is None:
        return Region.whole(name, rows, dim)
    top, left = config.local_metadata.shard_offsets
    span = (left, left + config.local_cols)
    return Region(name, rows, dim, range(top, top + config.local_rows), span)


def _keyed(region: Region, tbe: Any, index: int) -> Region:
    """A virtual table's shard is a range of buckets, whatever its shard metadata says."""
    if not (zch := getattr(tbe, "kv_zch_params", None)):
        return region
    start, stop = (
        min(at * zch.bucket_sizes[index], region.table_rows) for at in zch.bucket_offsets[index]
    )
    return Region(
        region.table, region.table_rows, region.dim, range(start, stop), region.span, keyed=True
    )
