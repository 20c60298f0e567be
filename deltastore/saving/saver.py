"""Saves a tracked model again and again, each time relative to the last version."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

from torch import nn

from deltastore.errors import (
    ConflictError,
    DeltaStoreError,
    InvalidInputError,
    MismatchError,
    UnsupportedError,
)
from deltastore.loading.rows import differing_rows
from deltastore.saving.background import Background
from deltastore.saving.copying import Change, Offer, gather
from deltastore.saving.job import Intent, Save
from deltastore.saving.maintenance import Upkeep
from deltastore.saving.ranks import Ranks
from deltastore.saving.staging import Staging
from deltastore.saving.tracked_model import TrackedModel
from deltastore.storage.arrays import Encoding
from deltastore.storage.folder import Folder
from deltastore.store.arguments import to_integer
from deltastore.store.format.records import Kind, Record
from deltastore.store.format.schema import Table
from deltastore.store.format.tagged_json import Encoded
from deltastore.store.read.history import History
from deltastore.store.read.snapshot import Snapshot
from deltastore.store.selection import Selection
from deltastore.store.version import Version, encode_extra
from deltastore.store.write.committer import Committer
from deltastore.tables.shard import Shard

log = logging.getLogger("deltastore")

STAGING_BYTES = 1 << 30
TIMEOUT = 1800.0


@dataclass(frozen=True)
class Baseline:
    """The version that the model equalled when its trackers were last settled."""

    record: Record
    tables: Mapping[str, Table]


class Chooser(Protocol):
    """Decides which rows to write, in place of all that have changed."""

    def check(self, shard: Shard) -> None: ...

    def choose(self, offers: Sequence[Offer]) -> list[Selection]: ...

    def settle(self) -> None: ...


class Saver:
    """What a Checkpointer and a Publisher have in common. Only rank 0 uses `committer`.

    With `may_append`, versions that exist are no obstacle to a first save. `view` turns each shard
    into what is saved of it.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        folder: Folder,
        kind: Kind,
        encoding: Encoding,
        *,
        staging_bytes: int,
        timeout: float,
        keep_last: int | None,
        may_append: bool,
        view: Callable[[Shard], Shard] = lambda shard: shard,
        chooser: Chooser | None = None,
    ) -> None:
        self.folder, self._encoding = folder, encoding
        self.staging = Staging(staging_bytes)
        self._upkeep = Upkeep(folder, encoding, keep_last)
        self.ranks = Ranks(timeout)
        self.model = TrackedModel(model, optimizer, self.ranks, view)
        self.committer = Committer(folder, kind)
        self.baseline: Baseline | None = None
        self._kind, self._may_append, self._chooser = kind, may_append, chooser
        self._pending: Background[Version] | None = None
        self._begun = self._closed = False
        try:
            self.ranks.agree(lambda: str(folder), self._check_store)
            self.model.survey()
            if chooser is not None:
                self.ranks.check(lambda: [*map(chooser.check, (s for s, _ in self.model.shards))])
        except BaseException:
            self.close()
            raise

    def save(
        self, step: int, extra: Any, full: bool, capture: Callable[[], dict[str, Encoded]]
    ) -> Future[Version]:
        started = time.perf_counter()
        self.check_open()
        self.wait()
        self.model.survey()
        dense: dict[str, Encoded] = {}

        def propose() -> tuple[int, Any, bool]:
            dense.update(capture())
            return to_integer(step, "step"), encode_extra(extra), bool(full)

        intent = self.ranks.agree(propose, self._decide)
        save = Save(intent, self.folder, self._encoding, self.model, self.ranks, self.committer)
        try:
            save.stage(lambda: gather(self._changes(save), dense, self.staging, save.writer))
        finally:  # The other ranks are waiting to hear, whatever has happened.
            stall = time.perf_counter() - started
            self._pending = pending = Background(lambda: self._finish(save, started, stall))
        if save.borrows:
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
        if self._chooser is not None:
            self._chooser.settle()

    def close(self, *, hurry: bool = False) -> None:
        try:
            self.wait()
        finally:
            self._closed = True
            self.model.close()
            self.staging.release()
            self.ranks.close()
            self._upkeep.finish(hurry=hurry)

    def check_open(self) -> None:
        if self._closed:
            raise DeltaStoreError("It is closed. Attach a new one to the model.")

    def stored(self) -> Snapshot:
        assert self.baseline is not None
        return Snapshot.open(History.open(self.folder), self.baseline.record)

    def _check_store(self, urls: list[str]) -> None:
        if len(set(urls)) > 1:
            raise InvalidInputError(f"The ranks name different stores: {sorted(set(urls))[:4]}.")
        History.find(self.folder)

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
            if self.committer.parent is not None and not self._may_append:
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
        if self._kind == "published" and restored_from == 0:  # A restart abandons nothing.
            restored_from = None
        whole = frozenset(name for name, table in tables.items() if before.get(name) != table)
        return Intent(
            path, step, extra, full or bool(tables and not before), restored_from, tables, whole
        )

    def _changes(self, save: Save) -> list[Change]:
        intent, offers = save.intent, []
        for (shard, tracker), ids in zip(self.model.shards, self.model.take(), strict=True):
            region = shard.region
            if not self.model.writes(shard):
                continue
            whole = region.table in intent.whole
            offers.append(
                Offer(shard, range(len(region.rows)) if whole else ids, whole, tracker.new)
            )
            if not whole:
                gone = tracker.deleted + region.rows.start
                save.writer.delete(region.table, intent.tables[region.table], gone, region.group)
        self.model.log_notes()
        chosen = self._chooser.choose(offers) if self._chooser else self._choose_all(offers)
        return [
            Change.of(
                offer.shard,
                ids,
                intent.tables[offer.shard.region.table],
                self._encoding,
                intent.full,
            )
            for offer, ids in zip(offers, chosen, strict=True)
            if len(ids)
        ]

    def _choose_all(self, offers: Sequence[Offer]) -> list[Selection]:
        chosen, stored = [offer.ids for offer in offers], functools.cache(self.stored)
        for at, offer in enumerate(offers):
            if offer.new and not offer.whole:
                if offer.shard.region.keyed:
                    table = offer.shard.region.table
                    raise UnsupportedError(f"Table {table!r} was rebuilt. Call save(full=True).")
                # A reshard rebuilt it, and it has trained unseen since. Only the store can tell.
                with contextlib.suppress(DeltaStoreError):
                    chosen[at] = differing_rows(stored(), offer.shard)
        return chosen

    def _finish(self, save: Save, started: float, stall: float) -> Version:
        record = save.finish()
        self.baseline = Baseline(record, save.intent.tables)
        duration = time.perf_counter() - started
        stall = duration if save.borrows else stall
        version = dataclasses.replace(record.version(), stall=stall, duration=duration)
        log.info(
            "Saved version %d at step %d: %s, %d rows, %d bytes, stall %.3f s, durable in %.3f s.",
            *(version.number, version.step, version.kind, version.rows, version.bytes),
            *(stall, duration),
        )
        if not self.ranks.rank:
            self._upkeep.after_save(record)
        return version
