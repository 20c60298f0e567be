"""Runs work beside training, and sees it through at interpreter exit."""

import concurrent.futures.thread  # noqa: F401 (its exit hook must be registered before ours)
import contextlib
import logging
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from deltastore.saving.turns import BACKGROUND_THREAD

T = TypeVar("T")
log = logging.getLogger("deltastore")

_unfinished: set["Background[Any]"] = set()


class Background(Generic[T]):
    """Runs `work` once, on a thread of its own. An interrupt at any line leaves it usable."""

    def __init__(self, work: Callable[[], T]) -> None:
        self.future: Future[T] = Future()
        self.future.set_running_or_notify_cancel()
        self._work = [work]  # Whichever thread takes it out runs it, so starting twice is safe.
        self._thread: threading.Thread | None = None
        self._started = self._ended = False
        self._wakeup = queue.SimpleQueue[None]()  # Waiting on it holds no lock.

    def start(self) -> None:
        _unfinished.add(self)
        threading.Thread(target=self._run, name=BACKGROUND_THREAD).start()
        self._started = True

    def join(self) -> BaseException | None:
        """Starts the work if need be, waits for it, and hands its failure over to the caller."""
        if not self._started:
            self.start()
        if threading.current_thread() is not self._thread:  # It is, in a callback of the future.
            while not self._ended:
                with contextlib.suppress(queue.Empty):  # Another waiter may take the one wake-up.
                    self._wakeup.get(timeout=0.5)
            assert self._thread is not None
            self._thread.join()
        _unfinished.discard(self)
        return self.future.exception()

    def _run(self) -> None:
        try:
            work = self._work.pop()
        except IndexError:
            return
        self._thread = threading.current_thread()
        try:
            try:
                result = work()
            except BaseException as error:
                self.future.set_exception(error)
            else:
                self.future.set_result(result)
        finally:
            self._ended = True
            self._wakeup.put(None)


def _finish_all() -> None:
    while _unfinished:  # A save may start maintenance as it ends.
        error = _unfinished.pop().join()
        if error is not None:
            log.error("The last save failed: %s", error)


# By the time that `atexit` runs, thread pools refuse new work. These hooks run earlier, last first.
threading._register_atexit(_finish_all)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_unfinished.clear)
