"""Kinds of table that users register: anything that can list, read, write and delete by key."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from deltastore.devices import Download, dtype_name, to_numpy, to_torch
from deltastore.errors import InvalidInputError, UnsupportedError
from deltastore.storage import Array, Ids
from deltastore.store import (
    Selection,
    as_ids,
    check_name,
    distinct,
    in_batches,
    merge_sorted,
    to_ids,
)
from deltastore.store.format import DELETED, IDS, WEIGHT, Column
from deltastore.tables.kind import Inventory, Site, TableKind
from deltastore.tables.shard import Region, Shard
from deltastore.trackers import KeyTracker, Tracker

_MOST_KEYS = (1 << 63) - 1
_KEYS_AT_ONCE = 1 << 16
_NO_KEYS = np.empty(0, np.int64)


class KeyedTable(ABC):
    """One table of a module, as this rank has it. Keys are int64 tensors on the CPU, of any sign.

    All calls come from the thread that saves or loads, between training steps.
    """

    @abstractmethod
    def keys(self) -> Tensor:
        """All that have a row on this rank, in any order."""

    @abstractmethod
    def read(self, keys: Tensor) -> Mapping[str, Tensor]:
        """By column, a tensor with a row for each of those keys, all of which exist.

        One column is "weight". The others are all else that a row has, such as optimizer state. A
        call with no keys tells their dtypes and shapes. Reading must change nothing.
        """

    @abstractmethod
    def write(self, keys: Tensor, columns: Mapping[str, Tensor]) -> None:
        """Adds or overwrites rows, and copies what it keeps. A server gets only "weight"."""

    @abstractmethod
    def delete(self, keys: Tensor) -> None:
        """Removes rows, all of which exist."""

    def owns(self, keys: Tensor) -> Tensor:
        """For each key, whether it belongs on this rank. Needed to save from several ranks."""
        return torch.ones(len(keys), dtype=torch.bool, device="cpu")

    def changed_keys(self) -> Tensor | None:
        """At least those whose rows have changed since the last call. With None, all are read."""
        return None


Adapter = Callable[[Any], KeyedTable | Mapping[str, KeyedTable]]
_adapters: dict[type, Adapter] = {}
# A Checkpointer and a Publisher must both hear of what either is told.
_listeners = weakref.WeakKeyDictionary[nn.Module, dict[str, "weakref.WeakSet[_Reports]"]]()


def register_table_kind(module_class: type[nn.Module], adapter: Adapter) -> None:
    """Has modules of that class, and of its subclasses, saved and served as keyed tables.

    `adapter(module)` returns a `KeyedTable`, which gets the module's name, or several by name. The
    module's own `state_dict` is saved as dense state, so it should leave the rows out.
    """
    if not (isinstance(module_class, type) and issubclass(module_class, nn.Module)):
        raise InvalidInputError(
            f"module_class must be a class of modules, not {module_class!r:.60}."
        )
    if not callable(adapter):
        raise InvalidInputError(f"adapter must be a class or a function, not {adapter!r:.60}.")
    _adapters[module_class] = adapter


def tables_of_module(module: nn.Module) -> Mapping[str, KeyedTable]:
    """By their names within it."""
    adapter = next((_adapters[kind] for kind in type(module).__mro__ if kind in _adapters), None)
    if adapter is None:
        raise InvalidInputError(f"Call register_table_kind for {type(module).__name__} first.")
    found = adapter(module)
    tables = found if isinstance(found, Mapping) else {"": found}
    if not all(isinstance(table, KeyedTable) for table in tables.values()):
        raise InvalidInputError(f"The adapter of {type(module).__name__} must return KeyedTables.")
    return tables


class RegisteredKinds(TableKind):
    def matches(self, module: nn.Module) -> bool:
        return bool(_adapters) and isinstance(module, tuple(_adapters))

    def add_tables(self, site: Site, found: Inventory) -> None:
        tables = found.keep(site.module, partial(tables_of_module, site.module))
        for name, table in tables.items():
            full_name = f"{site.prefix}{name}".removesuffix(".")
            if found.add_table(full_name, table):
                found.fused.add(id(table))
                listeners = _listeners.setdefault(site.module, {}).setdefault(
                    name, weakref.WeakSet()
                )
                found.shards.append(KeyedShard(full_name, table, listeners))


class _Reports:
    """What a table has reported since one tracker last asked. None stands for everything."""

    def __init__(self) -> None:
        self.keys: Ids | None = None

    def add(self, keys: Ids | None) -> None:
        self.keys = None if keys is None or self.keys is None else merge_sorted([self.keys, keys])


class KeyedShard(Shard):
    can_delete = True

    def __init__(
        self, name: str, table: KeyedTable, listeners: "weakref.WeakSet[_Reports]"
    ) -> None:
        self._table, self._listeners = table, listeners
        sample = table.read(torch.from_numpy(_NO_KEYS))
        self._columns = {n: Column(dtype_name(t), tuple(t.shape[1:])) for n, t in sample.items()}
        for column in self._columns:
            check_name(column, "column")
        weight = self._columns.get(WEIGHT)
        if weight is None or len(weight.shape) != 1 or self._columns.keys() & {IDS, DELETED}:
            raise InvalidInputError(
                f"Table {name!r} needs a column {WEIGHT!r} of vectors, and none called {IDS!r} or "
                f"{DELETED!r}. It has {list(sample)}."
            )
        is_split = (
            type(table).owns is not KeyedTable.owns
            and dist.is_available()
            and dist.is_initialized()
        )
        region = Region.whole(name, _MOST_KEYS, weight.width)
        super().__init__(region._replace(keyed=True, owner=dist.get_rank() if is_split else 0))

    def tensors(self) -> dict[str, Tensor]:
        return {}

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def columns(self) -> dict[str, Column]:
        return self._columns

    def hooked_on(self, *, marks: bool) -> Hashable:
        return id(self._table)

    def track(self, *, marks: bool) -> Tracker:
        self._listeners.add(reports := _Reports())

        def reported() -> Ids | None:
            changed = self._table.changed_keys()
            self._tell_all(None if changed is None else distinct(self._to_ids(changed)))
            keys, reports.keys = reports.keys, _NO_KEYS
            return keys

        return KeyTracker(self._own_keys, partial(self._rows, names=list(self._columns)), reported)

    def existing(self) -> Ids:
        return distinct(self._to_ids(self._table.keys()))

    def owned(self, ids: Selection) -> Ids:
        keys = as_ids(ids)
        return keys[to_numpy(self._table.owns(torch.tensor(keys, device="cpu")).cpu())]

    def view(self, ids: Selection) -> None:
        return None

    def start_read(self, ids: Selection, out: Mapping[str, Array], download: Download) -> None:
        for start in range(0, len(ids), _KEYS_AT_ONCE):
            some = slice(start, start + _KEYS_AT_ONCE)
            for name, values in self._rows(as_ids(ids[some]), list(out)).items():
                out[name][some] = values

    def write(self, ids: Selection, values: Mapping[str, Array]) -> None:
        self._tell_all(as_ids(ids))
        for start in range(0, len(ids), _KEYS_AT_ONCE):
            some = slice(start, start + _KEYS_AT_ONCE)
            columns = {name: to_torch(array[some]) for name, array in values.items()}
            self._table.write(torch.tensor(as_ids(ids[some]), device="cpu"), columns)

    def delete(self, ids: Ids) -> None:
        for keys in in_batches(ids, _KEYS_AT_ONCE):
            self._table.delete(torch.tensor(keys, device="cpu"))

    def _own_keys(self) -> Ids:
        keys = self.existing()
        if len(self.owned(keys)) < len(keys):
            raise UnsupportedError(
                f"Table {self.region.table!r} has keys that `owns` gives to another rank, such as "
                f"{np.setdiff1d(keys, self.owned(keys))[0]}. They would not come back here."
            )
        return keys

    def _rows(self, keys: Ids, names: list[str]) -> dict[str, Array]:
        found, rows = self._table.read(torch.tensor(keys, device="cpu")), {}
        for name in names:
            tensor, column = found[name].detach().cpu(), self._columns[name]
            if (dtype_name(tensor), *tensor.shape) != (column.dtype, len(keys), *column.shape):
                raise InvalidInputError(
                    f"Table {self.region.table!r} gave {dtype_name(tensor)}{list(tensor.shape)} "
                    f"for {len(keys)} keys of its column {name!r}, which is {column}."
                )
            rows[name] = to_numpy(tensor)
        return rows

    def _to_ids(self, keys: Tensor) -> Ids:
        return to_ids(keys.cpu(), f"The keys of table {self.region.table!r}")

    def _tell_all(self, keys: Ids | None) -> None:
        for listener in self._listeners:
            listener.add(keys)
