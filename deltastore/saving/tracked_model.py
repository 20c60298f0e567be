"""A model with a tracker on each shard, kept current as the model is rebuilt."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, Literal, get_args

from torch import Tensor, nn

from deltastore.errors import InvalidInputError, NotFoundError, UnsupportedError
from deltastore.model import LiveModel, discover
from deltastore.saving.cost_warnings import CostWarnings
from deltastore.saving.layout import Layout, LocalLayout, merge_layouts
from deltastore.saving.ranks import Ranks
from deltastore.saving.selection import ChangedRows
from deltastore.store import Selection, between, check_name, distinct, to_choice, to_ids
from deltastore.store.format import FROZEN, WEIGHT, Column
from deltastore.store.read import Snapshot
from deltastore.tables import Region, Shard
from deltastore.trackers import Scan, Tracker

Track = Literal["auto", "compare", "marks"]


class TrackedModel:
    """After `refresh`, `live` is the model, `shards` this rank's, and `layout` that of all ranks.

    A region keeps its tracker, whichever tensors hold it, unless that has hooks which are lost.
    """

    live: LiveModel

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        ranks: Ranks,
        view: Callable[[Shard], Shard] | None,
        track: str,
    ) -> None:
        self._track = to_choice(track, "track", get_args(Track))
        given = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        self._optimizers = [each for each in given if each is not None]
        self._model, self._ranks, self._view = model, ranks, view
        self._trackers: dict[tuple[Region, Hashable], Tracker] = {}
        self._closing: list[Tracker] = []
        self._local = LocalLayout([], frozenset(), {})
        self._merged: LocalLayout | None = None
        self._warnings = CostWarnings()
        self.shards: list[tuple[Shard, Tracker]] = []
        self.columns: dict[Region, dict[str, Column]] = {}
        self.layout = Layout({}, {})

    def refresh(self) -> None:
        """Walks the model again. All ranks call it together."""
        if self._ranks.agree(self.walk, any):
            self.merge_layouts()

    def walk(self) -> bool:
        """If it returns True on any rank, tables have changed shape: all call `merge_layouts`."""
        live = self.live = discover(self._model, self._optimizers, getattr(self, "live", None))
        live.flush()
        shards = list(map(self._view, live.shards)) if self._view else live.shards
        tables = live.tables if live.local_modules else ()
        local_only = frozenset(name for name in tables if live.local_module_of(name) is not None)
        self.columns = {shard.region: shard.columns() for shard in shards}
        stored = {shard.region: shard.as_stored(self.columns[shard.region]) for shard in shards}
        self._local = LocalLayout(live.tables, local_only, stored)
        self._attach(shards)
        return self._local != self._merged

    def merge_layouts(self) -> None:
        self._merged = None
        self.layout = self._ranks.agree(lambda: self._local, merge_layouts)
        for shard, _ in self.shards:
            if shard.region in self.layout.writers:
                _check_in_memory(shard, "several ranks train copies of it")
        self._merged = self._local

    def to_restore_into(self, snapshot: Snapshot) -> LiveModel:
        """The model, with its optimizers sorted as the release that saved the version did."""
        if FROZEN in snapshot.dense():
            return self.live
        return discover(self._model, self._optimizers, self.live, as_first_release=True)

    def writes(self, shard: Shard) -> bool:
        """Of the ranks that hold a shard, one writes it."""
        return self.layout.writers.get(shard.region, self._ranks.rank) == self._ranks.rank

    def mark_dirty(self, table: str, ids: Any) -> None:
        """`ids` are those of the whole table, or None for all."""
        check_name(table, "table")
        if table not in self.layout.tables:
            raise NotFoundError(
                f"The model has no table {table!r}. It has {list(self.layout.tables)}."
            )
        rows = self.layout.tables[table].rows
        if ids is not None:
            on_device = isinstance(ids, Tensor) and not ids.is_meta
            ids = distinct(to_ids(ids.cpu() if on_device else ids, "ids"))
            if len(ids) and rows is not None and not 0 <= ids[0] <= ids[-1] < rows:
                raise InvalidInputError(f"Table {table!r} has only the ids 0 to {rows - 1}.")
        for shard, tracker in self.shards:
            if shard.region.table == table and (ids is not None or tracker.has_hooks):
                own = shard.region.rows
                tracker.mark(None if ids is None else ids[between(ids, own[0], own[-1])] - own[0])

    def start_scan(self, scan: Scan, whole: Collection[str] = ()) -> None:
        """Of the shards that this rank writes. The tables in `whole` need none."""
        for shard, tracker in self.shards:
            if shard.region.table in whole or not self.writes(shard):
                tracker.forget()
            if self.writes(shard):
                tracker.start(scan, shard.in_memory())

    def take(self, whole: Collection[str]) -> list[ChangedRows]:
        """Call it once the scan has run. The tables in `whole` count as changed throughout."""
        changes = []
        for shard, tracker in self._written():
            (ids, gathered), region = tracker.take(), shard.region
            is_whole = region.table in whole
            if is_whole:
                ids, gathered = range(len(region.rows)), None
            changes.append(
                ChangedRows(shard, tracker, ids, is_whole, tracker.never_saved, gathered)
            )
        self._warnings.note(changes)
        return changes

    def known_changes(self) -> list[tuple[Shard, Tracker, Selection]]:
        """For each shard that this rank writes, the rows that a save would take now."""
        scan = Scan()
        self.start_scan(scan)
        scan.run()
        return [(shard, tracker, tracker.take()[0]) for shard, tracker in self._written()]

    def mark_saved(self) -> None:
        for _, tracker in self.shards:
            tracker.mark_saved()

    def reset(self) -> None:
        """Says that the tables now equal a stored version."""
        scan = Scan()
        for shard, tracker in self._written():
            tracker.note_all(scan, shard.in_memory())
        scan.run()
        self.known_changes()  # This empties the hooks' masks and logs. It scans no row again.
        self.mark_saved()

    def close(self) -> None:
        self._attach([])

    def _written(self) -> list[tuple[Shard, Tracker]]:
        return [(shard, tracker) for shard, tracker in self.shards if self.writes(shard)]

    def _attach(self, shards: Sequence[Shard]) -> None:
        marks = self._track == "marks"
        keys = [(shard.region, shard.hooked_on(marks=marks)) for shard in shards]
        for key in self._trackers.keys() - set(keys):
            self._closing.append(self._trackers[key])
            del self._trackers[key]
        while self._closing:  # A close that is interrupted is made again.
            self._closing[-1].close()
            self._closing.pop()
        attached = []
        for key, shard in zip(keys, shards, strict=True):
            if key not in self._trackers:
                if self._track == "compare":
                    _check_in_memory(shard, 'track="compare" trusts no hook. Use track="auto"')
                self._trackers[key] = shard.track(marks=marks)
            attached.append((shard, self._trackers[key]))
        self.shards = attached


def _check_in_memory(shard: Shard, why: str) -> None:
    if WEIGHT not in shard.tensors():
        raise UnsupportedError(
            f"SSD table {shard.region.table!r} is too large to compare, and {why}."
        )
