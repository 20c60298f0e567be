"""A quantized collection after `torch.fx` and `torch.jit.script`, which leave only its kernels."""

from functools import partial
from typing import Any

import torch
from torch import nn

from deltastore.errors import UnsupportedError
from deltastore.tables.kind import Inventory, Site, TableKind
from deltastore.tables.shard import Region
from deltastore.tables.torchrec.kernels import QUANTIZED_TBE
from deltastore.tables.torchrec.quantized import QuantizedShard

_HOLDERS = ("tbes", "_lookups")  # The children under which a collection keeps its kernels.
_NO_POOLING = 2


class ScriptedCollection(TableKind):
    def matches(self, module: nn.Module) -> bool:
        return isinstance(module, torch.jit.ScriptModule) and bool(_kernels(module))

    def add_tables(self, site: Site, found: Inventory) -> None:
        machinery = (f"{site.prefix}tbes.", f"{site.prefix}_")
        for key in [key for key in found.dense if key.startswith(machinery)]:
            del found.dense[key]
        for tbe in _kernels(site.module):
            pooled = int(tbe.pooling_mode) != _NO_POOLING
            prefix = site.prefix + ("embedding_bags." if pooled else "embeddings.")
            parts = found.keep(tbe, partial(tbe.split_embedding_weights_with_scale_bias, 1))
            for index, (name, rows, dim, *_) in enumerate(tbe.embedding_specs):
                if prefix + name in found.tables:
                    raise UnsupportedError(
                        f"Table {prefix + name!r} is split, and a scripted model does not say "
                        "where its shards lie. Follow the model that it was traced from: the two "
                        "share their memory."
                    )
                found.add_table(prefix + name, object())
                region = Region.whole(prefix + name, rows, dim)
                found.shards.append(QuantizedShard(region, tbe, index, parts[index]))


def _kernels(module: nn.Module) -> list[Any]:
    holders = [child for name, child in module.named_children() if name in _HOLDERS]
    below = (each for holder in holders for each in holder.modules())
    return [each for each in below if each.original_name == QUANTIZED_TBE]
