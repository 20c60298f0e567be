"""`check_table_kind` passes a sound adapter, and names the fault of each broken one."""

import pytest
import torch

from deltastore import register_table_kind
from deltastore.testing import check_table_kind
from tests.support.hash_table import HashAdapter, HashTable


def train(table, step):
    table.update([0, step + 1, step + 2], by=torch.rand(()) + len(table.rows) + counts(table))
    table.evict([step])


def counts(table):
    return sum(count for _, count in table.rows.values())


@pytest.mark.parametrize("reports", [False, True])
def test_a_sound_adapter_passes(reports):
    check_table_kind(lambda: HashTable(reports), train)


class Forgets(HashAdapter):
    def read(self, keys):
        return {"weight": super().read(keys)["weight"]}


class Touches(HashAdapter):
    def read(self, keys):
        self.module.update(keys.tolist())
        return super().read(keys)


class Silent(HashAdapter):
    def changed_keys(self):
        return torch.tensor([0])


class Keeps(HashAdapter):
    def delete(self, keys):
        pass


class Borrows(HashAdapter):
    def write(self, keys, columns):
        super().write(keys, columns)
        for key, weight in zip(keys.tolist(), columns["weight"], strict=True):
            self.module.rows[key] = weight, self.module.rows[key][1]


@pytest.mark.parametrize(
    ("adapter", "fault"),
    [
        (Forgets, "leave out some state"),
        (Touches, "changes the table"),
        (Silent, "`changed_keys` misses"),
        (Keeps, "`delete`"),
        (Borrows, "must copy"),
    ],
)
def test_a_broken_one_is_told_why(adapter, fault):
    class Broken(HashTable):
        pass

    register_table_kind(Broken, adapter)
    with pytest.raises(AssertionError, match=fault):
        check_table_kind(Broken, train)
