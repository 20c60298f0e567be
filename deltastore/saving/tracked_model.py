"""A model with a tracker on each shard, kept current as the model is rebuilt."""

import logging
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from deltastore.errors import InvalidInputError, NotFoundError
from deltastore.model.live_model import LiveModel
from deltastore.saving.layout import Layout, LocalLayout, merge
from deltastore.saving.ranks import Ranks
from deltastore.storage.parallel import thread_pool
from deltastore.store.arguments import to_ids
from deltastore.store.selection import Selection, between
from deltastore.tables.shard import Region, Shard
from deltastore.trackers.tracker import Tracker

log = logging.getLogger("deltastore")


class TrackedModel:
    def __init__(
        self, model: nn.Module, optimizer: Any, ranks: Ranks, view: Callable[[Shard], Shard]
    ) -> None:
        given = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        self._optimizers = [each for each in given if each is not None]
        self._model, self._ranks, self._view = model, ranks, view
        self._trackers: dict[tuple[Region, Hashable], Tracker] = {}
        self._agreed: LocalLayout | None = None
        self._noted: set[tuple[str, str]] = set()
        self._live: LiveModel | None = None
        self.shards: list[tuple[Shard, Tracker]] = []
        self.layout = Layout({}, {})

    @property
    def live(self) -> LiveModel:
        assert self._live is not None
        return self._live

    def survey(self) -> None:
        """Looks at the model again. All ranks call it together."""
        local = LocalLayout([], {})

        def look() -> bool:
            nonlocal local
            self._live = LiveModel(self._model, self._optimizers, self._live)
            self._live.flush()
            shards = [self._view(shard) for shard in self._live.shards]
            local = LocalLayout(self._live.tables, {s.region: s.columns() for s in shards})
            self._attach(shards)
            return local != self._agreed

        if self._ranks.agree(look, any):
            self._agreed = None
            self.layout = self._ranks.agree(lambda: local, merge)
            self._agreed = local
        for shard, tracker in self.shards:
            if shard.region in self.layout.writers:
                tracker.compare("several ranks train copies of them")

    def writes(self, shard: Shard) -> bool:
        return self.layout.writers.get(shard.region, self._ranks.rank) == self._ranks.rank

    def mark_dirty(self, table: str, ids: Any) -> None:
        if table not in self.layout.tables:
            raise NotFoundError(f"The model has no table {table!r}. It has {self.live.tables}.")
        rows = self.layout.tables[table].rows
        if ids is not None:
            ids = np.unique(to_ids(ids.cpu() if isinstance(ids, torch.Tensor) else ids, "ids"))
            if len(ids) and rows is not None and not 0 <= ids[0] <= ids[-1] < rows:
                raise InvalidInputError(f"Table {table!r} has only the ids 0 to {rows - 1}.")
        for shard, tracker in self.shards:
            if shard.region.table == table:
                own = shard.region.rows
                tracker.mark(None if ids is None else ids[between(ids, own[0], own[-1])] - own[0])

    def take(self) -> list[Selection]:
        """The changed rows of each shard."""
        long = [tracker for _, tracker in self.shards if tracker.scans_long]
        with thread_pool(local=True) as pool:
            scans = {tracker: pool.submit(tracker.take) for tracker in long}
            rest = {tracker: tracker.take() for _, tracker in self.shards if tracker not in scans}
        return [scans[t].result() if t in scans else rest[t] for _, t in self.shards]

    def reset(self) -> None:
        """Says that the model now equals a stored version."""
        for _, tracker in self.shards:
            tracker.reset()

    def log_notes(self) -> None:
        """Says, once per table and reason, why saves cost more than they could."""
        news: dict[str, list[str]] = {}
        for shard, tracker in self.shards:
            note = (tracker.note or "", shard.region.table)
            if tracker.note and self.writes(shard) and note not in self._noted:
                self._noted.add(note)
                news.setdefault(tracker.note, []).append(shard.region.table)
        for reason, tables in news.items():
            log.warning("The tables %s %s.", tables, reason)

    def close(self) -> None:
        self._attach([])

    def _attach(self, shards: Sequence[Shard]) -> None:
        keys = [(shard.region, shard.identity()) for shard in shards]
        for key in self._trackers.keys() - set(keys):
            self._trackers.pop(key).close()
        for key, shard in zip(keys, shards, strict=True):
            if key not in self._trackers:
                self._trackers[key] = shard.track()
        self.shards = [
            (shard, self._trackers[key]) for key, shard in zip(keys, shards, strict=True)
        ]
