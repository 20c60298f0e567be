"""TorchRec's `EmbeddingBagCollection` and `EmbeddingCollection`: sharded, fused or quantized.

The plain ones need nothing here, because their tables are `nn.Embedding`s and `nn.EmbeddingBag`s.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from deltastore.errors import UnsupportedError
from deltastore.tables.kind import Inventory, Site
from deltastore.tables.tensors import is_a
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
        if "ShardedQuantManaged" in name:
            raise UnsupportedError(
                f"A {name} splits its collision modules by rules of its own, which deltastore "
                "does not know. Serve its tables unsharded."
            )
        if _is_sharded_quantized(module):
            yield from super().kernels(module)
            return
        for tbe, configs in zip(module._emb_modules, module._key_to_tables.values(), strict=True):
            yield None, tbe, configs

    def is_machinery(self, module: Any, registry: str, name: str) -> bool:
        return name.startswith("feature_processor") or super().is_machinery(module, registry, name)

    def stand_in(self, module: Any) -> nn.Module:
        """It has the feature processors under the name that they had before quantizing."""
        stand_in = super().stand_in(module)
        for first in _feature_processors(module)[:1]:
            stand_in._modules["_feature_processors"] = first
        return stand_in

    def after_load(self, site: Site) -> None:
        processors = _feature_processors(site.module)
        for copy in processors[1:]:
            for own, loaded in zip(_tensors(copy), _tensors(processors[0]), strict=True):
                with torch.inference_mode(own.is_inference()):
                    own.detach().copy_(loaded)

    def amend_tables(self, site: Site, found: Inventory) -> None:
        if hasattr(site.module, "_managed_collision_collection"):
            add_collisions(site, _tables_prefix(site), found)


def _is_sharded_quantized(module: Any) -> bool:
    return is_a(module, "ShardedQuantEmbeddingBagCollection", "ShardedQuantEmbeddingCollection")


def _feature_processors(module: Any) -> list[nn.Module]:
    """Those of a quantized collection: the one, or a copy for each device."""
    children = module._modules
    if "feature_processor" in children:
        return [children["feature_processor"]]
    return list(children.get("feature_processors_per_rank", ()))


def _tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def _tables_prefix(site: Site) -> str:
    """Quantizing merges a collection with the module around it. Its tables keep their names."""
    inner = ""
    if hasattr(site.module, "_managed_collision_collection"):
        inner = "_embedding_module."
    elif _feature_processors(site.module):
        inner = "_embedding_bag_collection."
    return f"{site.prefix}{inner}{tables_attribute(site.module)}."
