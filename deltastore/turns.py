"""Lets one call run at a time, in a way that Ctrl-C cannot leave stuck.

A lock stays held if an interrupt lands between its `acquire` and the `try`, and in Python 3.14 that
is so even for `with lock:`. But the interpreter itself keeps track of whether a generator is
running. So a call holds its turn by running inside one, and has nothing to release.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from deltastore.errors import DeltaStoreError

T = TypeVar("T")


class Turns:
    """A call from another thread waits for its turn. One that would wait for ever is refused."""

    def __init__(self) -> None:
        # Each generator's process and thread, in the order in which they came.
        self._calls: dict[Any, tuple[int, int]] = {}

    def take(self, action: Callable[[], T], first: Callable[[], None] | None = None) -> T:
        """Runs `first`, and then the action, in one turn."""

        def turn() -> Iterator[T]:
            self._wait_until_first(own)
            if first is not None:
                first()
            yield action()

        own = turn()
        (result,) = own
        return result

    @property
    def is_taken(self) -> bool:
        """Whether some call is running right now. Any thread may ask."""
        return any(_is_running(call, process) for call, (process, _) in list(self._calls.items()))

    def _wait_until_first(self, own: Iterator[object]) -> None:
        self._calls[own] = os.getpid(), threading.get_ident()
        for call, (process, thread) in list(self._calls.items()):
            if call is own:
                return
            while _is_running(call, process):
                if thread == threading.get_ident():
                    raise DeltaStoreError(
                        "This call came in the middle of another, as from a signal handler. "
                        "Set a flag there, and make the call from your own loop."
                    )
                time.sleep(0.001)
            self._calls.pop(call, None)


def _is_running(call: Any, process: int) -> bool:
    return bool(call.gi_running) and process == os.getpid()  # After a fork, its thread is gone.
