"""A user's own kind of table: a dict of rows, with a count of updates as its optimizer state."""

import torch
import torch.distributed as dist
from torch import nn

from deltastore import KeyedTable, register_table_kind


class HashTable(nn.Module):
    def __init__(self, reports=False, dim=4):
        super().__init__()
        self.rows, self.dim, self.changed = {}, dim, set() if reports else None
        self.scale = nn.Parameter(torch.ones(()))

    def update(self, keys, by=1.0):
        for key in filter(is_own, keys):
            weight, count = self.rows.get(key, (torch.full((self.dim,), float(key % 97)), 0))
            self.rows[key] = weight + by, count + 1
            if self.changed is not None:
                self.changed.add(key)

    def evict(self, keys):
        for key in keys:
            self.rows.pop(key, None)

    def contents(self, counts=True):
        return {k: (w.tolist(), n if counts else 0) for k, (w, n) in sorted(self.rows.items())}


def is_own(key):
    return not dist.is_initialized() or key % dist.get_world_size() == dist.get_rank()


class HashAdapter(KeyedTable):
    def __init__(self, module):
        self.module = module

    def keys(self):
        return torch.tensor(list(self.module.rows), dtype=torch.int64)

    def read(self, keys):
        rows = [self.module.rows[key] for key in keys.tolist()]
        self.module.rows_read = getattr(self.module, "rows_read", 0) + len(rows)
        weights = torch.stack([w for w, _ in rows]) if rows else torch.empty(0, self.module.dim)
        return {"weight": weights, "count": torch.tensor([n for _, n in rows], dtype=torch.int64)}

    def write(self, keys, columns):
        counts = columns["count"].tolist() if "count" in columns else [0] * len(keys)
        for key, weight, count in zip(keys.tolist(), columns["weight"], counts, strict=True):
            self.module.rows[key] = weight.clone(), count

    def delete(self, keys):
        for key in keys.tolist():
            del self.module.rows[key]

    def owns(self, keys):
        return torch.tensor(list(map(is_own, keys.tolist())), dtype=torch.bool)

    def changed_keys(self):
        if self.module.changed is None:
            return None
        keys, self.module.changed = self.module.changed, set()
        return torch.tensor(list(keys), dtype=torch.int64)


register_table_kind(HashTable, HashAdapter)


def hashed(**options):
    return nn.ModuleDict({"users": HashTable(**options)})
