"""Runs one save at a time beside training, and sees it through at interpreter exit."""

import concurrent.futures.thread  # noqa: F401 (its exit hook must be registered before ours)
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

T = TypeVar("T")
log = logging.getLogger("deltastore")

_unfinished: set["Background[Any]"] = set()


class Background(Generic[T]):
    def __init__(self, work: Callable[[], T]) -> None:
        self.future: Future[T] = Future()
        self.future.set_running_or_notify_cancel()
        self._thread = threading.Thread(target=self._run, args=(work,), name="deltastore-save")
        self._thread.start()
        _unfinished.add(self)

    def join(self) -> BaseException | None:
        """Waits, and hands the failure over to the caller."""
        if threading.current_thread() is not self._thread:  # As in a callback of the future.
            self._thread.join()
        _unfinished.discard(self)
        return self.future.exception()

    def _run(self, work: Callable[[], T]) -> None:
        try:
            result = work()
        except BaseException as error:
            self.future.set_exception(error)
        else:
            self.future.set_result(result)


def _finish_all() -> None:
    for background in list(_unfinished):
        if (error := background.join()) is not None:
            log.error("The last save failed: %s", error)


# By the time that `atexit` runs, thread pools refuse new work. These hooks run earlier, last first.
threading._register_atexit(_finish_all)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_unfinished.clear)
