import torch
from torch import nn

from deltastore import Checkpointer, DeltaStore
from deltastore.tables import Region, Shard, TableKind, kinds


class Memory(nn.Module):
    """Keeps its rows outside `state_dict`."""

    def __init__(self):
        super().__init__()
        self.rows = torch.randn(50, 4)


class MemoryShard(Shard):
    def __init__(self, name, module):
        super().__init__(Region.whole(name, *module.rows.shape))
        self.module = module

    def tensors(self):
        return {"weight": self.module.rows}


class MemoryKind(TableKind):
    def matches(self, module):
        return isinstance(module, Memory)

    def add_tables(self, site, found):
        if found.add_table(site.name, site.module.rows):
            found.shards.append(MemoryShard(site.name, site.module))


def test_a_new_kind_of_table_needs_only_its_line_in_the_list(url, monkeypatch):
    monkeypatch.setattr(kinds, "KINDS", (*kinds.KINDS, MemoryKind()))
    saved, fresh = (nn.ModuleDict({"memory": Memory()}) for _ in range(2))
    with Checkpointer(saved, url) as checkpointer:
        checkpointer.save(0)
        saved.memory.rows[[3, 9]] += 1
        assert checkpointer.save(1).result().rows == 2
    with Checkpointer(fresh, url) as checkpointer:
        checkpointer.restore()
    assert list(DeltaStore(url).tables()) == ["memory"]
    assert torch.equal(fresh.memory.rows, saved.memory.rows)
