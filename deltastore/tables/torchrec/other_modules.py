"""Any other of TorchRec's sharded modules. One whose rows are out of reach is refused."""

from collections.abc import Sequence

from torch import nn

from deltastore.errors import UnsupportedError
from deltastore.tables.classes import is_a
from deltastore.tables.kind import Site, TableKind
from deltastore.tables.torchrec.kernels import KernelModule

# All their state is in `state_dict`, or in modules below them that are known.
_HARMLESS = (
    "ShardedFeatureProcessedEmbeddingBagCollection",
    "ShardedManagedCollisionCollection",
    "ShardedTensorPool",
    "ShardedKeyedJaggedTensorPool",
)


class OtherShardedModule(TableKind):
    """Such a module is accepted if it is around one of the `known` kinds that hold kernels."""

    def __init__(self, known: Sequence[TableKind]) -> None:
        self._known = [kind for kind in known if isinstance(kind, KernelModule)]

    def matches(self, module: nn.Module) -> bool:
        return is_a(module, "ShardedModule") and not is_a(module, *_HARMLESS)

    def rewrites_tables_below(self, site: Site) -> bool:
        kind = type(site.module).__name__
        if not any(each.matches(child) for each in self._known for child in site.module.children()):
            raise UnsupportedError(
                f"{site.name or 'The model'} is a {kind}, whose rows deltastore cannot reach. "
                "Use an EmbeddingBagCollection or an EmbeddingCollection."
            )
        return True
