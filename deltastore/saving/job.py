"""One save on one rank, after it has been decided: copy, write, commit."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from deltastore.errors import DeltaStoreError, InvalidInputError, noting
from deltastore.ranks import InterruptedEverywhereError, Ranks, interrupted
from deltastore.saving.background import Background, log_without_blocking
from deltastore.saving.copying import Copy, copy_for_save, write_rows
from deltastore.saving.decision import Baseline, SaveRequest
from deltastore.saving.dense_save import DenseSave
from deltastore.saving.finiteness import Finiteness
from deltastore.saving.layout import check_replicas
from deltastore.saving.maintenance import BackgroundMaintenance
from deltastore.saving.selection import Selector
from deltastore.saving.staging import Staging
from deltastore.saving.stats import Stats
from deltastore.saving.tracked_model import TrackedModel
from deltastore.store import Version
from deltastore.store.format import Encoded, Record
from deltastore.store.maintenance import Retention, tag_version
from deltastore.store.read import History
from deltastore.store.write import Committer, Draft, Share, Transaction
from deltastore.tables import Region
from deltastore.trackers import Scan
from deltastore.turns import Turns

log = logging.getLogger("deltastore")

_MOST_NAMES = 64  # In a record.
_Report = tuple[Mapping[Region, bytes], Mapping[str, Encoded]]
"""What a rank tells the leader: the digests of its replicas, and the entries that it may lack."""


@dataclass
class SaveContext:
    """What a saver's jobs share. A restore replaces `committer` and `finiteness`."""

    model: TrackedModel
    staging: Staging
    ranks: Ranks
    committer: Committer
    maintenance: BackgroundMaintenance
    finiteness: Finiteness
    retention: Retention
    stats: Stats


class _Commit(NamedTuple):
    """What the leader tells all ranks. `mistake` is one in `best_by`."""

    record: Record
    starts_maintenance: bool
    layers: int | None
    mistake: DeltaStoreError | None


