"""One save on one rank, after it has been decided: copy, write, commit."""

import contextlib
import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial

from deltastore.errors import noting
from deltastore.ranks import Ranks, interrupted
from deltastore.saving.background import Background
from deltastore.saving.copying import Copy, copy_for_save, write_rows
from deltastore.saving.decision import Baseline, SaveRequest
from deltastore.saving.dense_save import DenseSave
from deltastore.saving.layout import check_replicas
from deltastore.saving.selection import Selector
from deltastore.saving.staging import Staging
from deltastore.saving.tracked_model import TrackedModel
from deltastore.storage import is_exiting
from deltastore.store import Version
from deltastore.store.format import Encoded, Record
from deltastore.store.maintenance import tag_version
from deltastore.store.write import Committer, Draft, Share, Transaction
from deltastore.tables import Region
from deltastore.trackers import Scan
from deltastore.turns import Turns

log = logging.getLogger("deltastore")

_Report = tuple[Mapping[Region, bytes], Mapping[str, Encoded]]
"""What a rank tells the leader: the digests of its replicas, and the entries that it may lack."""


class SaveJob:
    """`copy` and `start` run on the caller's thread, and `_write_and_commit` in the background.

    It runs even if the copy failed, because the other ranks wait to hear from this one. The
    staging buffer is the job's until `background` has ended. `result` is set once it has committed.
    """

    def __init__(
        self,
        request: SaveRequest,
        draft: Draft,
        baseline: Baseline | None,
        model: TrackedModel,
        staging: Staging,
        ranks: Ranks,
        committer: Committer,
        after_commit: Callable[[Record], None],
    ) -> None:
        self._request, self._draft, self._model, self._staging = request, draft, model, staging
        self._ranks, self._committer, self._after_commit = ranks, committer, after_commit
        rank = ranks.rank if ranks.size > 1 else None
        self._transaction = Transaction(committer.folder, draft, rank)
        self._dense = DenseSave(draft, baseline, model, ranks, committer.folder)
        self._copy: Copy | Exception = interrupted()
        self._replicas: Mapping[Region, bytes] = {}
        self._stall: float | None = None
        self._caller_waiting = Turns()
        self.background = Background(self._write_and_commit)
        self.result: Baseline | None = None

    def copy(self, select: Selector, dense: Mapping[str, Encoded]) -> None:
        """Finds what has changed, and copies it. A failure is kept for the future to carry."""
        draft, model, staging = self._draft, self._model, self._staging
        writer, finite = self._transaction.writer, self._request.check_finite
        try:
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
            chosen = zip(changes, select(changes), strict=True)
            changes = [change.only(ids) for change, ids in chosen if len(ids)]

            self._replicas = model.replica_digests()
            entries = dense_scan.changes()
            self._copy = copy_for_save(changes, entries, staging, writer, check_finite=finite)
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

    def _write_and_commit(self) -> Version:
        ranks, tag = self._ranks, self._request.tag
        with self._transaction:
            try:
                leader_has = ranks.agree(self._finish_copy, self._compare_reports)
                record = ranks.agree(partial(self._write, leader_has), self._commit)
            finally:
                self._drop_copy()
        self.result = Baseline(record, self._draft.tables, self._dense.saved)
        if tag is not None:
            with noting(f"Version {record.number} is saved, without the tag {tag!r}."):
                ranks.on_leader(lambda: tag_version(self._committer.history, tag, record))
        version = self._describe(record)
        if ranks.is_leader:
            self._after_commit(record)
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

    def _write(self, leader_has: Mapping[str, bytes]) -> Share:
        copy, finite = self._copy, self._request.check_finite
        assert isinstance(copy, Copy)
        # No thread may still be writing once this rank has reported.
        with contextlib.closing(self._transaction.writer) as writer:
            write_rows(copy.changes, writer, check_finite=finite)
            self._dense.write(writer, leader_has, check_finite=finite)
            share = writer.finish()
        for _, tracker in self._model.shards:
            tracker.send_notes()
        if copy.borrows_model and not self._caller_waiting.is_taken:
            raise interrupted()  # The caller has left, and may have changed what we were reading.
        return share

    def _commit(self, shares: list[Share]) -> Record:
        """Runs on the leader."""
        step, extra = self._request.step, self._request.extra
        return self._transaction.commit(self._committer, step=step, extra=extra, shares=shares)

    def _drop_copy(self) -> None:
        """After a full save the buffer goes too: it is as large as the model."""
        self._dense.drop_copies()
        if isinstance(self._copy, Copy):
            self._copy.changes.clear()
            self._copy.dense.clear()
        # After an interrupt, threads of the scan may still be writing to the buffer.
        if self._draft.full or not isinstance(self._copy, Copy):
            self._staging.release()

    def _describe(self, record: Record) -> Version:
        duration, tag = time.perf_counter() - self._request.started, self._request.tag
        stall = duration if self._stall is None else self._stall
        version = dataclasses.replace(
            record.version(), stall=stall, duration=duration, tags=(tag,) if tag else ()
        )
        _log_without_blocking(
            "Saved version %d at step %d: %s, %d rows, %d bytes, stall %.3f s, durable in %.3f s.",
            *(version.number, version.step, version.kind, version.rows, version.bytes),
            *(stall, duration),
        )
        return version


def _log_without_blocking(message: str, *values: object) -> None:
    """A signal handler that waits for this save may have stopped its thread inside `logging`."""
    if is_exiting() or not log.isEnabledFor(logging.INFO):
        log.info(message, *values)
        return
    thread = threading.Thread(target=log.info, args=(message, *values), daemon=True)
    thread.start()
    thread.join(timeout=1)
