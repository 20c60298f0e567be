"""Says when to save, on all ranks at the same step: by the clock, or after a signal on any rank."""

import os
import signal
import threading
import time
from collections.abc import Sequence
from types import FrameType
from typing import Any

from deltastore.errors import InvalidInputError
from deltastore.ranks import Ranks
from deltastore.store import to_number
from deltastore.training.loader_workers import shield_loader_workers


class Timer:
    """The time since the last save."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._own: Ranks | None = None
        self.restart()

    def restart(self) -> None:
        self._started = time.monotonic()

    def has_passed(self, seconds: float) -> bool:
        """On any rank. All call it together."""

        def here() -> bool:
            if to_number(seconds, "seconds") < 0:
                raise InvalidInputError(f"seconds cannot be negative, but is {seconds}.")
            return time.monotonic() - self._started >= seconds

        if self._own is None:  # Most jobs never ask, and connecting is slow on many ranks.
            self._own = self._ranks.twin()
        return self._own.agree(here, any)

    def close(self) -> None:
        if self._own is not None:
            self._own.close()


def to_signals(handle_signals: Any) -> list[signal.Signals]:
    """Checks the user's `handle_signals=`. True means SIGTERM."""
    if isinstance(handle_signals, bool):
        handle_signals = [signal.SIGTERM] if handle_signals else []
    catchable = set(signal.Signals) - {signal.SIGKILL, signal.SIGSTOP}
    if not isinstance(handle_signals, list | tuple | set | frozenset) or not all(
        isinstance(each, int) and each in catchable for each in handle_signals
    ):
        raise InvalidInputError(
            "handle_signals takes True, or a list of signals that can be caught, such as "
            f"[signal.SIGUSR1]. It got {handle_signals!r}."
        )
    if handle_signals and threading.current_thread() is not threading.main_thread():
        raise InvalidInputError("handle_signals works only in the main thread.")
    return sorted(set(map(signal.Signals, handle_signals)))


class Preemption:
    """All ranks make one together. A handler that was there before is still called."""

    def __init__(self, signals: Sequence[signal.Signals], ranks: Ranks) -> None:
        self._ranks = ranks.twin()
        self._process = os.getpid()
        self._signalled = False
        self._previous = {number: signal.getsignal(number) for number in signals}
        self._stop_shielding = shield_loader_workers(signals)
        for number in signals:
            signal.signal(number, self._handle)

    def requested(self) -> bool:
        return self._ranks.any(self._signalled)

    def close(self) -> None:
        self._ranks.close()
        self._stop_shielding()
        if threading.current_thread() is threading.main_thread():
            for number, previous in self._previous.items():
                if signal.getsignal(number) == self._handle:
                    signal.signal(number, signal.SIG_DFL if previous is None else previous)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._signalled = True
        previous, in_child = self._previous[signal.Signals(number)], os.getpid() != self._process
        if callable(previous):
            # Python's own handler of Ctrl-C would raise KeyboardInterrupt, before the last save.
            if in_child or previous is not signal.default_int_handler:
                previous(number, frame)
        elif in_child and previous != signal.SIG_IGN:  # It has no loop that would ask.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
