"""Keeps a serving model up to date with a store."""

import logging
import threading
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from torch import nn

from deltastore.errors import ConflictError, DeltaStoreError, InvalidInputError, noting
from deltastore.loading import LoadOptions, LoadPlan, plan_update, to_rename
from deltastore.model import LiveModel
from deltastore.serving.shared_lock import SharedLock
from deltastore.storage import Folder, Url
from deltastore.store import Version, to_count, to_flag, to_number, to_version_or_step
from deltastore.store.format import Record
from deltastore.store.read import History
from deltastore.turns import Turns

log = logging.getLogger("deltastore")


@dataclass
class _Pin:
    """The version asked for. Its `record` is kept even if it is pruned, until a tag moves."""

    version: int | str | None
    step: int | None
    record: Record | None = None


class Follower:
    """Brings a float or quantized model to a store's newest version, reading only what changed.

    Serve each request inside `with follower.lock:`, which any number of threads may hold at once,
    and it sees one whole version. Nothing is loaded before the first `refresh`.

    Args:
        tables: Follows only these tables.
        rename: Maps name prefixes in the store to prefixes in the model.
        dense: Whether to follow the model's dense state too.
        version, step: Starts pinned to that version. A tag is followed wherever it moves.
        interval: Refreshes in the background, every so many seconds, and logs failures.
        staging_bytes: A full reload larger than this streams into the model under the lock,
            instead of being fetched into memory first.
    """

    def __init__(
        self,
        model: nn.Module,
        url: Url,
        *,
        tables: Collection[str] | None = None,
        rename: Mapping[str, str] | None = None,
        dense: bool = True,
        version: int | str | None = None,
        step: int | None = None,
        interval: float | None = None,
        staging_bytes: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if interval is not None and not 0 < to_number(interval, "interval") < 1e9:
            raise InvalidInputError(f"interval must be a positive number, not {interval!r}.")
        budget = None if staging_bytes is None else to_count(staging_bytes, "staging_bytes")
        self._folder = Folder(url, storage_options)
        self._live, self._budget = LiveModel(model), budget
        self._options = LoadOptions(
            advice="Pass tables=, rename= or dense=False.",
            tables=tables,
            rename=to_rename(rename),
            dense="all" if to_flag(dense, "dense") else "none",
            skip_unused=True,
            absent_as_zeros=True,
        )
        self._lock, self._refreshes = SharedLock(), Turns()
        self._history: History | None = None
        self._current: Record | None = None
        self._newest: Record | None = None
        self._said_waiting = False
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
        """What the model holds. None before the first refresh, or if a streaming one failed."""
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

    def pin(self, version: int | str | None = None, *, step: int | None = None) -> None:
        """Makes refreshes go to that version and stay there. With no argument, to the newest."""
        self._pin = _Pin(*to_version_or_step(version, step))

    def refresh(self) -> Version | None:
        """Returns the version now served, or None if nothing is new.

        If it raises or is interrupted, the model still holds `version`, whole. Only if `version`
        is None is the model mixed, until a refresh succeeds.
        """
        self._lock._check_not_held()
        return self._refreshes.take(self._refresh)

    def close(self) -> None:
        """Stops refreshing in the background."""
        self._lock._check_not_held()
        self._stopped.set()
        if self._poller.is_alive():
            self._poller.join()

    def _refresh(self) -> Version | None:
        target = self._find_target()
        if self._history is None or target is None or target == self._current:
            return None
        self._lock._run_alone(self._rediscover)  # The model's tensors may have been replaced.
        try:
            plan = plan_update(
                self._history, self._current, target, self._live, self._options, self._budget
            )
        except MemoryError:
            raise DeltaStoreError(
                "A full reload does not fit in memory. Set staging_bytes=."
            ) from None
        self._lock._run_alone(partial(self._apply, plan, target))
        log.info("Serving version %d, of step %d.", target.number, target.step)
        return target.version()

    def _rediscover(self) -> None:
        self._live = self._live.walked_again()

    def _apply(self, plan: LoadPlan, target: Record) -> None:
        self._current = None
        with noting("The model is partly loaded until a refresh succeeds."):
            plan.apply()
        self._current = target

    def _find_target(self) -> Record | None:
        """The version to serve: the pinned one, or the newest. None if there is none yet."""
        self._look_at_store()
        history, newest, pin = self._history, self._newest, self._pin
        if history is None or newest is None:
            return self._wait_for("a first version")
        wanted = pin.version
        if isinstance(wanted, str):
            wanted = history.tags().find(wanted)
            if wanted is None:
                return self._wait_for(f"the tag {pin.version!r}")
        self._said_waiting = False
        if (wanted, pin.step) == (None, None):
            return newest
        known = pin.record
        if known is None or known.store != newest.store or wanted not in (None, known.number):
            pin.record = history.resolve(pin.version, pin.step)
        return pin.record

    def _wait_for(self, what: str) -> Record | None:
        if not self._said_waiting:
            log.warning("Waiting for %s at %s.", what, self._folder)
        self._said_waiting = True
        return None

    def _look_at_store(self) -> None:
        try:
            if self._history is not None:
                self._newest = self._history.newest(self._newest)
                if self._newest is None:
                    self._history.check_identity()
        except ConflictError:
            log.warning("The store at %s is gone. A new one will be loaded in full.", self._folder)
            self._history = self._newest = None
        if self._history is None:
            history = History.find(self._folder)
            self._history, self._newest = history, history.newest() if history else None

    def _poll(self, interval: float) -> None:
        while True:
            try:
                self.refresh()
            except Exception as error:
                known = isinstance(error, DeltaStoreError)
                log.error("Refresh failed: %s", error, exc_info=not known)
            if self._stopped.wait(interval):
                return
