"""One save on one rank, after it has been decided: copy, write, commit."""

import contextlib
import dataclasses
import logging
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from deltastore.errors import noting
from deltastore.saving.background import Background
from deltastore.saving.copying import Copy, PartToSave, RowWriter, borrow, copy_for_save
from deltastore.saving.decision import Baseline
from deltastore.saving.dense_changes import DenseScan, SavedEntry, SettledEntry
from deltastore.saving.finite import check_dense_is_finite
from deltastore.saving.maintenance import BackgroundMaintenance
from deltastore.saving.ranks import Ranks, interrupted
from deltastore.saving.replicas import (
    RankReport,
    absent_entries,
    check_replicas,
    digest_of,
    keys_for_leader,
    replica_digests,
    varying_keys,
)
from deltastore.saving.selection import Choice, Selector
from deltastore.saving.staging import Staging
from deltastore.saving.tracked_model import TrackedModel
from deltastore.saving.turns import RunningCall
from deltastore.storage import Array, Folder, is_exiting
from deltastore.store import Version
from deltastore.store.format import Encoded, Patched, Record, number_of_layer
from deltastore.store.maintenance import tag_version
from deltastore.store.read import History, Snapshot
from deltastore.store.write import Committer, Draft, Share, Transaction
from deltastore.tables import Captured, Region
from deltastore.trackers import Scan

log = logging.getLogger("deltastore")


@dataclass(frozen=True)
class Intent:
    """What the leader has decided, and all ranks will write."""

    draft: Draft
    step: int
    extra: Any
    restored_from: int | None
    tag: str | None
    check_finite: bool


@dataclass(frozen=True)
class _Copied:
    """The result of the copy. The rest of this rank's report is the entries `for_leader`."""

    copy: Copy
    replicas: Mapping[Region, bytes]
    for_leader: set[str]
    choice: Choice
    model: TrackedModel


