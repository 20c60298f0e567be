"""Compacts and prunes beside training, on the leader, or hints that somebody should."""

import logging
import threading

from deltastore.errors import DeltaStoreError
from deltastore.saving.background import Background
from deltastore.storage import Folder
from deltastore.store.format import Record
from deltastore.store.maintenance import Retention, compact_and_prune, compaction_is_due
from deltastore.store.read import History

log = logging.getLogger("deltastore")

_HINT_EVERY = 32
_MOST_CACHED_RECORDS = 4096


class _Cancelled(Exception):
    pass


class BackgroundMaintenance:
    """One worker at a time makes a round after each save. Saves that come meanwhile share the next.

    Its failures are logged, and never fail a save: the next save brings another try.
    """

    def __init__(self, folder: Folder, retention: Retention) -> None:
        self._folder, self._retention = folder, retention
        self._history: History | None = None
        self._lock = threading.Lock()
        self._worker: Background[None] | None = None
        self._round_is_due = self._worker_is_running = False
        self._hinted = self._cancelled = False

    def after_save(self, record: Record) -> None:
        chain_length = record.number - record.base + 1
        may_hint = not self._hinted and chain_length % _HINT_EVERY == 0
        if not self._retention.has_rules and not may_hint:
            return
        with self._lock:
            self._round_is_due = True
            if self._worker_is_running:
                return
            self._worker_is_running = True
        self._wait_for_worker()
        self._worker = Background(self._work)
        self._worker.start()

    def finish(self, *, cancel_compaction: bool = False) -> None:
        """Waits for the work under way."""
        self._cancelled = cancel_compaction
        self._wait_for_worker()

    def _wait_for_worker(self) -> None:
        if self._worker is not None:
            self._worker.outcome()
            self._worker.join()

    def _work(self) -> None:
        while self._claim_round():
            try:
                self._make_round()
            except _Cancelled:
                pass
            except Exception as error:
                expected = isinstance(error, DeltaStoreError)
                log.warning("Compacting or pruning failed: %s", error, exc_info=not expected)

    def _claim_round(self) -> bool:
        with self._lock:
            self._worker_is_running = self._round_is_due and not self._cancelled
            self._round_is_due = False
            return self._worker_is_running

    def _make_round(self) -> None:
        history = self._history = self._history or History.open(self._folder)
        if history.cache is None or len(history.cache) > _MOST_CACHED_RECORDS:
            history.cache = {}
        if self._retention.has_rules:
            compact_and_prune(history, self._retention, self._stop_if_cancelled)
            return
        newest = history.newest()
        chain = history.chain(newest) if newest else []
        if len(chain) >= _HINT_EVERY and compaction_is_due(chain):
            self._hinted = True
            log.warning(
                "A restore from %s now reads %d layers. Pass keep_last=, or run "
                "`deltastore compact --watch`, to keep restores fast.",
                self._folder,
                len(chain),
            )

    def _stop_if_cancelled(self, done: int, total: int) -> None:
        """A compaction calls this to report its progress."""
        if self._cancelled:
            raise _Cancelled
