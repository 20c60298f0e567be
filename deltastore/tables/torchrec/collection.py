"""TorchRec's `EmbeddingBagCollection` and `EmbeddingCollection`: sharded, fused or quantized.

The plain ones need nothing here, because their tables are `nn.Embedding`s and `nn.EmbeddingBag`s.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from deltastore.errors import UnsupportedError
from deltastore.tables.classes import is_a
from deltastore.tables.kind import Inventory, Site
from deltastore.tables.torchrec.collisions import add_collisions
from deltastore.tables.torchrec.kernels import (
    KernelModule,
    KernelTable,
    lookup_kernels,
    tables_attribute,
    tables_in_kernel,
)


class TableCollection(KernelModule):
    """A subclass says how to find the TBEs."""

    @abstractmethod
    def kernels(self, module: Any) -> Iterator[tuple[Any, Any, list[Any]]]:
        """For each TBE: its owner, itself, and its tables' configs."""

    def weights(self, site: Site) -> dict[str, Any]:
        tables = getattr(site.module, tables_attribute(site.module))
        return {_tables_prefix(site) + name: table.weight for name, table in tables.items()}

    def kernel_tables(self, site: Site, weights: Mapping[str, Any]) -> Iterator[KernelTable]:
        prefix = _tables_prefix(site)
        for owner, tbe, configs in self.kernels(site.module):
            names = [prefix + config.name for config in configs]
            yield from tables_in_kernel(owner, tbe, configs, names, weights)


class ShardedCollection(TableCollection):
    def matches(self, module: nn.Module) -> bool:
        return is_a(module, "ShardedEmbeddingBagCollection", "ShardedEmbeddingCollection")

    def kernels(self, module: Any) -> Iterator[tuple[Any, Any, list[Any]]]:
        for lookup in module._lookups:
            yield from lookup_kernels(lookup)


class FusedCollection(TableCollection):
    def matches(self, module: nn.Module) -> bool:
        return is_a(module, "FusedEmbeddingBagCollection", "FusedEmbeddingCollection")

    def kernels(self, module: Any) -> Iterator[tuple[Any, Any, list[Any]]]:
        for owner in module._emb_modules:
            yield owner, owner._emb_module, owner._embedding_tables


class QuantizedCollection(ShardedCollection):
    """Sharded or not. It can be loaded into, and not saved."""

    def matches(self, module: nn.Module) -> bool:
        unsharded = is_a(module, "ModuleNoCopyMixin") and hasattr(module, "_key_to_tables")
        return unsharded or _is_sharded_quantized(module)

    def weights(self, site: Site) -> dict[str, Any]:
        configs = [config for _, _, configs in self.kernels(site.module) for config in configs]
        return {_tables_prefix(site) + config.name: object() for config in configs}

    def kernels(self, module: Any) -> Iterator[tuple[Any, Any, list[Any]]]:
        name = type(module).__name__
        if "FeatureProcessed" in name or "ShardedQuantManaged" in name:
            raise UnsupportedError(f"deltastore cannot reach all the state of a quantized {name}.")
        if _is_sharded_quantized(module):
            yield from super().kernels(module)
            return
        for tbe, configs in zip(module._emb_modules, module._key_to_tables.values(), strict=True):
            yield None, tbe, configs

    def amend_tables(self, site: Site, found: Inventory) -> None:
        if hasattr(site.module, "_managed_collision_collection"):
            add_collisions(site, _tables_prefix(site), found)


def _is_sharded_quantized(module: Any) -> bool:
    return is_a(module, "ShardedQuantEmbeddingBagCollection", "ShardedQuantEmbeddingCollection")


def _tables_prefix(site: Site) -> str:
    """Quantizing merges a managed collision collection with its tables. They keep their names."""
    inner = "_embedding_module." if hasattr(site.module, "_managed_collision_collection") else ""
    return f"{site.prefix}{inner}{tables_attribute(site.module)}."
