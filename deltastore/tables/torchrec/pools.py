"""TorchRec's pool of jagged tensors, sharded or not. Its values are dense state."""

from torch import nn

from deltastore.tables.classes import is_a
from deltastore.tables.kind import Site, TableKind


class JaggedPool(TableKind):
    def matches(self, module: nn.Module) -> bool:
        return is_a(module, "KeyedJaggedTensorPool", "ShardedKeyedJaggedTensorPool")

    def after_load(self, site: Site) -> None:
        """Lookups use offsets that the pool works out only when it is updated."""
        lookup = site.module._lookup
        lengths, offsets = lookup._infer_jagged_lengths_inclusive_offsets()
        lookup._jagged_lengths, lookup._jagged_offsets = lengths, offsets
