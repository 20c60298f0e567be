"""Finds the tables inside TorchRec's modules. TorchRec's private layout is known only here."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from deltastore.errors import UnsupportedError
from deltastore.tables.classes import is_a
from deltastore.tables.shard import Region

_SHARDED = ("ShardedEmbeddingBagCollection", "ShardedEmbeddingCollection")
_UNSHARDED = ("FusedEmbeddingBagCollection", "FusedEmbeddingCollection")
_FUSED = "SplitTableBatchedEmbeddingBagsCodegen"
_DENSE = "DenseTableBatchedEmbeddingBagsCodegen"
# These keep all their state in `state_dict`, or in a collection below them.
_TRANSPARENT = (
    "ShardedFeatureProcessedEmbeddingBagCollection",
    "ShardedManagedCollisionCollection",
    "ShardedTensorPool",
    "ShardedKeyedJaggedTensorPool",
)


@dataclass(frozen=True)
class Placed:
    """One shard: table number `index` of a TBE.

    The dense kernel's shards of a table lie one below the other in `parameter`, from row `first`.
    """

    region: Region
    tbe: Any
    index: int
    parameter: Tensor
    first: int
    groups: list[dict[str, Any]]

    @property
    def fused(self) -> bool:
        return is_a(self.tbe, _FUSED)


def is_collection(module: nn.Module) -> bool:
    """Whether a module's tables are in TBEs, which `modules()` does not show."""
    return is_a(module, *_SHARDED, *_UNSHARDED)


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


def table_modules(module: Any) -> Iterator[tuple[str, Any]]:
    """Yields each table's path below its collection, and the module that has its `weight`."""
    holder = "embedding_bags" if hasattr(module, "embedding_bags") else "embeddings"
    for name, table in getattr(module, holder).items():
        yield f"{holder}.{name}", table


def doubt_within(module: Any) -> str | None:
    if is_a(getattr(module, "_env", None), "ShardingEnv2D"):
        return "2D sharding averages their replicas"
    return None


def placed_shards(prefix: str, module: Any) -> Iterator[Placed]:
    tables = {path.partition(".")[2]: (prefix + path, t) for path, t in table_modules(module)}
    for kernel, configs in _kernels(module):
        tbe = getattr(kernel, "_emb_module", None)
        if not is_a(tbe, _FUSED, _DENSE) or is_a(
            kernel, "ShardedBatchedFusedEmbedding", "ShardedBatchedFusedEmbeddingBag"
        ):
            raise UnsupportedError(
                f"Table {tables[configs[0].name][0]!r} uses the kernel {type(kernel).__name__}, "
                "whose rows deltastore cannot reach. Use the fused or the dense kernel."
            )
        before: Counter[str] = Counter()
        for index, config in enumerate(configs):
            name, table = tables[config.name]
            region = _region(name, config)
            own = getattr(table.weight, "_in_backward_optimizers", ())
            optimizers = [kernel._optim, *own] if is_a(tbe, _FUSED) else []
            groups = [group for optimizer in optimizers for group in optimizer.param_groups]
            yield Placed(region, tbe, index, table.weight, before[name], groups)
            before[name] += len(region.rows)


def _kernels(module: Any) -> Iterator[tuple[Any, list[Any]]]:
    if is_a(module, *_UNSHARDED):
        yield from ((kernel, kernel._embedding_tables) for kernel in module._emb_modules)
        return
    for lookup in module._lookups:
        while is_a(lookup, "DistributedDataParallel"):
            lookup = lookup.module
        yield from ((kernel, kernel.config.embedding_tables) for kernel in lookup._emb_modules)


def _region(name: str, config: Any) -> Region:
    rows, dim = config.num_embeddings, config.embedding_dim
    if getattr(config, "local_metadata", None) is None:
        return Region.whole(name, rows, dim)
    top, left = config.local_metadata.shard_offsets
    span = (left, left + config.local_cols)
    return Region(name, rows, dim, range(top, top + config.local_rows), span)
