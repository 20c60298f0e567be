"""TorchRec's modules that hold no rows themselves, but stand around or beside those that do."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from deltastore.errors import UnsupportedError
from deltastore.tables.kind import Inventory, Site, TableKind
from deltastore.tables.tensors import is_a
from deltastore.tables.torchrec.kernels import KernelModule, StandIn

# All their state is in `state_dict`, or in modules below them that are known.
_HARMLESS = (
    "ShardedFeatureProcessedEmbeddingBagCollection",
    "ShardedManagedCollisionCollection",
    "ShardedTensorPool",
    "ShardedKeyedJaggedTensorPool",
)

MODEL_WRAPPERS = {"DistributedModelParallel": "_dmp_wrapped_module"}
"""Each wrapper's class, and the attribute that has the module inside."""


class Towers(TableKind):
    """A sharded tower is a collection and a dense module that live on one host.

    The ranks of other hosts have no trace of them. The collection is an ordinary sharded one, so
    this kind only gives both parts the names that they have in `state_dict`.
    """

    def matches(self, module: nn.Module) -> bool:
        return is_a(module, "ShardedEmbeddingTower", "ShardedEmbeddingTowerCollection")

    def stand_in(self, module: Any) -> nn.Module:
        stand_in = StandIn(module)
        if is_a(module, "ShardedEmbeddingTower"):
            stand_in._modules.update(embedding=module.embedding, interaction=module.interaction)
            return stand_in
        towers = stand_in._modules["towers"] = nn.ModuleDict()
        for index, embedding in module.embeddings.items():
            parts = {"embedding": embedding, "interaction": module.interactions[index]}
            towers[index] = nn.ModuleDict(parts)
        return stand_in

    def add_tables(self, site: Site, found: Inventory) -> None:
        if is_a(site.module, "ShardedEmbeddingTower"):
            here = [site.prefix] if site.module.embedding is not None else []
        else:
            here = [f"{site.prefix}towers.{index}." for index in site.module.embeddings]
        found.local_modules[site.prefix] = tuple(here)


class Itep(TableKind):
    """In-training embedding pruning, whose buffers map each unpruned id to a table's row.

    The buffers are dense state. The tables are in a collection beside this module.
    """

    def matches(self, module: nn.Module) -> bool:
        return is_a(module, "GenericITEPModule")

    def add_tables(self, site: Site, found: Inventory) -> None:
        keys = [site.prefix + name for name in site.module._buffers]
        if is_a(site.module, "RowwiseShardedITEPModule"):
            found.fixed_split.update(keys)  # Each rank's piece counts rows from its own shard.
        else:
            found.local_modules[site.prefix] = tuple(keys)
            found.beside_table.update(keys)

    def after_load(self, site: Site) -> None:
        site.module.last_pruned_iter = -1  # After a rollback, it would skip that pruning.


class OtherShardedModule(TableKind):
    """Any other is refused, unless it is around one of the `known` kinds that hold kernels."""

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


def warmup_state(wrapper: Any) -> Any:
    """`WarmupOptimizer` keeps its counter as the state of a parameter of its own making."""
    return wrapper.state.get(getattr(wrapper, "_warmup_param", None))


def set_warmup_state(wrapper: Any, state: Any) -> None:
    if state is not None:
        wrapper.state[wrapper._warmup_param] = state
    elif hasattr(wrapper, "_warmup_param"):
        wrapper.state.pop(wrapper._warmup_param, None)
