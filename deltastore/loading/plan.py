"""A load that has been checked, and the one place where it is carried out."""

import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from torch import nn

from deltastore.loading.rows import Binding, ShardRows, load_rows
from deltastore.model import LiveModel
from deltastore.storage import run_all
from deltastore.store.read import Snapshot
from deltastore.tables import Action, Shard, caches_of

_WORTH_A_THREAD = 1 << 20


_loaded = weakref.WeakSet[nn.Module]()


def was_loaded(model: LiveModel) -> bool:
    """Whether this process has restored or loaded some of it from a store."""
    return any(site.module in _loaded for site, _ in model.tree.sites)


@dataclass
class LoadPlan:
    """Everything that a load will write to a model.

    Attributes:
        before_rows: Writes the dense state, and makes room for the optimizers' columns.
        streamed: Shards whose rows are read from `snapshot` while the plan is applied.
        fetched: Rows that have been read beforehand.
        after_rows: Runs the model's load hooks. Writes the optimizers, `state=` and the generators.
        skipped: What does not match and is left alone, each with the reason.
    """

    snapshot: Snapshot
    model: LiveModel
    before_rows: list[Action] = field(default_factory=list)
    streamed: list[Binding] = field(default_factory=list)
    fetched: list[ShardRows] = field(default_factory=list)
    after_rows: list[Action] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    def apply(self, on_rows_loaded: Action | None = None, *, flushed: bool = False) -> None:
        """Writes to the model. If it raises, the model is partly loaded.

        The rows come after the dense state, because loading that may reset a table. They come
        before the load hooks, which must see them. `on_rows_loaded` runs at the one moment when
        the tables are sure to equal the version: a hook may change them next.

        `flushed` says that the model has been flushed, and has not run since.
        """
        _loaded.update(site.module for site, _ in self.model.tree.sites)
        if not flushed:
            self.model.flush()  # Before any write, or a cache would put old rows over new ones.
        try:
            self._write(on_rows_loaded)
        finally:  # Whoever runs the model next may do so on another stream.
            self.model.wait_for_devices()

    def _write(self, on_rows_loaded: Action | None) -> None:
        for action in self.before_rows:
            action()
        written = {binding.shard for binding in self.streamed}
        written |= {rows.shard for rows in self.fetched}
        try:
            load_rows(self.snapshot, self.streamed)
            _write_fetched(self.fetched)
        finally:  # Caches and other trackers must hear of a partial load too.
            _after_writes(written)
        if on_rows_loaded is not None:
            on_rows_loaded()
        for action in self.after_rows:
            action()


def write_into(model: LiveModel, rows: Sequence[ShardRows]) -> None:
    """Only those rows, into a model that has been flushed."""
    rows = [each for each in rows if len(each.ids)]
    try:
        _write_fetched(rows)
    finally:
        _after_writes({each.shard for each in rows})
        model.wait_for_devices()


def _after_writes(shards: Collection[Shard]) -> None:
    for cache in caches_of(shards):
        cache.drop()
    for shard in shards:
        shard.after_writes()


def _write_fetched(fetched: Sequence[ShardRows]) -> None:
    """Large pieces of plain memory go on threads, because a server's requests may be waiting."""
    in_parallel, in_turn = list[ShardRows](), list[ShardRows]()
    for rows in fetched:
        large = rows.bytes > _WORTH_A_THREAD
        if large and rows.shard.view(range(0)) is not None:
            in_parallel.append(rows)
        else:
            in_turn.append(rows)
    run_all(ShardRows.write, in_parallel, local=True)
    for rows in in_turn:
        rows.write()
