"""A model with a tracker on each shard, kept current as the model is rebuilt."""

import itertools
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial
from typing import Any, Literal, get_args

import numpy as np
from torch import Tensor, nn

from deltastore.errors import InvalidInputError, NotFoundError, UnsupportedError
from deltastore.loading import differing_rows
from deltastore.model import LiveModel
from deltastore.ranks import Ranks
from deltastore.saving.cost_warnings import CostWarnings
from deltastore.saving.layout import Layout, LocalLayout, merge_layouts
from deltastore.saving.selection import ChangedRows
from deltastore.storage import Ids
from deltastore.store import (
    Selection,
    as_ids,
    between,
    check_name,
    distinct,
    merge_sorted,
    to_choice,
    to_ids,
)
from deltastore.store.format import WEIGHT, Column
from deltastore.store.read import Snapshot
from deltastore.tables import Region, Shard
from deltastore.trackers import Scan, Tracker, digest_of_rows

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
        self._walk = partial(LiveModel, model, [each for each in given if each is not None])
        self._ranks, self._view = ranks, view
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
        live = self.live = self._walk(getattr(self, "live", None))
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
            if shard.region in self.layout.writers and shard.region.owner is not None:
                raise UnsupportedError(
                    f"Several ranks have table {shard.region.table!r}, so its KeyedTable needs "
                    "`owns`, to say which keys belong on each."
                )
            if shard.region in self.layout.writers:
                _check_in_memory(shard, "several ranks train copies of it")
        self._merged = self._local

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
                own, start = shard.region.ids, shard.region.rows.start
                tracker.mark(None if ids is None else ids[between(ids, own[0], own[-1])] - start)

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
            (ids, batches), region = tracker.take(), shard.region
            is_whole = region.table in whole
            if is_whole:
                ids, batches = range(len(region.rows)), None
            columns, is_new = self.columns[region], tracker.never_saved
            changes.append(ChangedRows(shard, tracker, columns, ids, is_whole, is_new, batches))
        self._warnings.note(changes)
        return changes

    def replica_digests(self) -> dict[Region, bytes]:
        """Of the shards that other ranks hold too."""
        return {
            shard.region: digest_of_rows(
                [column for n, column in shard.in_memory().items() if n not in shard.per_replica]
            )
            for shard, _ in self.shards
            if shard.region in self.layout.writers
        }

    def audit(self, open_baseline: Callable[[], Snapshot]) -> dict[str, int]:
        """Marks the rows that changed unnoticed, and counts them by table. All ranks call it."""
        self.refresh()
        return self._ranks.agree(lambda: self._mark_missed(open_baseline()), _count_by_table)

    def mark_saved(self) -> None:
        for _, tracker in self.shards:
            tracker.mark_saved()

    def reset(self) -> None:
        """Says that the tables now equal a stored version."""
        scan = Scan()
        for shard, tracker in self._written():
            tracker.note_all(scan, shard.in_memory())
        scan.run()
        self._known_changes()  # This empties the hooks' masks and logs. It scans no row again.
        self.mark_saved()

    def close(self) -> None:
        self._attach([])

    def _mark_missed(self, baseline: Snapshot) -> list[tuple[str, Ids]]:
        """Returns each shard's table, with the ids in the whole table."""
        missed = []
        for shard, tracker, known in self._known_changes():
            region = shard.region
            reshaped = baseline.tables.get(region.table) != self.layout.tables[region.table]
            if reshaped or len(known) == len(region.rows):
                continue  # The next save has the whole shard anyway.
            ids = np.setdiff1d(differing_rows(baseline, shard), as_ids(known), assume_unique=True)
            tracker.mark(ids)
            missed.append((region.table, ids + region.rows.start))
        return missed

    def _known_changes(self) -> list[tuple[Shard, Tracker, Selection]]:
        """For each shard that this rank writes, the rows that a save would take now."""
        scan = Scan()
        self.start_scan(scan)
        scan.run()
        return [(shard, tracker, tracker.take()[0]) for shard, tracker in self._written()]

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


def _count_by_table(reports: list[list[tuple[str, Ids]]]) -> dict[str, int]:
    """A row that several ranks report, as column shards do, counts once."""
    by_table: dict[str, list[Ids]] = {}
    for table, ids in itertools.chain(*reports):
        if len(ids):
            by_table.setdefault(table, []).append(ids)
    return {table: len(merge_sorted(ids)) for table, ids in by_table.items()}


def _check_in_memory(shard: Shard, why: str) -> None:
    if WEIGHT not in shard.tensors() and shard.region.owner is None:
        raise UnsupportedError(
            f"SSD table {shard.region.table!r} is too large to compare, and {why}."
        )
