"""Compacts and prunes beside training, on rank 0, or hints that somebody should."""

import logging
import threading

from deltastore.errors import DeltaStoreError
from deltastore.saving.background import Background
from deltastore.storage.arrays import Encoding
from deltastore.storage.folder import Folder
from deltastore.store.format.records import Record
from deltastore.store.maintenance.automatic import maintain
from deltastore.store.maintenance.compaction import is_due
from deltastore.store.maintenance.retention import Policy
from deltastore.store.read.history import History

log = logging.getLogger("deltastore")

_HINT_EVERY = 32


class _Cancelled(Exception):
    pass


class Upkeep:
    """Its failures are logged, and never fail a save: the next save brings another try."""

    def __init__(self, folder: Folder, encoding: Encoding, keep_last: int | None) -> None:
        self._folder, self._encoding, self._policy = folder, encoding, Policy(keep_last)
        self._history: History | None = None
        self._lock = threading.Lock()
        self._worker: Background[None] | None = None
        self._wanted = self._running = self._hinted = self._cancelled = False

    def after_save(self, record: Record) -> None:
        looks = not self._hinted and (record.number - record.base + 1) % _HINT_EVERY == 0
        if self._policy.keep_last is None and not looks:
            return
        with self._lock:
            self._wanted = True
            if not self._running:
                self._running = True
                previous, self._worker = self._worker, Background(self._run)
                if previous is not None:
                    previous.join()

    def finish(self, *, hurry: bool = False) -> None:
        """Waits for the work under way. In a hurry, a compaction is given up."""
        self._cancelled = hurry
        if self._worker is not None:
            self._worker.join()

    def _run(self) -> None:
        while True:
            with self._lock:
                self._running, self._wanted = self._wanted and not self._cancelled, False
                if not self._running:
                    return
            try:
                self._tend()
            except _Cancelled:
                pass
            except Exception as error:
                known = isinstance(error, DeltaStoreError)
                log.warning("Compacting or pruning failed: %s", error, exc_info=not known)

    def _tend(self) -> None:
        history = self._history = self._history or History.open(self._folder)
        if history.cache is None or len(history.cache) > 4096:
            history.cache = {}
        if self._policy.keep_last is not None:
            maintain(history, self._encoding, self._policy, self._check_cancelled)
        elif (newest := history.newest()) and is_due(chain := history.chain(newest)):
            self._hinted = len(chain) >= _HINT_EVERY
            if self._hinted:
                log.warning(
                    "A restore from %s now reads %d layers. Pass keep_last=, or run "
                    "`deltastore compact --watch`, to keep restores fast.",
                    *(self._folder, len(chain)),
                )

    def _check_cancelled(self, done: int, total: int) -> None:
        if self._cancelled:
            raise _Cancelled
