"""Saves a tracked model again and again, each time relative to the last version."""

import logging
import os
import socket
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from torch import nn

from deltastore.errors import (
    DeltaStoreError,
    MismatchError,
    noting,
)
from deltastore.model import LiveModel
from deltastore.saving.auditing import count_missed_rows, mark_missed_rows
from deltastore.saving.decision import decide
from deltastore.saving.job import Intent, SaveJob
from deltastore.saving.maintenance import BackgroundMaintenance
from deltastore.saving.ranks import InterruptedEverywhereError, Ranks
from deltastore.saving.restoring import RestoreRequest, prepare_restore
from deltastore.saving.selection import ChangedRows, Choice, Selector, select_all
from deltastore.saving.staging import Staging
from deltastore.saving.state import Call, Phase, State
from deltastore.saving.store_checks import (
    check_first_save,
    check_same_url,
    check_store_is_shared,
    warn_if_another_model,
)
from deltastore.saving.tracked_model import TrackedModel
from deltastore.saving.turns import Turns
from deltastore.storage import Encoding, Folder
from deltastore.store import Version, to_flag, to_integer, to_tag
from deltastore.store.format import Kind, encode_extra
from deltastore.store.maintenance import Retention, check_can_tag
from deltastore.store.read import History, Snapshot
from deltastore.store.write import Committer, Draft, LostStoreError
from deltastore.tables import Captured, Shard

log = logging.getLogger("deltastore")

T = TypeVar("T")


@dataclass(frozen=True)
class SaverOptions:
    """With `may_append`, versions in the store are no obstacle to a first save.

    `view` turns each shard into what is saved of it.
    """

    folder: Folder
    kind: Kind
    encoding: Encoding
    staging_bytes: int | None
    retention: Retention
    track: str
    may_append: bool
    view: Callable[[Shard], Shard] | None = None
    check_finite: bool = False


@dataclass(frozen=True)
class _Request:
    step: int
    extra: Any
    full: bool
    tag: str | None
    reshaped: bool


