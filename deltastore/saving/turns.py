"""Lets one call run at a time, in a way that Ctrl-C cannot leave stuck.

A lock or a flag stays set if an interrupt lands just before its release. The interpreter itself
keeps track of whether a generator is running, so a call that is made inside one cannot.
"""

import inspect
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar, cast

from deltastore.errors import DeltaStoreError

T = TypeVar("T")


class RunningCall(Generic[T]):
    """One call of a function. Any thread may ask whether it is running right now."""

    def __init__(self, action: Callable[[], T]) -> None:
        def once() -> Iterator[T]:
            yield action()

        self._generator = once()
        self.thread, self._process = threading.get_ident(), os.getpid()

    def run(self) -> T:
        return next(self._generator)

    @property
    def is_running(self) -> bool:
        running = inspect.getgeneratorstate(cast(Any, self._generator)) == inspect.GEN_RUNNING
        return running and self._process == os.getpid()  # After a fork, its thread is gone.


class Turns:
    """A call from another thread waits for its turn. One that would wait for ever is refused."""

    def __init__(self) -> None:
        self._calls: dict[RunningCall[Any], None] = {}  # In the order in which they came.

    def take(self, action: Callable[[], T]) -> T:
        def in_turn() -> T:
            self._calls[call] = None
            calls = list(self._calls)
            for earlier in calls[: calls.index(call)]:
                self._wait_for(earlier)
                self._calls.pop(earlier, None)
            return action()

        call = RunningCall(in_turn)
        return call.run()

    def _wait_for(self, earlier: RunningCall[Any]) -> None:
        while earlier.is_running:
            if earlier.thread == threading.get_ident():
                raise DeltaStoreError(
                    "This call came in the middle of another, as from a signal handler. "
                    "Set a flag there, and make the call from your own loop."
                )
            time.sleep(0.001)
