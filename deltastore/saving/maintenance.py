"""Runs a store's upkeep beside training. The leader decides, and all ranks share the large work."""

import contextlib
import logging
import threading
from collections import deque

from deltastore.errors import DeltaStoreError
from deltastore.ranks import Ranks
from deltastore.saving.background import Background
from deltastore.saving.helpers import Helpers
from deltastore.storage import Folder
from deltastore.store.format import Identity, Record
from deltastore.store.maintenance import Maintainer, Retention

log = logging.getLogger("deltastore")


class _Cancelled(Exception):
    pass


class BackgroundMaintenance:
    """One worker on each rank makes a round after a save. Saves that come meanwhile share the next.

    Its failures are logged, and never fail a save: the next save brings another try.
    """

    def __init__(self, folder: Folder, retention: Retention, maintain: bool) -> None:
        self._folder, self._retention, self._maintain = folder, retention, maintain
        self._has_work = maintain or retention.has_rules
        self._helpers: Helpers | None = None
        self._maintainer: Maintainer | None = None
        self._lock = threading.Lock()
        self._worker: Background[None] | None = None
        self._saved = deque[Record]()
        self._worker_is_running = self._cancelled = False
        self._last_failure = ""
        self.failures = 0

    def attach(self, ranks: Ranks) -> None:
        """All ranks call it together."""
        if ranks.size > 1 and ranks.on_leader(lambda: self._has_work):
            self._helpers = Helpers(ranks.twin(), self._folder)

    @property
    def damage_found(self) -> int:
        return self._maintainer.damage_found if self._maintainer else 0

    def rests_on_damage(self, record: Record) -> bool:
        return self._maintainer is not None and self._maintainer.broken == record.base

    def layers_of(self, record: Record) -> int | None:
        """How many a restore would read, if a round has seen the version's chain."""
        number, length = (self._maintainer and self._maintainer.length) or (0, 0)
        return length + record.number - number if record.base <= number <= record.number else None

    def note_save(self, record: Record, identity: Identity) -> bool:
        """Runs on the leader. If it returns True, all ranks must call `start`."""
        if not self._has_work:
            return False
        self._maintainer = self._maintainer or Maintainer(
            self._folder,
            identity,
            self._retention,
            shortens=self._maintain,
            progress=self._stop_if_cancelled,
            spread=self._helpers.spread if self._helpers else None,
        )
        with self._lock:
            self._saved.append(record)
            was_running, self._worker_is_running = self._worker_is_running, True
        return not was_running

    def start(self) -> None:
        self._wait_for_worker()
        helps = self._helpers is not None and self._maintainer is None
        self._worker = Background(self._helpers.help if self._helpers and helps else self._work)
        self._worker.start()

    def finish(self, *, cancel: bool = False) -> None:
        """Waits for the work under way."""
        self._cancelled = cancel
        self._wait_for_worker()

    def close(self, *, cancel: bool) -> None:
        self.finish(cancel=cancel)
        if self._helpers is not None:
            self._helpers.close()
        had_work, self._has_work = self._has_work, False
        if self._maintainer is not None and had_work and self._maintain and not cancel:
            with contextlib.suppress(DeltaStoreError):
                self._maintainer.sweep_merges()

    def _wait_for_worker(self) -> None:
        if self._worker is not None:
            self._worker.outcome()
            self._worker.join()

    def _work(self) -> None:
        maintainer = self._maintainer
        assert maintainer is not None
        try:
            while self._claim_round(maintainer):
                try:
                    maintainer.make_round()
                except _Cancelled:
                    pass
                except Exception as error:
                    self._report(error)
        finally:
            if self._helpers is not None:
                self._helpers.dismiss()

    def _claim_round(self, maintainer: Maintainer) -> bool:
        with self._lock:
            self._worker_is_running = bool(self._saved) and not self._cancelled
            while self._saved:
                maintainer.note(self._saved.popleft())
            return self._worker_is_running

    def _report(self, error: Exception) -> None:
        self.failures += 1
        if str(error) != self._last_failure:
            expected = isinstance(error, DeltaStoreError)
            log.warning("Compacting or pruning failed: %s", error, exc_info=not expected)
        self._last_failure = str(error)

    def _stop_if_cancelled(self, done: int, total: int) -> None:
        """Long work calls this to report its progress."""
        if self._cancelled:
            raise _Cancelled
