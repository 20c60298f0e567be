"""Saves a tracked model again and again, each time relative to the last version."""

import dataclasses
import logging
import os
import socket
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from torch import nn

from deltastore.errors import (
    CoordinationError,
    DeltaStoreError,
    LostStoreError,
    NotFoundError,
    noting,
)
from deltastore.loading import LoadPlan
from deltastore.model import LiveModel
from deltastore.ranks import InterruptedEverywhereError, Ranks
from deltastore.saving.checks import (
    check_first_save,
    check_same_step,
    check_same_url,
    check_store_is_shared,
)
from deltastore.saving.decision import Baseline, SaveRequest, decide
from deltastore.saving.dense_changes import saved_entries
from deltastore.saving.editing import erase_in_job, revert_in_job
from deltastore.saving.finiteness import Finiteness, Refuses
from deltastore.saving.job import SaveContext, SaveJob
from deltastore.saving.maintenance import BackgroundMaintenance
from deltastore.saving.selection import Selector, select_all
from deltastore.saving.staging import Staging
from deltastore.saving.state import Call, Phase, State
from deltastore.saving.stats import Stats
from deltastore.saving.tracked_model import TrackedModel
from deltastore.storage import Encoding, Folder
from deltastore.store import Version
from deltastore.store.format import RANDOM, Encoded, Kind
from deltastore.store.maintenance import Erased, Retention, check_can_tag
from deltastore.store.read import History, Snapshot
from deltastore.store.write import Committer, Draft
from deltastore.tables import Shard
from deltastore.turns import Turns

log = logging.getLogger("deltastore")

T = TypeVar("T")


@dataclass(frozen=True)
class SaverOptions:
    """With `may_append`, versions in the store are no obstacle to a first save.

    `capture` gives the dense state, and `view` turns each shard into what is saved of it.
    `on_saved` runs, at least once, after each save that has succeeded and before the next.
    `before_draft` runs on the leader, and may refuse a save. `continues_stream` is as in `decide`.
    """

    folder: Folder
    kind: Kind
    encoding: Encoding
    staging_bytes: int | None
    retention: Retention
    track: str
    may_append: bool
    capture: Callable[[LiveModel], dict[str, Encoded]]
    view: Callable[[Shard], Shard] | None = None
    on_saved: Callable[[], None] | None = None
    maintain: bool = True
    refuses: Refuses = "nothing"
    before_draft: Callable[[Committer, SaveRequest, TrackedModel], None] | None = None
    continues_stream: bool = False


