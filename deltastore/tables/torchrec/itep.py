"""In-training embedding pruning (ITEP), whose buffers map each unpruned id to a table's row."""

from torch import nn

from deltastore.tables.classes import is_a
from deltastore.tables.kind import Inventory, Site, TableKind


class Itep(TableKind):
    """The buffers are dense state. The tables are in a collection beside this module."""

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
