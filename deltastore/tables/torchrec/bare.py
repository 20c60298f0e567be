"""An FBGEMM kernel that is used on its own, with no TorchRec module around it."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from deltastore.errors import UnsupportedError
from deltastore.tables.classes import is_a
from deltastore.tables.kind import Site
from deltastore.tables.shard import Region
from deltastore.tables.torchrec.kernels import (
    FUSED_TBE,
    SSD_TBE,
    KernelModule,
    KernelTable,
    keyed_if_virtual,
)


class BareKernel(KernelModule):
    def matches(self, module: nn.Module) -> bool:
        return is_a(module, FUSED_TBE, SSD_TBE)

    def is_machinery(self, module: Any, registry: str, name: str) -> bool:
        return registry == "_buffers" or name in ("placeholder_autograd_tensor", "weights_dev")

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