class Saver:
    """Owns the trackers, the staging buffer, the committer, and the one `State` of them all.

    Every rank makes the same calls. Making a saver talks to no other rank, and `attach` does.
    Only the leader's committer is ever used.
    """

    def __init__(
        self, model: nn.Module, optimizer: Any, ranks: Ranks, options: SaverOptions
    ) -> None:
        self._ranks, self._options, self._folder = ranks, options, options.folder
        self.model = TrackedModel(model, optimizer, ranks, options.view, options.track)
        self._context = SaveContext(
            self.model,
            Staging(options.staging_bytes),
            ranks,
            Committer(options.folder, options.kind),
            BackgroundMaintenance(options.folder, options.retention, options.maintain),
            Finiteness(self._open_last_version, options.refuses),
            options.retention,
            Stats(),
        )
        self._turns = Turns()
        self._state = State()
        self._process = os.getpid()
        self._store_is_shared = ranks.size == 1

    def attach(self, check_shard: Callable[[Shard], None] | None = None) -> None:
        """Gives each shard a tracker. `check_shard` may refuse one by raising."""
        try:
            self._ranks.agree(partial(str, self._folder), partial(check_same_url, self._folder))
            hosts = self._ranks.agree(socket.gethostname, Counter[str])
            self._context.staging.ranks_on_host = hosts[socket.gethostname()]
            self._context.maintenance.attach(self._ranks)
            self.model.refresh()
            with self._ranks.all_or_none():
                if check_shard is not None:
                    for shard, _ in self.model.shards:
                        check_shard(shard)
        except BaseException:
            self.close()
            raise

    def save(self, request: SaveRequest, select: Selector | None = None) -> Future[Version]:
        """`select` picks among the changed rows. The default takes all.

        If the save before has failed, this one is started before that error is raised.
        """
        select, earlier = select or partial(select_all, self._open_baseline), list[BaseException]()
        future = self.in_turn("save", partial(self._save, request, select), earlier.append)
        if earlier:
            note = f"That was an earlier save. Step {request.step} is being saved, with its rows."
            with noting(note):
                raise earlier[0]
        return future

    def stats(self) -> dict[str, float]:
        maintenance, baseline = self._context.maintenance, self._state.baseline
        stats = self._context.stats.now()
        if baseline is not None and baseline.record.number == stats["version"]:
            stats["layers"] = maintenance.layers_of(baseline.record) or stats["layers"]
        found = maintenance.damage_found
        return stats | {"maintenance_failures": maintenance.failures, "damage_found": found}

    def _save(self, request: SaveRequest, select: Selector) -> Future[Version]:
        baseline = self._state.baseline
        with self._ranks.hang_up_if_interrupted():
            request, draft, dense = self._decide(request)
            job = SaveJob(request, draft, baseline, self._context)
            self._state = State(Phase.SAVING, baseline, job)
        try:
            job.copy(select, dense)
        finally:  # The other ranks are waiting to hear from this one, whatever has happened.
            job.start()
        return job.background.future

    def _decide(self, request: SaveRequest) -> tuple[SaveRequest, Draft, dict[str, Encoded]]:
        """Every rank walks its model and checks its arguments, and the leader drafts the version.

        That is one exchange, unless some rank's tables have changed shape.
        """
        dense: dict[str, Encoded] = {}

        def walk() -> SaveRequest | None:
            reshaped, checked = self.model.walk(), request.checked()
            dense.update(self._options.capture(self.model.live))
            return None if reshaped else checked

        def draft_unless_reshaped(requests: list[Any]) -> tuple[SaveRequest, Draft] | None:
            return self._draft(requests) if all(requests) else None

        try:
            if not self._store_is_shared:
                check_store_is_shared(self._folder, self._ranks)
                self._store_is_shared = True
            decided = self._ranks.agree(walk, draft_unless_reshaped)
            if decided is None:
                self.model.merge_layouts()
                decided = self._ranks.agree(request.checked, self._draft)
        except LostStoreError as error:
            self._state = self._state.after_failure(error)
            raise
        leader_request, draft = decided
        return dataclasses.replace(leader_request, started=request.started), draft, dense

    def _draft(self, requests: list[SaveRequest]) -> tuple[SaveRequest, Draft]:
        """Runs on the leader, whose request all ranks go by."""
        committer, baseline = self._context.committer, self._state.baseline
        tables, options = self.model.layout.tables, self._options
        check_same_step([request.step for request in requests])
        if baseline is None and not committer.has_begun:
            check_first_save(committer, self._options.may_append)
        if options.before_draft is not None:
            options.before_draft(committer, requests[0], self.model)
        path, encoding = committer.next_layer_path(), self._options.encoding
        if requests[0].tag is not None:
            check_can_tag(committer.history)
        full = Draft.of_full_layer(path, committer.format, encoding, tables, self._ranks.size)
        forced = any(request.full for request in requests) or bool(
            baseline
            and (baseline.is_damaged or self._context.maintenance.rests_on_damage(baseline.record))
        )
        draft = decide(
            full,
            baseline,
            committer.parent,
            force_full=forced,
            continues_stream=options.continues_stream,
        )
        return requests[0], draft

    def go_on_from(self, plan: LoadPlan, committer: Committer | None, *, renamed: bool) -> None:
        """Applies a restore, inside its turn, and makes that version the baseline.

        `committer` has found the version. It is None if that is in another store. The walk before
        the plan has flushed the model.
        """
        snapshot, ranks, baseline = plan.snapshot, self._ranks, None
        if committer is not None:
            with ranks.all_or_none():
                was_trained = RANDOM in snapshot.dense()  # And not imported.
                equal = was_trained and not plan.skipped and not renamed
                read = partial(saved_entries, snapshot, ranks.rank, ranks.size)
                dense = snapshot.retrying(read) if was_trained else {}
                baseline = Baseline(snapshot.record, snapshot.tables if equal else {}, dense)
        self._state = State(Phase.PARTLY_LOADED, self._state.baseline)
        with noting("The model is partly loaded: restore a sound version."), ranks.all_or_none():
            zeroed = {  # They cannot be deleted, so the next version must have them.
                each.shard.region: each.extra_ids(snapshot)
                for each in plan.streamed
                if each.shard.region.keyed and not each.shard.can_delete
            }
            plan.apply(on_rows_loaded=self.model.reset, flushed=True)
            for shard, tracker in self.model.shards:
                if shard.region in zeroed:
                    tracker.mark(zeroed[shard.region])
        self._context.committer = committer or Committer(self._folder, self._options.kind)
        self._context.finiteness = Finiteness(self._open_last_version, self._options.refuses)
        self._state = State(Phase.IN_STEP if baseline else Phase.NEW, baseline)
        if baseline is not None:
            self._context.stats.note_restore(snapshot.record.version(), len(snapshot.layers))

    def audit(self) -> dict[str, int]:
        """Compares the model with the baseline, and marks the rows that tracking has missed."""

        def audit() -> dict[str, int]:
            with self._ranks.hang_up_if_interrupted():
                return self.model.audit(self._open_baseline) if self._state.baseline else {}

        return self.in_turn("audit", audit)

    def revert(self, rows: Any, version: Any, step: Any, raw: Any) -> None:
        def revert() -> None:
            with self._ranks.hang_up_if_interrupted():
                revert_in_job(self._context, rows, version, step, raw)

        self.in_turn("revert", revert)

    def erase(self, rows: Any, raw: Any) -> Erased:
        def erase() -> Erased:
            baseline, committer = self._state.baseline, self._context.committer
            with self._ranks.hang_up_if_interrupted():
                was_newest = self._ranks.on_leader(
                    lambda: baseline and baseline.record == committer.parent
                )
                erased, newest = erase_in_job(
                    self._context, rows, raw, is_writer=baseline is not None
                )
            if baseline and was_newest and newest and newest.number == baseline.record.number + 1:
                # That version has all of its dense state, and the next cannot refer past it.
                self._state = State(self._state.phase, Baseline(newest, baseline.tables))
            return erased

        return self.in_turn("erase", erase)

    def mark_dirty(self, table: str, ids: Any) -> None:
        self.check("mark_dirty")
        self.model.mark_dirty(table, ids)

    def check(self, call: Call) -> None:
        self._state.check(call)

    def wait(self) -> None:
        """Waits for the pending save, and raises its error if it has one."""
        if self._process == os.getpid():
            self._join_pending()
            self._turns.take(self._finish_pending)

    def close(self, *, cancel_compaction: bool = False) -> None:
        """Like `wait`, it does nothing in a forked child: the pending save is the parent's."""

        def close() -> None:
            if self._state.job is not None:
                self._state.job.background.outcome()  # If this is interrupted, we stay open.
            try:
                self._finish_pending()
            finally:
                self._state = State(Phase.CLOSED)
                self.model.close()
                self._context.staging.release()
                self._ranks.close()
                self._context.maintenance.close(cancel=cancel_compaction)

        if self._process == os.getpid():
            self._join_pending()
            self._turns.take(close)

    def in_turn(
        self,
        call: Call,
        action: Callable[[], T],
        on_failure: Callable[[BaseException], None] | None = None,
    ) -> T:
        """Runs an action once the pending save has ended, if the state allows that call.

        If that save has failed, its error is raised instead, unless `on_failure` takes it.
        """
        if self._process != os.getpid():
            self._take_over_in_child()
        self._join_pending()

        def run() -> T:
            try:
                return action()
            finally:
                self.model.live.release()

        return self._turns.take(run, first=partial(self._begin, call, on_failure))

    def _begin(self, call: Call, on_failure: Callable[[BaseException], None] | None) -> None:
        try:
            self._finish_pending()
        except DeltaStoreError as error:
            if on_failure is None or isinstance(error, LostStoreError | CoordinationError):
                raise
            on_failure(error)
        self._state.check(call)
        self._ranks.begin_call(call)

    def _take_over_in_child(self) -> None:
        """A forked child may carry on in its parent's place, if nothing was left half done."""
        job = self._state.job
        if self._ranks.size > 1 or (job is not None and not job.background.is_resolved):
            raise DeltaStoreError(
                "This process was forked from the one that attached, during a save or on one of "
                "several ranks. Make the call in the parent."
            )
        log.warning("A forked child uses %s. Once it saves, its parent cannot.", self._folder)
        self._context.maintenance = BackgroundMaintenance(
            self._folder, self._options.retention, self._options.maintain
        )
        self._process = os.getpid()

    def _join_pending(self) -> None:
        """Comes before a turn, because the callbacks of the save's future may need one too."""
        job = self._state.job
        if job is not None:
            job.background.join()

    def _finish_pending(self) -> None:
        """Leaves the phase SAVING. Each step can be repeated, in case of an interrupt."""
        job = self._state.job
        if job is None:
            return
        error = job.background.outcome()
        if job.result is not None:  # Its tag may still have failed.
            self.model.mark_saved()
            if self._options.on_saved is not None:
                self._options.on_saved()
            self._state = State(Phase.IN_STEP, job.result)
        elif error is not None:
            self._state = self._state.after_failure(error)
        # If every rank was interrupted, each caller has had its KeyboardInterrupt already.
        if error is not None and not isinstance(error, InterruptedEverywhereError):
            raise error

    def any_rank(self, flag: Callable[[], bool]) -> bool:
        """Once the pending save has ended. All ranks call it."""
        return self.in_turn("wait", lambda: self._ranks.agree(flag, any))

    def _open_last_version(self) -> Snapshot:
        if self._state.baseline is None and self._options.continues_stream:
            history = History.open(self._folder)
            return Snapshot.open(history, history.resolve())
        return self._open_baseline()

    def _open_baseline(self) -> Snapshot:
        if self._state.baseline is None:
            raise NotFoundError("Nothing has been saved or restored.")
        return Snapshot.open(History.open(self._folder), self._state.baseline.record)
