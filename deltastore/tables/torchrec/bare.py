"""Kernels outside a collection: FBGEMM's on its own, and one sharded `nn.EmbeddingBag`."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from deltastore.errors import UnsupportedError
from deltastore.tables.kind import Inventory, Site
from deltastore.tables.shard import Region
from deltastore.tables.tensors import is_a
from deltastore.tables.torchrec.kernels import (
    DENSE_TBE,
    FUSED_TBE,
    SSD_TBE,
    KernelModule,
    KernelTable,
    keyed_if_virtual,
    lookup_kernels,
    tables_in_kernel,
)

# FBGEMM's own buffers. Any other is the user's, and is dense state.
_OWN_BUFFERS = re.compile(
    r"(weights|momentum[12]|prev_iter|row_counter)_(dev|host|uvm|offsets|placements)"
    r"|D_offsets|feature_dims|table_dims|rows_per_table|(table_|cache_|total_cache_)?hash_size\w*"
    r"|bounds_check_warning|iter|max_counter|lru_state|lxu_\w+|(local_)?(uvm|ssd)_cache_stats"
    r"|cache_index_table_map|cache_miss_counter|table_wise_cache_miss"
    r"|res_(copy_done|count|identities|indices|runtime_meta|weights)"
)


class BareKernel(KernelModule):
    def matches(self, module: nn.Module) -> bool:
        return is_a(module, FUSED_TBE, SSD_TBE)

    def is_machinery(self, module: Any, registry: str, name: str) -> bool:
        if registry == "_buffers":
            return _OWN_BUFFERS.fullmatch(name) is not None
        return name in ("placeholder_autograd_tensor", "weights_dev")

    def add_tables(self, site: Site, found: Inventory) -> None:
        super().add_tables(site, found)
        found.optional |= {site.prefix + name for name in site.module._buffers}

    def weights(self, site: Site) -> dict[str, Any]:
        count = len(site.module.embedding_specs)
        names = getattr(site.module, "table_names", None)  # FBGEMM 1.4 does not keep them.
        weights = {site.prefix + name: object() for name in names or map(str, range(count))}
        if len(weights) != count:
            raise UnsupportedError(f"Give each table of the TBE {site.name!r} its own table_names.")
        return weights

    def kernel_tables(self, site: Site, weights: Mapping[str, Any]) -> Iterator[KernelTable]:
        tbe = site.module
        for index, name in enumerate(weights):
            rows, dim = tbe.embedding_specs[index][:2]
            region = keyed_if_virtual(Region.whole(name, rows, dim), tbe, index)
            yield KernelTable(region, tbe, index, weights[name])


class ShardedBag(KernelModule):
    """Its table has the module's name, as that of the `nn.EmbeddingBag` had."""

    def matches(self, module: nn.Module) -> bool:
        return is_a(module, "ShardedEmbeddingBag")

    def weights(self, site: Site) -> dict[str, Any]:
        # Only the dense kernel has a parameter that an optimizer could hold.
        for _, tbe, _ in lookup_kernels(site.module._lookup):
            if is_a(tbe, DENSE_TBE):
                return {site.name: tbe.weights}
        return {site.name: object()}

    def kernel_tables(self, site: Site, weights: Mapping[str, Any]) -> Iterator[KernelTable]:
        for owner, tbe, configs in lookup_kernels(site.module._lookup):
            yield from tables_in_kernel(owner, tbe, configs, [site.name] * len(configs), weights)
