"""A model with a tracker on each shard, kept current as the model is rebuilt."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

from torch import Tensor, nn

from deltastore.errors import InvalidInputError, NotFoundError
from deltastore.model import LiveModel, discover
from deltastore.saving.cost_warnings import CostWarnings
from deltastore.saving.layout import Layout, LocalLayout, merge_layouts
from deltastore.saving.ranks import Ranks
from deltastore.saving.selection import ChangedRows
from deltastore.storage import Ids
from deltastore.store import between, check_name, distinct, to_choice, to_ids
from deltastore.store.format import FROZEN
from deltastore.store.read import Snapshot
from deltastore.tables import Region, Shard
from deltastore.trackers import Tracker, reset_all, take_all


class TrackedModel:
    """After `refresh`, `live` is the model, `shards` this rank's, and `layout` that of all ranks.

    A shard keeps its tracker for as long as its `rebuild_key` stays the same.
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
        self._compare = to_choice(track, "track", ("auto", "compare")) == "compare"
        given = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        self._optimizers = [each for each in given if each is not None]
        self._model, self._ranks, self._view = model, ranks, view
        self._trackers: dict[tuple[Region, Hashable], Tracker] = {}
        self._closing: list[Tracker] = []
        self._local = LocalLayout([], frozenset(), {})
        self._merged: LocalLayout | None = None
        self._warnings = CostWarnings()
        self.shards: list[tuple[Shard, Tracker]] = []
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
        local_only = frozenset(
            name for name in live.tables if live.local_module_of(name) is not None
        )
        self._local = LocalLayout(live.tables, local_only, {s.region: s.columns() for s in shards})
        self._attach(shards)
        if self._local != self._merged:
            return True
        self._compare_replicas()
        return False

    def merge_layouts(self) -> None:
        self._merged = None
        self.layout = self._ranks.agree(lambda: self._local, merge_layouts)
        self._merged = self._local
        self._compare_replicas()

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
            if shard.region.table == table:
                own = shard.region.rows
                tracker.mark(None if ids is None else ids[between(ids, own[0], own[-1])] - own[0])

    def take(self, whole: Collection[str]) -> tuple[list[ChangedRows], dict[Region, Ids]]:
        """For each shard that this rank writes: the changed rows, and the ids that are gone.

        The tables in `whole` count as changed throughout.
        """
        taken, deleted = [], {}
        changed = take_all([tracker for _, tracker in self.shards])
        for (shard, tracker), ids in zip(self.shards, changed, strict=True):
            region = shard.region
            if not self.writes(shard):
                continue
            if region.table in whole:
                ids = range(len(region.rows))
            else:
                deleted[region] = tracker.deleted + region.rows.start
            change = ChangedRows(shard, ids, region.table in whole, tracker.never_saved)
            taken.append((change, tracker))
        self._warnings.note(taken)
        return [change for change, _ in taken], deleted

    def mark_saved(self) -> None:
        for _, tracker in self.shards:
            tracker.mark_saved()

    def reset(self) -> None:
        """Says that the tables now equal a stored version."""
        reset_all([tracker for _, tracker in self.shards])

    def close(self) -> None:
        self._attach([])

    def _compare_replicas(self) -> None:
        for shard, tracker in self.shards:
            if shard.region in self.layout.writers and not self._compare:
                tracker.use_comparing("several ranks train copies of them")

    def _attach(self, shards: Sequence[Shard]) -> None:
        keys = [(shard.region, shard.rebuild_key()) for shard in shards]
        for key in self._trackers.keys() - set(keys):
            self._closing.append(self._trackers[key])
            del self._trackers[key]
        while self._closing:  # A close that is interrupted is made again.
            self._closing[-1].close()
            self._closing.pop()
        attached = []
        for key, shard in zip(keys, shards, strict=True):
            if key not in self._trackers:
                self._trackers[key] = shard.track(compare=self._compare)
            attached.append((shard, self._trackers[key]))
        self.shards = attached
