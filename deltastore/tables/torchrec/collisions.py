"""Managed collisions, which map raw ids to a table's rows. A row is then called a *slot*.

The raw id in each slot becomes one more column of the table, so both change in the same version.
"""

from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any, Protocol

from torch import Tensor, nn

from deltastore.devices import Download
from deltastore.errors import UnsupportedError
from deltastore.storage import Array, Ids
from deltastore.store import Selection
from deltastore.store.format import Column, Slots, Tagged
from deltastore.tables.kind import Inventory, Site, TableKind
from deltastore.tables.shard import Shard
from deltastore.tables.tensors import is_a
from deltastore.tables.torchrec.kernels import tables_attribute
from deltastore.tables.torchrec.mch import Mch
from deltastore.tables.torchrec.mpzch import Mpzch
from deltastore.tables.torchrec.ssd import SsdShard
from deltastore.trackers import MarkTracker, Tracker, listen

_SHARDED = "BaseShardedManagedCollisionEmbeddingCollection"


class ManagedCollisions(TableKind):
    """The module that joins a collection with the collision modules of its tables."""

    def matches(self, module: nn.Module) -> bool:
        return is_a(module, "BaseManagedCollisionEmbeddingCollection", _SHARDED)

    def amend_tables(self, site: Site, found: Inventory) -> None:
        attribute = tables_attribute(site.module._embedding_module)
        add_collisions(site, f"{site.prefix}_embedding_module.{attribute}.", found)


def add_collisions(site: Site, tables_prefix: str, found: Inventory) -> None:
    """Replaces the shard of each table that has a collision module with a `ManagedShard`."""
    modules = site.module._managed_collision_collection._managed_collision_modules
    evictor = site.module if is_a(site.module, _SHARDED) else None
    for short_name, module in modules.items():
        table = tables_prefix + short_name
        name = f"{site.prefix}_managed_collision_collection._managed_collision_modules.{short_name}"
        collisions = _collisions_of(module, name, table, found)
        shards = [shard for shard in found.shards if shard.region.table == table]
        if (
            len(shards) != 1
            or isinstance(shards[0], SsdShard)
            or len(shards[0].region.rows) != module.output_size()
        ):
            raise UnsupportedError(
                f"The slots of {name} are not the rows of {table!r}. Give the "
                "table zch_size rows, a fused or dense kernel, and no second name."
            )
        managed = ManagedShard(shards[0], collisions, evictor, short_name)
        found.shards[found.shards.index(shards[0])] = managed
        for key, alias in collisions.aliases(table).items():
            found.dense[f"{name}.{key}"] = alias


def is_collision_state(key: str) -> bool:
    """Whether a `state_dict` key belongs to a collision module."""
    return "_managed_collision_modules." in key


def _collisions_of(module: Any, name: str, table: str, found: Inventory) -> "Collisions":
    if is_a(module, "HashZchManagedCollisionModule"):
        return found.keep(module, partial(Mpzch, module))
    if is_a(module, "MCHManagedCollisionModule"):
        mch = found.keep((module, module._mch_sorted_raw_ids.device), partial(Mch, module))
        found.states[f"{table}.history"] = mch
        found.own_layout.add(f"{name}._output_segments_tensor")
        return mch
    raise UnsupportedError(
        f"{name} is a {type(module).__name__}, whose state deltastore does not know. "
        "Use HashZchManagedCollisionModule or MCHManagedCollisionModule."
    )


class Collisions(Protocol):
    """One rank's collision module for one table. Methods that `Shard` has too mean the same."""

    per_replica: tuple[str, ...]

    def slots(self) -> Slots: ...

    def tensors(self) -> dict[str, Tensor]:
        """Columns with a row per slot."""

    def aliases(self, table: str) -> Mapping[str, Tagged]:
        """The module's `state_dict` keys that those columns stand for."""

    def flush(self) -> None: ...

    def after_writes(self) -> None: ...


class ManagedShard(Shard):
    """A table's shard, with the columns of its collision module added.

    `evictor` is the sharded module that re-initialises the rows of evicted slots, if any.
    """

    def __init__(self, inner: Shard, collisions: Collisions, evictor: Any, short_name: str) -> None:
        super().__init__(inner.region._replace(slots=collisions.slots()))
        self._inner, self._collisions = inner, collisions
        self._evictor, self._short_name = evictor, short_name
        self.cache, self.per_replica = inner.cache, collisions.per_replica

    def tensors(self) -> dict[str, Tensor]:
        return self._inner.tensors() | self._collisions.tensors()

    def hooked_on(self, *, marks: bool) -> Hashable:
        return self._inner.hooked_on(marks=marks)

    def track(self, *, marks: bool) -> Tracker:
        """The collision module's columns are scanned in any case."""
        tracker = self._inner.track(marks=marks)
        if isinstance(tracker, MarkTracker) and self._evictor is not None:

            def after_evict(_: None, evictions_per_table: Mapping[str, Tensor | None]) -> None:
                slots = evictions_per_table.get(self._short_name)
                if slots is not None:
                    tracker.mask.mark(slots)

            tracker.on_close(listen(self._evictor, "_evict", after_evict))
        return tracker

    def why_all_rows_move(self) -> str | None:
        return self._inner.why_all_rows_move()

    def columns(self) -> dict[str, Column]:
        return super().columns() | self._inner.columns()

    def view(self, ids: Selection) -> dict[str, Array] | None:
        return None if self._inner.view(ids) is None else super().view(ids)

    def start_read(self, ids: Selection, out: Mapping[str, Array], download: Download) -> None:
        own = self._collisions.tensors()
        super().start_read(ids, {name: out[name] for name in out if name in own}, download)
        if out.keys() - own.keys():
            self._inner.start_read(ids, {n: out[n] for n in out if n not in own}, download)

    def write(self, ids: Selection, values: Mapping[str, Array]) -> None:
        own = self._collisions.tensors()
        super().write(ids, {name: array for name, array in values.items() if name in own})
        self._inner.write(ids, {name: array for name, array in values.items() if name not in own})

    def flush(self) -> None:
        self._inner.flush()
        self._collisions.flush()

    def after_writes(self) -> None:
        super().after_writes()
        self._inner.after_writes()
        self._collisions.after_writes()

    def forget_raw_ids(self, raw_ids: Ids) -> None:
        if isinstance(self._collisions, Mch):
            self._collisions.forget_seen(raw_ids)

    def after_move(self) -> None:
        assert isinstance(self._collisions, Mch)
        self._collisions.forget_history()
