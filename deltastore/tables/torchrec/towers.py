"""Sharded embedding towers. A tower is a collection and a dense module that live on one host.

The ranks of other hosts have no trace of them. The collection is an ordinary sharded one, so this
kind only gives both parts the names that they have in `state_dict`.
"""

from typing import Any

from torch import nn

from deltastore.tables.classes import is_a
from deltastore.tables.kind import Inventory, Site, TableKind
from deltastore.tables.torchrec.kernels import StandIn


class Towers(TableKind):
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