class SaveJob:
    """`copy` runs on the caller's thread, and the rest in the background.

    The background work runs whatever came of the copy, because the other ranks wait to hear from
    this one. The staging buffer is the job's until `background` has ended.
    """

    def __init__(
        self,
        intent: Intent,
        baseline: Baseline | None,
        folder: Folder,
        ranks: Ranks,
        committer: Committer,
        maintenance: BackgroundMaintenance,
        started: float,
    ) -> None:
        self._intent, self._ranks, self._committer = intent, ranks, committer
        self._maintenance, self._started = maintenance, started
        self._transaction = Transaction(
            folder, intent.draft, ranks.rank if ranks.size > 1 else None
        )
        self._folder, self._baseline = folder, baseline
        self._number = number_of_layer(intent.draft.path)
        patching = baseline is not None and not intent.draft.full and intent.draft.format > 1
        self._dense_before = baseline.dense if baseline and patching else {}
        self._settled: dict[str, SettledEntry] = {}
        self._dense_after: dict[str, SavedEntry] = {}
        self._copied: _Copied | Exception = interrupted()
        self._staging: Staging | None = None
        self._stall: float | None = None
        self._record: Record | None = None
        self.background = Background(self._run)
        self._blocking = RunningCall(self.background.outcome)

    def copy(
        self, model: TrackedModel, select: Selector, dense: Mapping[str, Captured], staging: Staging
    ) -> None:
        """Takes the changed rows from the trackers, and copies them and the dense state.

        A failure is kept for the future to carry.
        """
        draft, writer, self._staging = self._intent.draft, self._transaction.writer, staging
        try:
            for_leader = set[str]() if self._ranks.is_leader else keys_for_leader(model, dense)
            before = {key: e for key, e in self._dense_before.items() if key not in for_leader}
            staging.start()
            scan = Scan(None if draft.full else staging.room_for)
            model.start_scan(scan, draft.whole)
            dense_scan = DenseScan(scan, dense, before)
            scan.run()
            changes = model.take(draft.whole)
            for change in changes:
                region, deleted = change.shard.region, change.tracker.deleted
                if len(deleted) and not change.whole:
                    writer.delete(region.table, deleted + region.rows.start, region.group)
            choice = select(changes)
            parts = [
                PartToSave.of(change, ids, model.columns[change.shard.region])
                for change, ids in zip(changes, choice.ids, strict=True)
                if len(ids)
            ]
            entries, finite = dense_scan.changes(draft.format), self._intent.check_finite
            copy = copy_for_save(parts, entries, staging, writer, check_finite=finite)
            self._copied = _Copied(copy, replica_digests(model), for_leader, choice, model)
        except Exception as error:
            self._copied = error

    def write_and_commit(self) -> None:
        """Starts those steps. If they read the model's own memory, it also waits for them."""
        if isinstance(self._copied, _Copied) and self._copied.copy.borrows_model:
            self._blocking.run()
            self.background.future.exception()  # It resolves before any callback runs.
        else:
            self._stall = time.perf_counter() - self._started
            self.background.start()

    @property
    def is_committed(self) -> bool:
        return self._record is not None

    def mark_saved(self) -> None:
        mark_saved = self._result_of_copy().choice.mark_saved
        if mark_saved is not None:
            mark_saved()

    def result_as_baseline(self) -> Baseline:
        assert self._record is not None
        return Baseline(self._record, self._intent.draft.tables, self._dense_after)

    def _run(self) -> Version:
        with self._transaction, self._dropping_copy():
            leader_has = self._ranks.agree(self._report, self._merge_reports)
            record = self._ranks.agree(partial(self._write, leader_has), self._commit)
        self._record, tag = record, self._intent.tag
        if tag is not None:
            with noting(f"Version {record.number} is saved, without the tag {tag!r}."):
                self._ranks.agree(
                    tuple, lambda _: tag_version(self._committer.history, tag, record)
                )
        duration = time.perf_counter() - self._started
        stall = duration if self._stall is None else self._stall
        version = dataclasses.replace(
            record.version(), stall=stall, duration=duration, tags=(tag,) if tag else ()
        )
        _log_without_blocking(
            "Saved version %d at step %d: %s, %d rows, %d bytes, stall %.3f s, durable in %.3f s.",
            *(version.number, version.step, version.kind, version.rows, version.bytes),
            *(stall, duration),
        )
        if self._ranks.is_leader:
            self._maintenance.after_save(record)
        return version

    @contextlib.contextmanager
    def _dropping_copy(self) -> Iterator[None]:
        """A full save's is as large as the model, and the next save may be hours away."""
        try:
            yield
        finally:
            self._settled.clear()
            if isinstance(self._copied, _Copied):
                self._copied.copy.parts.clear()
                self._copied.copy.dense.clear()
            # After an interrupt, threads of the scan may still be writing to the buffer.
            needless = self._intent.draft.full or not isinstance(self._copied, _Copied)
            if needless and self._staging is not None:
                self._staging.release()

    def _result_of_copy(self) -> _Copied:
        if isinstance(self._copied, Exception):
            raise self._copied
        return self._copied

    def _report(self) -> RankReport:
        copied = self._result_of_copy()
        copied.copy.download.deliver()
        for key, entry in copied.copy.dense.items():
            self._settled[key] = SettledEntry.of(entry, self._number)
        entries = {key: copied.copy.dense[key] for key in copied.for_leader}
        return RankReport(
            copied.replicas, {key: Encoded(e.node, list(e.arrays)) for key, e in entries.items()}
        )

    def _merge_reports(self, reports: list[RankReport]) -> dict[str, bytes]:
        """Runs on the leader. Completes its dense state, and returns the digest of each entry."""
        check_replicas(reports)
        if len(reports) == 1:
            return {}  # Nobody would compare them.
        sent = {k: Captured(e.node, e.arrays) for each in reports for k, e in each.entries.items()}
        scan = Scan()
        dense_scan = DenseScan(scan, sent, self._dense_before)
        scan.run()
        for key, entry in dense_scan.changes(self._intent.draft.format).items():
            self._settled[key] = SettledEntry.of(entry.copied(borrow), self._number)
        return {key: digest_of(entry) for key, entry in self._settled.items()}

    def _write(self, leader_has: Mapping[str, bytes]) -> Share:
        copied, finite = self._result_of_copy(), self._intent.check_finite
        # No thread may still be writing once this rank has reported.
        with contextlib.closing(self._transaction.writer) as writer:
            # The largest first, so that no encoding thread is left with a long tail.
            for part in sorted(copied.copy.parts, key=lambda part: -part.size):
                RowWriter(part, writer, check_finite=finite).write(part.ids, part.batches or ())
            entries = self._own_entries(leader_has)
            if finite:
                check_dense_is_finite(entries, copied.model.live.requires_grad)
            if not self._ranks.is_leader:
                entries |= absent_entries(
                    leader_has.keys() - self._settled.keys(), copied.model.live
                )
                writer.varying += varying_keys(entries)
            if entries:
                writer.add_dense(self._ranks.rank, entries)
            share = writer.finish()
        for _, tracker in copied.model.shards:
            tracker.send_notes()
        if copied.copy.borrows_model and not self._blocking.is_running:
            raise interrupted()  # The caller has left, and may have changed what we were reading.
        return share

    def _own_entries(self, leader_has: Mapping[str, bytes]) -> dict[str, Encoded | Patched]:
        """The dense entries that this rank writes."""
        entries: dict[str, Encoded | Patched] = {}
        for key, entry in self._settled.items():
            if not self._ranks.is_leader and digest_of(entry) == leader_has.get(key):
                saved = entry.left_to_rank_0()
            else:
                stored = partial(self._stored_arrays, key)
                entries[key], saved = entry.to_write(
                    self._number, self._intent.draft.format, stored
                )
            if saved is not None:
                self._dense_after[key] = saved
        return entries

    def _stored_arrays(self, key: str, own: bool) -> Sequence[Array]:
        assert self._baseline is not None
        del self._baseline.dense[key]  # If the store cannot be read, the next save copies it whole.
        snapshot = Snapshot.open(History.open(self._folder), self._baseline.record)
        rank = self._ranks.rank if own else 0
        return snapshot.retrying(lambda: snapshot.pack(rank).entry_arrays(key))

    def _commit(self, shares: list[Share]) -> Record:
        intent = self._intent
        return self._transaction.commit(
            self._committer,
            step=intent.step,
            extra=intent.extra,
            restored_from=intent.restored_from,
            shares=shares,
        )


def _log_without_blocking(message: str, *values: object) -> None:
    """A signal handler that waits for this save may have stopped its thread inside `logging`."""
    if is_exiting() or not log.isEnabledFor(logging.INFO):
        log.info(message, *values)
        return
    thread = threading.Thread(target=log.info, args=(message, *values), daemon=True)
    thread.start()
    thread.join(timeout=1)
