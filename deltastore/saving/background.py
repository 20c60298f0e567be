"""Runs work beside training, and sees it through at interpreter exit."""

import concurrent.futures.thread  # noqa: F401 (its exit hook must be registered before ours)
import contextlib
import logging
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, Generic, TypeVar

from deltastore.storage import is_exiting

T = TypeVar("T")
log = logging.getLogger("deltastore")

_unfinished: set["Background[Any]"] = set()


class Background(Generic[T]):
    """Runs `work` once, on a thread of its own. An interrupt at any line leaves it usable.

    An executor would not do: an interrupt can leave its locks held, and at exit it refuses work.
    The work ends first. Then the thread resolves `future`, which runs the user's callbacks.
    """

    def __init__(self, work: Callable[[], T]) -> None:
        self.future: Future[T] = Future()
        self.future.set_running_or_notify_cancel()
        self._work = [work]  # Whichever thread takes it out runs it, so starting twice is safe.
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._started = False
        self._ended, self._resolved = _Flag(), _Flag()

    @property
    def is_resolved(self) -> bool:
        return self._resolved.is_set

    def start(self) -> None:
        if is_exiting():  # As in an `atexit` handler. Nobody would wait for a thread.
            self._started = True
            self._run()
            return
        _unfinished.add(self)
        threading.Thread(target=self._run, name="deltastore-background").start()
        self._started = True

    def outcome(self) -> BaseException | None:
        """Starts the work if need be, waits for it, and hands its failure over to the caller."""
        if not self._started:
            self.start()
        self._ended.wait()
        _unfinished.discard(self)
        return self._error

    def join(self) -> None:
        """If the work has started, waits for it and for the callbacks of its future."""
        if self._started and threading.current_thread() is not self._thread:
            self._resolved.wait()
            if self._thread is not None and not is_exiting():
                self._thread.join()

    def _run(self) -> None:
        try:
            work = self._work.pop()
        except IndexError:
            return
        self._thread = threading.current_thread()
        try:
            resolve = partial(self.future.set_result, work())
        except BaseException as error:
            self._error, resolve = error, partial(self.future.set_exception, error)
        self._ended.set()
        try:
            resolve()
        finally:
            self._resolved.set()


class _Flag:
    """Like `threading.Event`, whose waiter takes a lock that an interrupt could leave held."""

    def __init__(self) -> None:
        self.is_set = False
        self._wakeup = queue.SimpleQueue[None]()

    def set(self) -> None:
        self.is_set = True
        self._wakeup.put(None)

    def wait(self) -> None:
        while not self.is_set:
            with contextlib.suppress(queue.Empty):  # Another waiter may take the one wake-up.
                self._wakeup.get(timeout=0.1)


def _finish_all() -> None:
    while _unfinished:  # A save may start maintenance as it ends.
        _unfinished.pop().outcome()


def log_without_blocking(level: int, message: str, *values: object) -> None:
    """A signal handler that waits for a save may have stopped its thread inside `logging`."""
    if is_exiting() or not log.isEnabledFor(level):
        log.log(level, message, *values)
        return
    thread = threading.Thread(target=log.log, args=(level, message, *values), daemon=True)
    thread.start()
    thread.join(timeout=1)


# By the time that `atexit` runs, thread pools refuse new work. These hooks run earlier, last first.
threading._register_atexit(_finish_all)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_unfinished.clear)