class SaveJob:
    """`copy` and `start` run on the caller's thread, and `_write_and_commit` in the background.

    It runs even if the copy failed, because the other ranks wait to hear from this one. The
    staging buffer is the job's until `background` has ended. `result` is set once it has committed.
    """

    def __init__(
        self, request: SaveRequest, draft: Draft, baseline: Baseline | None, context: SaveContext
    ) -> None:
        self._request, self._draft, self._context = request, draft, context
        self._model, self._staging, self._ranks = context.model, context.staging, context.ranks
        self._not_finite_before = baseline.record.not_finite if baseline else ()
        folder, rank = context.committer.folder, self._ranks.rank if self._ranks.size > 1 else None
        self._transaction = Transaction(folder, draft, rank)
        self._dense = DenseSave(draft, baseline, self._model, self._ranks, folder)
        self._copy: Copy | Exception = interrupted()
        self._replicas: Mapping[Region, bytes] = {}
        self._stall: float | None = None
        self._caller_waiting = Turns()
        self.background = Background(self._run)
        self.result: Baseline | None = None

    def copy(self, select: Selector, dense: Mapping[str, Encoded]) -> None:
        """Finds what has changed, and copies it. A failure is kept for the future to carry."""
        draft, model, staging = self._draft, self._model, self._staging
        writer, finiteness = self._transaction.writer, self._context.finiteness
        try:
            finiteness.start()
            staging.start()
            scan = Scan(None if draft.full else staging.room_for)
            model.start_scan(scan, draft.whole)
            dense_scan = self._dense.start_scan(scan, dense)
            scan.run()

            changes = model.take(draft.whole)
            for change in changes:
                region, deleted = change.shard.region, change.tracker.deleted
                if len(deleted) and not change.whole:
                    writer.delete(region.table, deleted + region.rows.start, region.group)
                    finiteness.note_rows(region, deleted + region.rows.start, {})
            chosen = zip(changes, select(changes), strict=True)
            changes = [change.only(ids) for change, ids in chosen if len(ids)]

            self._replicas = model.replica_digests()
            entries = dense_scan.changes()
            self._copy = copy_for_save(changes, entries, staging, writer, finiteness)
        except Exception as error:
            self._copy = error

    def start(self) -> None:
        """If the background work reads the model's own memory, this also waits for it."""
        if isinstance(self._copy, Copy) and self._copy.borrows_model:
            self._caller_waiting.take(self.background.outcome)
            self.background.future.exception()  # It resolves before any callback runs.
        else:
            self._stall = time.perf_counter() - self._request.started
            self.background.start()

    def _run(self) -> Version:
        try:
            return self._write_and_commit()
        except InterruptedEverywhereError:
            raise
        except Exception as error:
            if self.result is None:
                self._context.stats.note_failure(self._stall_so_far())
            what = "failed" if self.result is None else "is durable, but"
            step = self._request.step
            log_without_blocking(logging.ERROR, "The save of step %d %s: %s", step, what, error)
            raise

    def _write_and_commit(self) -> Version:
        ranks, tag, context = self._ranks, self._request.tag, self._context
        with self._transaction:
            try:
                leader_has = ranks.agree(self._finish_copy, self._compare_reports)
                commit = ranks.agree(partial(self._write, leader_has), self._commit)
            finally:
                self._drop_copy()
        record = commit.record
        self.result = Baseline(record, self._draft.tables, self._dense.saved)
        try:
            if tag is not None:
                with noting(f"Version {record.number} is saved, without the tag {tag!r}."):
                    ranks.on_leader(lambda: tag_version(context.committer.history, tag, record))
        finally:
            version = self._describe(commit)
            if commit.starts_maintenance:
                context.maintenance.start()
        if commit.mistake is not None:
            raise commit.mistake
        return version

    def _finish_copy(self) -> _Report:
        if isinstance(self._copy, Exception):
            raise self._copy
        self._copy.download.deliver()
        return self._replicas, self._dense.settle(self._copy.dense)

    def _compare_reports(self, reports: list[_Report]) -> dict[str, bytes]:
        """Runs on the leader."""
        check_replicas([replicas for replicas, _ in reports])
        return self._dense.complete_leader([entries for _, entries in reports])

    def _write(self, leader_has: Mapping[str, bytes]) -> tuple[Share, set[str]]:
        """Also returns the names of what has turned NaN or infinite."""
        copy, finiteness, model = self._copy, self._context.finiteness, self._model
        assert isinstance(copy, Copy)
        # No thread may still be writing once this rank has reported.
        with contextlib.closing(self._transaction.writer) as writer:
            write_rows(copy.changes, writer, finiteness)
            turned = self._dense.write(writer, leader_has, finiteness)
            share = writer.finish()
        regions = [shard.region for shard, _ in model.shards if model.writes(shard)]
        turned |= finiteness.turned_tables(regions, self._not_finite_before)
        for _, tracker in self._model.shards:
            tracker.send_notes()
        if copy.borrows_model and not self._caller_waiting.is_taken:
            raise interrupted()  # The caller has left, and may have changed what we were reading.
        return share, turned

    def _commit(self, reports: list[tuple[Share, set[str]]]) -> _Commit:
        """Runs on the leader."""
        request, context = self._request, self._context
        turned = {name for _, names in reports for name in names}
        names = sorted(turned, key=lambda name: (name not in self._draft.tables, name))

        def notes() -> dict[str, object]:
            stall, duration = self._stall_so_far(), time.perf_counter() - request.started
            times = {"stall": round(stall, 6), "duration": round(duration, 6)}
            return {"not_finite": tuple(names[:_MOST_NAMES]), **times}

        shares, history = [share for share, _ in reports], context.committer.history
        record = self._transaction.commit(
            context.committer, step=request.step, extra=request.extra, shares=shares, notes=notes
        )
        mistake = None
        if context.retention.looks_mistaken(record.version().extra):
            mistake = _mistake_in_best_by(context.retention, history, record)
        starts = context.maintenance.note_save(record, history.identity)
        return _Commit(record, starts, context.maintenance.layers_of(record), mistake)

    def _stall_so_far(self) -> float:
        return time.perf_counter() - self._request.started if self._stall is None else self._stall

    def _drop_copy(self) -> None:
        """After a full save the buffer goes too: it is as large as the model."""
        self._dense.drop_copies()
        if isinstance(self._copy, Copy):
            self._copy.changes.clear()
            self._copy.dense.clear()
        # After an interrupt, threads of the scan may still be writing to the buffer.
        if self._draft.full or not isinstance(self._copy, Copy):
            self._staging.release()

    def _describe(self, commit: _Commit) -> Version:
        stall, tag = self._stall_so_far(), self._request.tag
        duration = time.perf_counter() - self._request.started
        version = dataclasses.replace(
            commit.record.version(), stall=stall, duration=duration, tags=(tag,) if tag else ()
        )
        self._context.stats.note_save(version, commit.layers)
        log_without_blocking(
            logging.INFO,
            "Saved version %d at step %d: %s, %d rows, %d bytes, stall %.3f s, durable in %.3f s.",
            *(version.number, version.step, version.kind, version.rows, version.bytes),
            *(stall, duration),
        )
        if version.not_finite and not self._not_finite_before and self._ranks.is_leader:
            log_without_blocking(
                logging.WARNING,
                "By step %d, values have turned NaN or infinite in %s. No prune will drop the last "
                "version before that.",
                *(version.step, list(version.not_finite[:5])),
            )
        return version


def _mistake_in_best_by(
    retention: Retention, history: History, record: Record
) -> DeltaStoreError | None:
    """A key that is like `best_by` is no mistake if earlier versions have `best_by` itself."""
    try:
        has_key = retention.best_by in record.version().extra
        retention.check_scores([record] if has_key else history.kept())
    except InvalidInputError as error:
        return error
    except DeltaStoreError:
        pass
    return None
