"""One save on one rank, after it has been decided: copy, write, commit."""

import contextlib
import dataclasses
import logging
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from deltastore.errors import noting
from deltastore.model import LiveModel
from deltastore.saving.background import Background
from deltastore.saving.copying import Copy, PartToSave, copy_for_save
from deltastore.saving.decision import Baseline
from deltastore.saving.dense_changes import compare_entries
from deltastore.saving.finite import check_dense_is_finite, check_rows_are_finite
from deltastore.saving.maintenance import BackgroundMaintenance
from deltastore.saving.ranks import Ranks, interrupted
from deltastore.saving.replicas import RankReport, entries_to_write, merge_reports, varying_keys
from deltastore.saving.selection import Choice, Selector
from deltastore.saving.staging import Staging
from deltastore.saving.tracked_model import TrackedModel
from deltastore.saving.turns import RunningCall
from deltastore.storage import Folder, is_exiting
from deltastore.store import Version
from deltastore.store.format import Encoded, Inherited, Record, number_of_layer
from deltastore.store.maintenance import tag_version
from deltastore.store.write import Committer, Draft, Share, Transaction
from deltastore.tables import Captured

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
    """The result of the copy. `report` is this rank's part of the first exchange."""

    copy: Copy
    report: RankReport
    choice: Choice
    model: LiveModel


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
        if intent.check_finite:
            self._transaction.writer.check_rows = check_rows_are_finite
        self._dense = baseline.dense if baseline and not intent.draft.full else {}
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
            changes, deleted = model.take(draft.whole)
            for region, ids in deleted.items():
                writer.delete(region.table, ids, region.group)
            choice = select(changes)
            pairs = zip(changes, choice.ids, strict=True)
            parts = [PartToSave.of(change.shard, ids, draft) for change, ids in pairs if len(ids)]
            copy = copy_for_save(parts, dense, staging, writer)
            self._copied = _Copied(copy, RankReport.of(model, copy.dense), choice, model.live)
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
        return Baseline(self._record, self._intent.draft.tables, self._dense)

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
            if isinstance(self._copied, _Copied):
                self._copied.copy.rows.clear()
                self._copied.copy.dense.clear()
                self._copied = dataclasses.replace(self._copied, report=RankReport({}, {}))
            if self._intent.draft.full and self._staging is not None:
                self._staging.release()

    def _result_of_copy(self) -> _Copied:
        if isinstance(self._copied, Exception):
            raise self._copied
        return self._copied

    def _report(self) -> RankReport:
        copied = self._result_of_copy()
        copied.copy.download.deliver()
        return copied.report

    def _merge_reports(self, reports: list[RankReport]) -> dict[str, bytes]:
        return merge_reports(reports, self._result_of_copy().copy.dense)

    def _write(self, leader_has: Mapping[str, bytes]) -> Share:
        copied, rank = self._result_of_copy(), self._ranks.rank
        # No thread may still be writing once this rank has reported.
        with contextlib.closing(self._transaction.writer) as writer:
            for plan, ids, values in copied.copy.rows:
                writer.append(plan, ids, values)
            entries = copied.copy.dense
            if self._intent.check_finite:
                check_dense_is_finite(entries, copied.model.requires_grad)
            if not self._ranks.is_leader:
                entries = entries_to_write(entries, leader_has, copied.model)
                writer.varying += varying_keys(entries)
            inherited = self._compare_dense(entries)
            if entries:
                writer.add_dense(rank, entries, inherited)
            share = writer.finish()
        if copied.copy.borrows_model and not self._blocking.is_running:
            raise interrupted()  # The caller has left, and may have changed what we were reading.
        return share

    def _compare_dense(self, entries: Mapping[str, Encoded]) -> dict[str, Inherited]:
        draft = self._intent.draft
        number = number_of_layer(draft.path)
        self._dense = compare_entries(entries, self._dense, number) if draft.format > 1 else {}
        return {key: each.where for key, each in self._dense.items() if each.where.since < number}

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
