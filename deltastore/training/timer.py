"""The time since the last save, on which all ranks agree."""

import time

from deltastore.errors import InvalidInputError
from deltastore.saving import Ranks
from deltastore.store import to_number


class Timer:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._own = ranks, list[Ranks]()
        self.restart()

    def restart(self) -> None:
        self._started = time.monotonic()

    def has_passed(self, seconds: float) -> bool:
        """On any rank. All call it together."""

        def here() -> bool:
            if to_number(seconds, "seconds") < 0:
                raise InvalidInputError(f"seconds cannot be negative, but is {seconds}.")
            return time.monotonic() - self._started >= seconds

        if not self._own:  # Most jobs never ask, and connecting is slow on many ranks.
            self._own.append(self._ranks.twin())
        return self._own[0].agree(here, any)

    def close(self) -> None:
        for ranks in self._own:
            ranks.close()
