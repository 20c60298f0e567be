"""`ShardedEmbeddingBag`: one `nn.EmbeddingBag` that TorchRec has sharded on its own."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from deltastore.tables.classes import is_a
from deltastore.tables.kind import Site
from deltastore.tables.torchrec.kernels import (
    DENSE_TBE,
    KernelModule,
    KernelTable,
    lookup_kernels,
    tables_in_kernel,
)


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
