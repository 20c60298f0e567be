"""Managed collisions: the raw id in each slot, as more columns of the slot's table."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, Protocol

from torch import Tensor

from deltastore.storage.dtypes import Array
from deltastore.store.format.schema import Column, Slots
from deltastore.store.format.tagged_json import Tagged
from deltastore.store.selection import Selection
from deltastore.tables.shard import Shard
from deltastore.trackers.hook import listen
from deltastore.trackers.tracker import Tracker


class Collisions(Protocol):
    """One rank's managed collision module for one table."""

    def slots(self) -> Slots: ...

    def tensors(self) -> dict[str, Tensor]:
        """Columns with a row per slot."""

    def aliases(self, table: str) -> Mapping[str, Tagged]:
        """The module's `state_dict` keys that those columns stand for."""

    def hook(self, tracker: Tracker) -> None: ...

    def flush(self) -> None: ...

    def written(self) -> None: ...


class ManagedShard(Shard):
    """`evictor` is the sharded module that re-initialises the rows of evicted slots, if any."""

    def __init__(self, inner: Shard, collisions: Collisions, evictor: Any, short_name: str) -> None:
        super().__init__(replace(inner.region, slots=collisions.slots()))
        self._inner, self._collisions = inner, collisions
        self._evictor, self._short_name = evictor, short_name

    def tensors(self) -> dict[str, Tensor]:
        return self._inner.tensors() | self._collisions.tensors()

    def identity(self) -> Hashable:
        return self._inner.identity(), id(self._collisions)

    def hook(self, tracker: Tracker) -> None:
        def after_evict(_: None, evictions_per_table: Mapping[str, Tensor | None]) -> None:
            if (slots := evictions_per_table.get(self._short_name)) is not None:
                tracker.mark_on_device(slots)
            tracker.accept_writes()

        self._inner.hook(tracker)
        self._collisions.hook(tracker)
        if self._evictor is not None:
            tracker.on_close(listen(self._evictor, "_evict", after_evict, tracker.notice_writes))

    def columns(self) -> dict[str, Column]:
        return super().columns() | self._inner.columns()

    def view(self, ids: Selection) -> dict[str, Array] | None:
        return None if self._inner.view(ids) is None else super().view(ids)

    def write(self, ids: Selection, values: Mapping[str, Array]) -> None:
        own = self._collisions.tensors()
        super().write(ids, {name: array for name, array in values.items() if name in own})
        self._inner.write(ids, {name: array for name, array in values.items() if name not in own})

    def flush(self) -> None:
        self._inner.flush()
        self._collisions.flush()

    def written(self) -> None:
        super().written()
        self._inner.written()
        self._collisions.written()
