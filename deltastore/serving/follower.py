"""Keeps a serving model up to date with a store."""

import logging
import threading
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

from torch import nn

from deltastore.errors import ConflictError, DeltaStoreError, InvalidInputError
from deltastore.loading.options import Wishes
from deltastore.loading.prefetch import Updater
from deltastore.model.live_model import LiveModel
from deltastore.serving.shared_lock import SharedLock
from deltastore.storage.folder import Folder, Url
from deltastore.store.arguments import to_integer
from deltastore.store.format.records import Record
from deltastore.store.read.history import History
from deltastore.store.version import Version

log = logging.getLogger("deltastore")


@dataclass
class _Pin:
    """Resolved once, and then kept even if the version is pruned."""

    version: int | None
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
        version, step: Starts pinned to that version.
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
        version: int | None = None,
        step: int | None = None,
        interval: float | None = None,
        staging_bytes: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if interval is not None and not (isinstance(interval, int | float) and interval > 0):
            raise InvalidInputError(f"interval must be a positive number, not {interval!r}.")
        budget = None if staging_bytes is None else to_integer(staging_bytes, "staging_bytes")
        self._folder = Folder(url, storage_options)
        self._model, self._live, self._budget = model, LiveModel(model), budget
        self._wishes = Wishes(tables, rename or {}, bool(dense))
        self._lock, self._refreshing = SharedLock(), threading.Lock()
        self._history: History | None = None
        self._current: Record | None = None
        self._newest: Record | None = None
        self._waiting = False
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
        same = current and newest and current.store == newest.store
        return max(
            0, (newest.number if newest else 0) - (current.number if current and same else 0)
        )

    def pin(self, version: int | None = None, *, step: int | None = None) -> None:
        """Makes refreshes go to that version and stay there. With no argument, to the newest."""
        if version is not None and step is not None:
            raise InvalidInputError("Give either a version or a step, not both.")
        self._pin = _Pin(version, step)

    def refresh(self) -> Version | None:
        """Returns the version now served, or None if nothing is new.

        If it raises, the model still holds `version`, whole.
        """
        self._lock._check_not_held()
        with self._refreshing:
            target = self._look()
            if self._history is None or target is None or target == self._current:
                return None
            with self._lock._exclusive():  # The model's tensors may have been replaced.
                self._live = LiveModel(self._model, previous=self._live)
            try:
                apply = Updater(self._live, self._wishes, self._budget).prepare(
                    self._history, self._current, target
                )
            except MemoryError:
                raise DeltaStoreError(
                    "A full reload does not fit in memory. Set staging_bytes=."
                ) from None
            with self._lock._exclusive():
                self._current = None
                try:
                    apply()
                except DeltaStoreError as error:
                    error.args = (f"{error} The model is partly loaded until a refresh succeeds.",)
                    raise
                self._current = target
        log.info("Serving version %d, of step %d.", target.number, target.step)
        return target.version()

    def close(self) -> None:
        """Stops refreshing in the background."""
        self._lock._check_not_held()
        self._stopped.set()
        if self._poller.is_alive():
            self._poller.join()

    def _look(self) -> Record | None:
        try:
            if self._history is not None:
                self._newest = self._history.newest(self._newest)
                if self._newest is None:
                    self._history.check_identity()
        except ConflictError:
            log.warning("The store at %s is gone. A new one will be loaded in full.", self._folder)
            self._history = self._newest = None
        if self._history is None and (history := History.find(self._folder)):
            self._history, self._newest = history, history.newest()
        if self._history is None or self._newest is None:
            if not self._waiting:
                log.warning("Waiting for a first version at %s.", self._folder)
            self._waiting = True
            return None
        self._waiting, pin = False, self._pin
        if (pin.version, pin.step) == (None, None):
            return self._newest
        if pin.record is None or pin.record.store != self._newest.store:
            pin.record = self._history.resolve(pin.version, pin.step)
        return pin.record

    def _poll(self, interval: float) -> None:
        while True:
            try:
                self.refresh()
            except Exception as error:
                known = isinstance(error, DeltaStoreError)
                log.error("Refresh failed: %s", error, exc_info=not known)
            if self._stopped.wait(interval):
                return