class Saver:
    """Owns the trackers, the staging buffer, the committer, and the one `State` of them all.

    Every rank makes the same calls. Making a saver talks to no other rank, and `attach` does.
    Only the leader's committer is ever used.
    """

    def __init__(
        self, model: nn.Module, optimizer: Any, ranks: Ranks, options: SaverOptions
    ) -> None:
        self._ranks, self._options, self._folder = ranks, options, options.folder
        self._model = TrackedModel(model, optimizer, ranks, options.view, options.track)
        self._staging = Staging(options.staging_bytes)
        self._maintenance = BackgroundMaintenance(options.folder, options.retention)
        self._committer = Committer(options.folder, options.kind)
        self._turns = Turns()
        self._state = State()
        self._process = os.getpid()
        self._store_is_shared = ranks.size == 1

    def attach(self, check_shard: Callable[[Shard], None] | None = None) -> None:
        """Hooks the model. `check_shard` may refuse one by raising."""
        try:
            self._ranks.agree(partial(str, self._folder), partial(check_same_url, self._folder))
            hosts = self._ranks.agree(socket.gethostname, Counter[str])
            self._staging.ranks_on_host = hosts[socket.gethostname()]
            self._model.refresh()
            with self._ranks.all_or_none():
                if check_shard is not None:
                    for shard, _ in self._model.shards:
                        check_shard(shard)
        except BaseException:
            self.close()
            raise

    def save(
        self,
        step: int,
        extra: Any,
        capture: Callable[[LiveModel], dict[str, Captured]],
        *,
        full: bool = False,
        tag: str | None = None,
        select: Selector | None = None,
    ) -> Future[Version]:
        """`capture` gives the dense state, and `select` picks among the changed rows."""
        started = time.perf_counter()

        def save() -> Future[Version]:
            with self._ranks.hang_up_if_interrupted():
                if not self._store_is_shared:
                    check_store_is_shared(self._folder, self._ranks)
                    self._store_is_shared = True
                intent, dense = self._decide(step, extra, full, tag, capture)  # Step 1.
                job = SaveJob(
                    intent,
                    self._state.baseline,
                    self._folder,
                    self._ranks,
                    self._committer,
                    self._maintenance,
                    started,
                )
                self._state = State(Phase.SAVING, self._state.baseline, job)
            try:
                job.copy(self._model, select or self._select_all, dense, self._staging)  # Step 2.
            finally:  # The other ranks are waiting to hear from this one, whatever has happened.
                job.write_and_commit()  # Steps 3 and 4, in the background.
            return job.background.future

        return self._call("save", save)

    def restore(self, make_request: Callable[[], RestoreRequest]) -> Version | None:
        """Loads a version, and makes it the baseline. Returns None if the store has none."""

        @self._ranks.hang_up_if_interrupted()
        def restore() -> Version | None:
            with self._ranks.all_or_none():
                request = make_request()
            own, kind = str(request.folder) == str(self._folder), self._options.kind
            # The saver takes this committer over only if the restore succeeds.
            committer = Committer(request.folder, kind)
            ready = prepare_restore(request, committer, self._model, self._ranks, own=own)
            if ready is None:
                return None
            self._state = State(Phase.PARTLY_LOADED, self._state.baseline)
            note = "The model is partly loaded: restore a sound version."
            with noting(note), self._ranks.all_or_none():
                ready.plan.apply(on_rows_loaded=self._model.reset, flushed=True)
            self._committer = committer if own else Committer(self._folder, kind)
            self._state = State(Phase.IN_STEP, ready.baseline) if own else State()
            return ready.version

        return self._call("restore", restore)

    def audit(self) -> dict[str, int]:
        """Compares the model with the baseline, and marks the rows that tracking has missed."""

        @self._ranks.hang_up_if_interrupted()
        def audit() -> dict[str, int]:
            if self._state.baseline is None:
                return {}
            self._model.refresh()
            find = partial(mark_missed_rows, self._model, self._open_baseline)
            return self._ranks.agree(find, count_missed_rows)

        return self._call("audit", audit)

    def mark_dirty(self, table: str, ids: Any) -> None:
        self.check("mark_dirty")
        self._model.mark_dirty(table, ids)

    def check(self, call: Call) -> None:
        self._state.check(call)

    def wait(self) -> None:
        """Waits for the pending save, and raises its error if it has one."""
        if self._process == os.getpid():
            self._in_turn(self._finish_pending)

    def close(self, *, cancel_compaction: bool = False) -> None:
        """Like `wait`, it does nothing in a forked child: the pending save is the parent's."""

        def close() -> None:
            if self._state.job is not None:
                self._state.job.background.outcome()  # If this is interrupted, we stay open.
            try:
                self._finish_pending()
            finally:
                self._state = State(Phase.CLOSED)
                self._model.close()
                self._staging.release()
                self._ranks.close()
                self._maintenance.finish(cancel_compaction=cancel_compaction)

        if self._process == os.getpid():
            self._in_turn(close)

    def _call(self, call: Call, action: Callable[[], T]) -> T:
        """Runs an action once the pending save has ended, if the state allows it."""

        def run() -> T:
            self._finish_pending()
            self._state.check(call)
            self._ranks.begin_call(call)
            try:
                return action()
            except LostStoreError as error:
                self._state = self._state.after_failure(error)
                raise

        if self._process != os.getpid():
            self._take_over_in_child()
        return self._in_turn(run)

    def _take_over_in_child(self) -> None:
        """A forked child may carry on in its parent's place, if nothing was left half done."""
        job = self._state.job
        if self._ranks.size > 1 or (job is not None and not job.background.is_resolved):
            raise DeltaStoreError(
                "This process was forked from the one that attached, during a save or on one of "
                "several ranks. Make the call in the parent."
            )
        log.warning("A forked child uses %s. Once it saves, its parent cannot.", self._folder)
        self._maintenance = BackgroundMaintenance(self._folder, self._options.retention)
        self._process = os.getpid()

    def _in_turn(self, action: Callable[[], T]) -> T:
        """Waits for the pending save first, because the callbacks of its future may need a turn."""
        job = self._state.job
        if job is not None:
            job.background.join()
        return self._turns.take(action)

    def _finish_pending(self) -> None:
        """Leaves the phase SAVING. Each step can be repeated, in case of an interrupt."""
        job = self._state.job
        if job is None:
            return
        error = job.background.outcome()
        if job.is_committed:  # Its tag may still have failed.
            self._model.mark_saved()
            job.mark_saved()
            self._state = State(Phase.IN_STEP, job.result_as_baseline())
        elif error is not None:
            self._state = self._state.after_failure(error)
        # Every caller has seen an interrupt.
        if error is not None and not isinstance(error, InterruptedEverywhereError):
            raise error

    def _decide(
        self,
        step: int,
        extra: Any,
        full: bool,
        tag: str | None,
        capture: Callable[[LiveModel], dict[str, Captured]],
    ) -> tuple[Intent, dict[str, Captured]]:
        """Every rank walks its model and checks its arguments, and the leader decides.

        That is one exchange, unless some rank's tables have changed shape.
        """
        dense: dict[str, Captured] = {}

        def request(reshaped: bool) -> _Request:
            checked = to_integer(step, "step"), encode_extra(extra), to_flag(full, "full")
            return _Request(*checked, None if tag is None else to_tag(tag, "tag"), reshaped)

        def walk_and_request() -> _Request:
            reshaped = self._model.walk()
            dense.update(capture(self._model.live))
            return request(reshaped)

        intent = self._ranks.agree(walk_and_request, self._decide_unless_reshaped)
        if intent is None:
            self._model.merge_layouts()
            intent = self._ranks.agree(partial(request, False), self._decide_as_leader)
        return intent, dense

    def _decide_unless_reshaped(self, requests: list[_Request]) -> Intent | None:
        return None if any(r.reshaped for r in requests) else self._decide_as_leader(requests)

    def _decide_as_leader(self, requests: list[_Request]) -> Intent:
        first, committer, baseline = requests[0], self._committer, self._state.baseline
        for rank, request in enumerate(requests):
            if request.step != first.step:
                raise MismatchError(
                    f"Rank 0 is saving step {first.step}, and rank {rank} step {request.step}. "
                    "Save at the same step on every rank."
                )
        tables, published = self._model.layout.tables, self._options.kind == "published"
        if baseline is None and not committer.has_begun:
            check_first_save(committer, self._folder, self._options.may_append)
            if published:
                warn_if_another_model(committer, self._folder, tables)
        path = committer.next_layer_path()
        if first.tag is not None:
            check_can_tag(committer.history)
        decision = decide(
            baseline,
            committer.parent,
            tables,
            force_full=any(request.full for request in requests),
            continues_stream=published,
        )
        encoding, ranks = self._options.encoding, self._ranks.size
        draft = Draft(
            path, committer.format, encoding, tables, decision.whole, decision.full, ranks
        )
        finite = self._options.check_finite
        return Intent(draft, first.step, first.extra, decision.restored_from, first.tag, finite)

    def _select_all(self, changes: Sequence[ChangedRows]) -> Choice:
        return select_all(changes, self._open_baseline)

    def _open_baseline(self) -> Snapshot:
        assert self._state.baseline is not None
        return Snapshot.open(History.open(self._folder), self._state.baseline.record)
