"""Turns a SIGTERM on any rank into a flag that all ranks see at the same step."""

import os
import signal
import threading
from types import FrameType

from deltastore.errors import InvalidInputError
from deltastore.saving import Ranks


class Preemption:
    def __init__(self, timeout: float) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise InvalidInputError("handle_signals=True works only in the main thread.")
        self._ranks = Ranks(timeout)  # Its own, because a save may be using the other.
        self._process = os.getpid()
        self._signalled = False
        self._previous = signal.signal(signal.SIGTERM, self._handle)

    def requested(self) -> bool:
        return self._ranks.any(self._signalled)

    def close(self) -> None:
        self._ranks.close()
        on_main = threading.current_thread() is threading.main_thread()
        if on_main and signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, self._previous or signal.SIG_DFL)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._signalled = True
        if callable(self._previous):
            self._previous(number, frame)
        elif os.getpid() != self._process:  # A forked worker has no loop that would ask.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
