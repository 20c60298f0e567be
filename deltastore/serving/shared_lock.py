"""A lock that many requests hold at once, and an update holds alone."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator

from deltastore.errors import InvalidInputError


class SharedLock:
    """`with lock:` shares it, and may nest. A waiting update goes before new requests."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._holders: Counter[int] = Counter()
        self._updating = False

    def __enter__(self) -> None:
        thread = threading.get_ident()
        with self._changed:
            self._changed.wait_for(lambda: thread in self._holders or not self._updating)
            self._holders[thread] += 1

    def __exit__(self, *_: object) -> None:
        with self._changed:
            # Frameworks may leave on another thread than they entered on. The total is what counts.
            thread = threading.get_ident()
            self._holders -= Counter(
                [thread if thread in self._holders else next(iter(self._holders))]
            )
            self._changed.notify_all()

    def _check_not_held(self) -> None:
        if threading.get_ident() in self._holders:
            raise InvalidInputError("This would wait for ever inside `with follower.lock`.")

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        """For one updater at a time."""
        try:
            with self._changed:
                self._updating = True
                self._changed.wait_for(lambda: not self._holders)
            yield
        finally:
            with self._changed:
                self._updating = False
                self._changed.notify_all()
