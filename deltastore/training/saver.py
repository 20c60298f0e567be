"""Saves a tracked model again and again, each time relative to the last version."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from deltastore.errors import ConflictError, DeltaStoreError, MismatchError, UnsupportedError
from deltastore.storage.arrays import Encoding
from deltastore.storage.folder import Folder
from deltastore.store.committer import Committer
from deltastore.store.history import History
from deltastore.store.layer_writer import LayerWriter
from deltastore.store.records import Record, Version, encode_extra, to_integer
from deltastore.store.schema import Table
from deltastore.store.snapshot import Snapshot
from deltastore.store.tree import Encoded
from deltastore.tables.transfer import differing_rows
from deltastore.training.background import Background
from deltastore.training.gathering import Change, Staged, gather
from deltastore.training.ranks import Ranks
from deltastore.training.save import Intent, Save
from deltastore.training.staging import Staging
from deltastore.training.tracked_model import TrackedModel

log = logging.getLogger("deltastore")


@dataclass(frozen=True)
class Baseline:
    """The version that the model equalled when its trackers were last settled."""

    record: Record
    tables: Mapping[str, Table]


@dataclass
class Saver:
    """Only rank 0 uses `committer`. With `may_append`, versions that exist are no obstacle."""

    model: TrackedModel
    ranks: Ranks
    folder: Folder
    encoding: Encoding
    staging: Staging
    committer: Committer
    may_append: bool
    baseline: Baseline | None = None
    _pending: Background[Version] | None = None
    _begun: bool = False

    def save(
        self, step: int, extra: Any, full: bool, capture: Callable[[], dict[str, Encoded]]
    ) -> Future[Version]:
        started = time.perf_counter()
        self.wait()
        self.model.survey()
        dense: dict[str, Encoded] = {}

        def propose() -> tuple[int, Any, bool]:
            dense.update(capture())
            return to_integer(step, "step"), encode_extra(extra), bool(full)

        intent = self.ranks.agree(propose, self._decide)
        writer = LayerWriter(self.folder, intent.path, self.encoding)
        own = [shard.region for shard, _ in self.model.shards if self.model.writes(shard)]
        leads = [region.table for region in own if not region.rows.start and not region.span[0]]
        interrupted = DeltaStoreError("The save was interrupted. The next one makes up for it.")
        save = Save(
            intent, self.folder, self.encoding, self.ranks, self.committer, writer, interrupted, {},
            leads,
        )  # fmt: skip
        try:
            save.staged = gather(self._changes(intent, writer), dense, self.staging, writer)
            save.replicas = {
                shard.region: tracker.digest()
                for shard, tracker in self.model.shards
                if shard.region in self.model.layout.writers
            }
        except Exception as error:
            save.staged = error
        finally:  # The other ranks are waiting to hear, whatever has happened.
            stall = time.perf_counter() - started
            self._pending = pending = Background(lambda: self._finish(save, started, stall))
        if isinstance(save.staged, Staged) and not save.staged.detached:
            pending.future.exception()
        return pending.future

    def wait(self) -> None:
        """Waits for the pending save, and raises its error if it has one."""
        if self._pending is None:
            return
        error = self._pending.join()
        self._pending = None
        if error is not None:
            raise error
        for _, tracker in self.model.shards:
            tracker.settle()

    def stored(self) -> Snapshot:
        assert self.baseline is not None
        return Snapshot.open(History.open(self.folder), self.baseline.record)

    def _decide(self, proposals: list[tuple[int, Any, bool]]) -> Intent:
        step, extra, _ = proposals[0]
        for rank, (other, _, _) in enumerate(proposals):
            if other != step:
                raise MismatchError(
                    f"Rank 0 is saving step {step}, and rank {rank} step {other}. "
                    "Save at the same step on every rank."
                )
        baseline, tables = self.baseline, self.model.layout.tables
        if baseline is None and not self._begun:
            self.committer.sync()
            if self.committer.parent is not None and not self.may_append:
                raise ConflictError(
                    f"{self.folder} already has versions, up to step {self.committer.parent.step}. "
                    "Call restore() first to go on from them, or pass start_over=True."
                )
        path = self.committer.begin()
        self._begun = True
        parent = self.committer.parent
        follows = baseline is not None and baseline.record == parent
        full = not follows or any(full for _, _, full in proposals)
        before = baseline.tables if baseline and not full else {}
        restored_from = None if follows or not parent else baseline.record.number if baseline else 0
        whole = frozenset(name for name, table in tables.items() if before.get(name) != table)
        return Intent(path, step, extra, full, restored_from, tables, whole)

    def _changes(self, intent: Intent, writer: LayerWriter) -> list[Change]:
        changes = []
        stored = functools.cache(self.stored)
        for shard, tracker in self.model.shards:
            ids, table = tracker.take(), shard.region.table
            if not self.model.writes(shard):
                continue
            if table in intent.whole:
                ids = range(len(shard.region.rows))
            elif tracker.new and shard.region.keyed:
                raise UnsupportedError(f"Table {table!r} was rebuilt. Call save(full=True).")
            elif tracker.new:
                # A reshard rebuilt it, and it has trained unseen since. Only the store can tell.
                with contextlib.suppress(DeltaStoreError):
                    ids = differing_rows(stored(), shard)
            if table not in intent.whole:
                gone = tracker.deleted + shard.region.rows.start
                writer.delete(table, intent.tables[table], gone, shard.region.group)
            if len(ids):
                changes.append(
                    Change.of(shard, ids, intent.tables[table], self.encoding, intent.full)
                )
        self.model.log_notes()
        return changes

    def _finish(self, save: Save, started: float, stall: float) -> Version:
        record = save.finish()
        self.baseline = Baseline(record, save.intent.tables)
        duration = time.perf_counter() - started
        blocked = isinstance(save.staged, Staged) and not save.staged.detached
        version = dataclasses.replace(
            record.version(), stall=duration if blocked else stall, duration=duration
        )
        log.info(
            "Saved version %d at step %d: %s, %d rows, %d bytes, stall %.3f s, durable in %.3f s.",
            *(version.number, version.step, version.kind, version.rows, version.bytes),
            *(version.stall, duration),
        )
        return version
