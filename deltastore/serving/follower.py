"""Keeps a serving model up to date with a store."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any, Self

from torch import nn

from deltastore.errors import (
    ConflictError,
    DamagedStoreError,
    DeltaStoreError,
    InvalidInputError,
    MismatchError,
    noting,
)
from deltastore.loading import LoadOptions, LoadPlan, NoRoomError, plan_update, to_rename
from deltastore.model import LiveModel
from deltastore.saving import free_memory
from deltastore.serving.choosing import Chooser
from deltastore.serving.refresh_hook import RefreshHook
from deltastore.serving.shared_lock import SharedLock
from deltastore.storage import Folder, Ids, Url
from deltastore.store import (
    Version,
    VersionName,
    check_callable,
    to_count,
    to_flag,
    to_number,
    to_version_or_step,
)
from deltastore.store.format import Record
from deltastore.store.read import History, moving_on
from deltastore.turns import Turns

log = logging.getLogger("deltastore")


@dataclass(frozen=True)
class _Held:
    """What the model holds. It is replaced whole, so Ctrl-C cannot leave its fields at odds."""

    record: Record | None = None
    unused_tables: int = 0
    erasures: tuple[int, bool] = (0, True)  # As `_last_erasure` gave it.
    is_mixed: bool = False


@dataclass
class _Pin:
    """The version asked for. Its `record` is kept even if it is pruned, until a tag moves."""

    version: VersionName | None
    step: int | None
    record: Record | None = None

    @property
    def names_a_version(self) -> bool:
        return isinstance(self.version, int | datetime) or self.step is not None


class _NotServingError(DeltaStoreError, TimeoutError):
    pass


class Follower:
    """Brings a float or quantized model to a store's newest version, reading only what changed.

    Serve each request inside `with follower.lock:`, which any number of threads may hold at once,
    and it sees one whole version. Nothing is loaded before the first `refresh`. It moves neither to
    a version that has turned NaN or infinite, nor to one of another model, unless that is named.

    Args:
        tables: Follows only these tables.
        rename: Maps name prefixes in the store to prefixes in the model.
        dense: Whether to follow the model's dense state too.
        version, step: Starts pinned to that version. A tag is followed wherever it moves.
        interval: Refreshes in the background, every so many seconds, and logs failures.
        staging_bytes: The most memory for the rows of one refresh, though a quarter of the tables
            is always allowed. The default is half of what is free.
        on_refresh: Is called after each refresh, outside the lock, with the version and the sorted
            ids that have changed or gone, by table. None in their place means all. If it raises,
            the next refresh calls it again, with those ids too.
    """

    def __init__(
        self,
        model: nn.Module,
        url: Url,
        *,
        tables: Collection[str] | None = None,
        rename: Mapping[str, str] | None = None,
        dense: bool = True,
        version: VersionName | None = None,
        step: int | None = None,
        interval: float | None = None,
        staging_bytes: int | None = None,
        on_refresh: Callable[[Version, dict[str, Ids | None]], object] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if interval is not None and not 0 < to_number(interval, "interval") < 1e9:
            raise InvalidInputError(f"interval must be a positive number, not {interval!r}.")
        budget = None if staging_bytes is None else to_count(staging_bytes, "staging_bytes")
        check_callable(on_refresh, "on_refresh")
        self._folder, self._hook = Folder(url, storage_options), RefreshHook(on_refresh)
        self._live, self._budget = LiveModel(model), budget
        self._options = LoadOptions(
            advice="Give it the trainer's shapes, or pass tables=, rename= or dense=False.",
            tables=tables,
            rename=to_rename(rename),
            dense="all" if to_flag(dense, "dense") else "none",
            skip_unused=True,
            absent_as_zeros=True,
            may_grow=False,
        )
        self._held = _Held()
        self._lock, self._refreshes = SharedLock(lambda: self._held.is_mixed), Turns()
        self._history: History | None = None
        self._newest: Record | None = None
        self._chooser: Chooser | None = None
        self._erasures = self._held.erasures  # The store's, at the last look.
        self._no_room: tuple[Record, NoRoomError] | None = None
        self._said, self._model_changed = "", False
        self._answered_at = self._made_at = time.monotonic()
        self._failures, self._last_error = 0, ""
        self._last = {"rows": 0.0, "refresh_seconds": 0.0, "lock_seconds": 0.0}
        self.pin(version, step=step)
        self._stopped = threading.Event()
        self._poller = threading.Thread(
            target=self._poll, args=(interval,), name="deltastore-follower", daemon=True
        )
        if interval is not None:
            self._poller.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def lock(self) -> SharedLock:
        return self._lock

    @property
    def version(self) -> Version | None:
        """What the model holds. None until a first refresh has succeeded."""
        current = self._current
        return current.version() if current else None

    @property
    def lag(self) -> int:
        """How many versions the model is behind, as of the last look at the store."""
        current, newest = self._current, self._newest
        if newest is None:
            return 0
        if current is None or current.store != newest.store:
            return newest.number
        return max(0, newest.number - current.number)

    def pin(self, version: VersionName | None = None, *, step: int | None = None) -> None:
        """Makes refreshes go to that version and stay there. With no argument, to the newest."""
        self._pin = _Pin(*to_version_or_step(version, step))

    def stats(self) -> dict[str, float]:
        """Numbers for any logger. It does no I/O. With no version, the age is its own."""
        current, newest, now = self._current, self._newest, time.monotonic()
        age = (datetime.now(UTC) - current.time).total_seconds() if current else now - self._made_at
        return self._last | {
            "version": current.number if current else 0,
            "step": current.step if current else 0,
            "version_age_seconds": age,
            "lag": self.lag,
            "seconds_since_store_answered": now - self._answered_at,
            "failures_in_a_row": self._failures,
            "model_changed": int(self._model_changed),
            "not_finite": int(bool(newest and newest.not_finite)),
            "holds_erased_rows": int(bool(current) and self._must_compare),
        }

    def refresh(self) -> Version | None:
        """Returns the version now served, or None if nothing is new.

        If it raises, the model still holds `version`, whole. A first load may
        stop halfway, as may Ctrl-C. Then taking the lock raises, until a refresh succeeds.
        """
        self._lock._check_not_held()
        try:
            return self._refreshes.take(self._refresh_and_tell)
        except Exception as error:
            self._failures, self._last_error = self._failures + 1, str(error)
            raise

    def wait(self, timeout: float | None = None) -> Version:
        """Returns once a version is served. Without `interval=`, it refreshes meanwhile."""
        self._lock._check_not_held()
        deadline = time.monotonic() + (
            math.inf if timeout is None else to_number(timeout, "timeout")
        )
        while True:
            if self._current is None and not self._poller.is_alive():
                self.refresh()
            if (version := self.version) is not None:
                return version
            if time.monotonic() >= deadline or self._stopped.is_set():
                why = self._last_error if self._failures else self._said
                raise _NotServingError(f"No version of {self._folder} is served yet. {why}")
            pause = 0.01 if self._poller.is_alive() else 0.5
            time.sleep(max(0, min(pause, deadline - time.monotonic())))

    def close(self) -> None:
        """Stops refreshing in the background."""
        self._lock._check_not_held()
        self._stopped.set()
        if self._poller.is_alive():
            self._poller.join()

    @property
    def _current(self) -> Record | None:
        return self._held.record

    @property
    def _must_compare(self) -> bool:
        """After an erasure, even the version that it serves has changed."""
        return self._erasures != self._held.erasures

    def _refresh_and_tell(self) -> Version | None:
        started, pin = time.perf_counter(), self._pin
        has_moved, version = moving_on(self._refresh, pin.names_a_version or None), self.version
        if has_moved and version:
            seconds = time.perf_counter() - started
            self._last = self._last | {"refresh_seconds": seconds}
            log.info(
                "Serving version %d, of step %d, after %.3f s.",
                version.number,
                version.step,
                seconds,
            )
        if version:
            self._hook.tell(version)
        self._failures = 0 if self._history else self._failures + (self._current is not None)
        return version if has_moved else None

    def _refresh(self) -> bool:
        """Returns whether it has loaded anything."""
        wanted, self._erasures = self._find_wanted(), self._last_erasure()
        if wanted is not None and wanted == self._current:
            self._model_changed = False
        plan = None if wanted in (None, self._current) else self._plan_if_it_fits(wanted)
        if plan is None and self._must_compare:
            plan = self._plan_own_version()
        if plan is None:
            return False
        self._hook.expect(plan)
        self._lock._run_alone(partial(self._apply, plan))
        if self._current == wanted and not (self._newest and self._newest.not_finite):
            self._said, self._model_changed = "", False
        return True

    def _last_erasure(self) -> tuple[int, bool]:
        """Its count, and whether all layers have it. A mirror gets its version before that."""
        history, newest = self._history, self._newest
        if history is None or newest is None:
            return self._held.erasures
        if not newest.erasures or self._held.erasures == (newest.erasures, True):
            return newest.erasures, True
        with contextlib.suppress(DamagedStoreError):
            return newest.erasures, history.erasures() == newest.erasures
        return newest.erasures, False

    def _plan_own_version(self) -> LoadPlan | None:
        current, history = self._current, self._history
        if current is None or history is None or current.store != history.identity.id:
            return None
        if current.number in history.expiry():
            self._say(
                f"Rows have been erased from {self._folder}, and version {current.number} was "
                "pruned. They are served until this follower moves to another version."
            )
            return None
        self._lock._run_alone(self._rediscover)
        return self._plan(current)

    def _plan_if_it_fits(self, wanted: Record) -> LoadPlan | None:
        """Or else for the last version that does. A version that was named must fit."""
        chooser, is_named = self._chooser, self._pin.names_a_version
        assert chooser is not None
        choice = None if is_named else chooser.is_known_misfit(wanted)
        if choice is None:
            self._lock._run_alone(self._rediscover)  # The model's tensors may have been replaced.
            try:
                plan = self._plan(wanted)
                if is_named or _unused_tables(plan) <= self._held.unused_tables:
                    return plan
            except MismatchError:
                if is_named:
                    raise
            choice = chooser.best_fit(wanted, self._live)
        record = choice.record
        if choice.reason:
            current = self._current
            # A tag says what may be served, so only a server that has nothing takes another.
            if current and (self._pin.version or not record or record.number < current.number):
                record = current
            stays = f"Staying on version {record.number}" if record else "Waiting for one that fits"
            self._say(f"{self._folder} has versions of another model. {stays}. {choice.reason}")
            self._model_changed = True
        return None if record is None or record == self._current else self._plan(record)

    def _plan(self, target: Record) -> LoadPlan:
        assert self._history is not None
        if self._no_room and self._no_room[0] == target:  # Finding that out again is slow.
            raise NoRoomError(str(self._no_room[1]))
        budget = free_memory() // 2 if self._budget is None else self._budget
        try:
            return plan_update(
                self._history,
                self._current,
                target,
                self._live,
                self._options,
                budget,
                must_compare=self._must_compare,
            )
        except NoRoomError as error:
            self._no_room = target, NoRoomError(str(error))
            raise
        except MemoryError:
            raise NoRoomError(
                "The rows that differ do not fit in memory. Set staging_bytes=."
            ) from None

    def _rediscover(self) -> None:
        self._live = self._live.walked_again()
        self._live.flush()

    def _apply(self, plan: LoadPlan) -> None:
        started, rows = time.perf_counter(), sum(len(each.ids) for each in plan.fetched)
        self._held = _Held(unused_tables=self._held.unused_tables, is_mixed=True)
        with noting("The model is partly loaded until a refresh succeeds."):
            plan.apply()
        self._held = _Held(plan.snapshot.record, _unused_tables(plan), self._erasures)
        self._last = self._last | {"rows": rows, "lock_seconds": time.perf_counter() - started}

    def _find_wanted(self) -> Record | None:
        """The pinned version, or the newest that is finite. None if there is none yet."""
        self._look_at_store()
        history, newest, pin = self._history, self._newest, self._pin
        if history is None or newest is None or self._chooser is None:
            self._say(f"Waiting for a first version at {self._folder}.")
            return None
        if (pin.version, pin.step) == (None, None):
            if newest.not_finite:
                self._say(
                    f"The newest versions at {self._folder} have turned NaN or infinite, so they "
                    "are not served. Roll the store back, or name one with pin()."
                )
            return self._chooser.last_finite(newest)
        wanted = pin.version
        if isinstance(wanted, str):
            wanted = history.tags().find(wanted)
            if wanted is None:
                self._say(f"Waiting for the tag {pin.version!r} at {self._folder}.")
                return None
        known = pin.record
        has_moved = known and isinstance(wanted, int) and wanted != known.number
        if known is None or known.store != newest.store or has_moved:
            pin.record = history.resolve(pin.version, pin.step)
        return pin.record

    def _say(self, message: str) -> None:
        """Once, for as long as it stays true."""
        if message != self._said:
            log.warning("%s", message)
        self._said = message

    def _look_at_store(self) -> None:
        try:
            if self._history is not None:
                self._newest = self._history.newest(self._newest)
                if self._newest is None:
                    self._history.check_identity()
        except ConflictError:
            log.warning(
                "The store at %s is gone. A new one will be compared in full.", self._folder
            )
            self._history = self._newest = None
        if self._history is None:
            history = History.find(self._folder)
            self._history, self._newest = history, history.newest() if history else None
            self._chooser = Chooser(history, self._options) if history else None
        if self._history is not None:
            self._answered_at = time.monotonic()

    def _poll(self, interval: float) -> None:
        while True:
            try:
                self.refresh()
            except Exception as error:
                known = isinstance(error, DeltaStoreError)
                log.error("Refresh failed: %s", error, exc_info=not known)
            if self._stopped.wait(interval):
                return


def _unused_tables(plan: LoadPlan) -> int:
    return len(plan.skipped.keys() & plan.snapshot.tables.keys())
