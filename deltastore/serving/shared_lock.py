"""A lock that many requests hold at once, and an update holds alone."""

import os
import queue
import threading
import weakref
from collections import Counter
from collections.abc import Callable

from deltastore.errors import DeltaStoreError, InvalidInputError
from deltastore.turns import Turns


class SharedLock:
    """What `Follower.lock` is. `with lock:` shares it, and may nest.

    A waiting update goes before new requests. The update's side takes no mutex, so that Ctrl-C
    in the middle of a refresh cannot leave requests locked out.
    """

    def __init__(self, is_mixed: Callable[[], bool] = bool) -> None:
        self._mutex = threading.Lock()  # Among requests.
        self._holders: Counter[int] = Counter()  # By thread.
        self._updates = Turns()
        self._left = queue.SimpleQueue[None]()  # Wakes the update.
        self._ended = queue.SimpleQueue[None]()  # Wakes the requests.
        self._is_mixed = is_mixed  # Whether an update has stopped midway.
        _locks.add(self)

    def __enter__(self) -> None:
        thread = threading.get_ident()
        while True:
            # Each side announces itself before it looks for the other, so at least one sees it.
            with self._mutex:
                self._holders[thread] += 1
                nested = self._holders[thread] > 1
            if nested or not self._updates.is_taken:
                if self._is_mixed():
                    self.__exit__()
                    raise DeltaStoreError(
                        "The model is partly loaded, because a refresh failed midway. It serves "
                        "again once a refresh succeeds."
                    )
                return
            self.__exit__()
            self._wait_for_update()

    def __exit__(self, *_: object) -> None:
        with self._mutex:
            # Frameworks may leave on another thread than they entered on. The total is what counts.
            thread = threading.get_ident()
            if thread not in self._holders:
                thread = next(iter(self._holders))
            self._holders[thread] -= 1
            if not self._holders[thread]:
                del self._holders[thread]
        if self._updates.is_taken:
            self._left.put(None)

    def _check_not_held(self) -> None:
        if threading.get_ident() in self._holders:
            raise InvalidInputError("This would wait for ever inside `with follower.lock`.")

    def _run_alone(self, action: Callable[[], None]) -> None:
        """Runs an action while no request holds the lock. For one updater at a time."""

        def update() -> None:
            while self._holders:
                _wait_briefly(self._left)
            action()

        self._left, self._ended = queue.SimpleQueue(), queue.SimpleQueue()
        try:
            self._updates.take(update)
        finally:
            self._ended.put(None)

    def _wait_for_update(self) -> None:
        ended = self._ended
        if self._updates.is_taken and _wait_briefly(ended):
            ended.put(None)  # For the next request that waits.


_locks: weakref.WeakSet[SharedLock] = weakref.WeakSet()


def _forget_other_threads() -> None:
    """A forked child has only the thread that forked, so the others would hold on for ever."""
    thread = threading.get_ident()
    for lock in _locks:
        lock._mutex = threading.Lock()
        lock._holders = Counter({t: count for t, count in lock._holders.items() if t == thread})


os.register_at_fork(after_in_child=_forget_other_threads)


def _wait_briefly(signals: "queue.SimpleQueue[None]") -> bool:
    """The caller looks again in any case, so a signal that was lost costs only a moment."""
    try:
        signals.get(timeout=0.05)
    except queue.Empty:
        return False
    return True
