"""Kinds of table that users register: anything that can list, read, write and delete by key."""

import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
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
from deltastore.store.format import DELETED, IDS, OPTIMIZER, WEIGHT, Column, Encoded, weight_key
from deltastore.store.read import DenseState
from deltastore.tables.dynamicemb import KERNEL, dynamic_tables
from deltastore.tables.keyed_table import KeyedTable
from deltastore.tables.kind import Inventory, Site, TableKind
from deltastore.tables.optimizer_state import StatePlan, load_options, options_of, stored_entry
from deltastore.tables.shard import Region, Shard
from deltastore.tables.tensors import encode_value
from deltastore.trackers import KeyTracker, Tracker

_MOST_KEYS = (1 << 63) - 1
_KEYS_AT_ONCE = 1 << 16
_NO_KEYS = np.empty(0, np.int64)


Adapter = Callable[[Any], KeyedTable | Mapping[str, KeyedTable]]
# By class, or by its name for a library that may be absent.
_adapters: dict[type | str, Adapter] = {KERNEL: dynamic_tables}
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


def adapter_of(module: object) -> Adapter | None:
    keys: Iterator[type | str] = (k for c in type(module).__mro__ for k in (c, c.__name__))
    return next((_adapters[key] for key in keys if key in _adapters), None)


def tables_of_module(module: nn.Module) -> Mapping[str, KeyedTable]:
    """By their names within it. A module of no registered kind has none."""
    adapter = adapter_of(module)
    found = {} if adapter is None else adapter(module)
    tables = found if isinstance(found, Mapping) else {"": found}
    if not all(isinstance(table, KeyedTable) for table in tables.values()):
        raise InvalidInputError(f"The adapter of {type(module).__name__} must return KeyedTables.")
    return tables


def keyed_tables_in(model: nn.Module) -> dict[str, KeyedTable]:
    return {
        f"{path}.{name}".strip("."): table
        for path, module in model.named_modules()
        for name, table in tables_of_module(module).items()
    }


class RegisteredKinds(TableKind):
    def matches(self, module: nn.Module) -> bool:
        return adapter_of(module) is not None

    def add_tables(self, site: Site, found: Inventory) -> None:
        for name, table in found.keep(site.module, partial(tables_of_module, site.module)).items():
            full_name = f"{site.prefix}{name}".removesuffix(".")
            if found.add_table(full_name, table):
                found.fused.add(id(table))
                found.shards.append(keyed_shard(site.module, name, full_name, found))


def keyed_shard(
    module: nn.Module,
    name: str,
    full_name: str,
    found: Inventory,
    groups: Sequence[dict[str, Any]] = (),
) -> Shard:
    """`groups` are those of TorchRec's optimizers, if the module is a kernel in a collection."""
    table = found.keep(module, partial(tables_of_module, module))[name]
    if groups or type(table).state_dict is not KeyedTable.state_dict:
        found.states[weight_key(full_name)] = _KeyedState(table, groups)
    listeners = _listeners.setdefault(module, {}).setdefault(name, weakref.WeakSet())
    return KeyedShard(full_name, table, listeners)


@dataclass(frozen=True)
class _KeyedState:
    table: KeyedTable
    groups: Sequence[dict[str, Any]]

    def capture(self, name: str) -> dict[str, Encoded]:
        groups = list(map(options_of, self.groups))
        entry = {"kind": "registered", "own": groups, "kernel": self.table.state_dict()}
        return {OPTIMIZER + name: encode_value(entry, f"The state of {name!r}")}

    def plan(self, name: str, dense: DenseState, columns: Mapping[str, Column]) -> StatePlan:
        entry = stored_entry(name, dense, "registered")

        def apply() -> None:
            for group, options in zip(self.groups, entry["own"], strict=False):
                load_options(group, options)
            self.table.load_state_dict(entry["kernel"])

        return StatePlan(apply)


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
