"""Which versions to keep, and which layers they need. No I/O."""

import bisect
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from deltastore.errors import InvalidInputError
from deltastore.store.arguments import to_integer
from deltastore.store.format import Record


@dataclass(frozen=True)
class Retention:
    """A version stays if any rule keeps it, or if there is no rule."""

    keep_last: int | None = None
    keep_every: int | None = None
    keep_within: timedelta | None = None

    def __post_init__(self) -> None:
        for name, value in (("keep_last", self.keep_last), ("keep_every", self.keep_every)):
            if value is not None and to_integer(value, name) < 1:
                raise InvalidInputError(f"{name} must be at least 1, not {value}.")
        within = self.keep_within
        if within is not None and not (isinstance(within, timedelta) and within >= timedelta(0)):
            raise InvalidInputError(f"keep_within must be a positive timedelta, not {within!r}.")

    def select(
        self, records: Sequence[Record], live: Collection[int], now: datetime
    ) -> list[Record]:
        """The records to keep, of those given oldest first. The newest is always among them.

        `live` has the numbers that no rollback abandoned. Only `keep_every` needs it.
        """
        if self == Retention():
            return list(records)
        kept = {record.number for record in records[-(self.keep_last or 1) :]}
        if self.keep_within is not None:
            kept |= {record.number for record in records if now - record.time <= self.keep_within}
        if self.keep_every is not None:
            firsts: dict[int, int] = {}  # Of each interval, since steps may miss its multiples.
            for record in records:
                if record.number in live:
                    firsts.setdefault(record.step // self.keep_every, record.number)
            kept |= set(firsts.values())
        return [record for record in records if record.number in kept]


def chain_starts(kept: Iterable[Record], compacted: Collection[int]) -> dict[int, int]:
    """Maps each version's number to that of the full layer which its chain starts from."""
    fulls, starts = [0, *sorted(compacted)], {}
    for record in kept:
        last_compacted = fulls[bisect.bisect(fulls, record.number) - 1]
        starts[record.number] = max(record.base, last_compacted)
    return starts


def needed_numbers(kept: Iterable[Record], compacted: Collection[int]) -> set[int]:
    """The versions with a layer in some kept version's chain."""
    last_of_chain: dict[int, int] = {}
    for number, start in chain_starts(kept, compacted).items():
        last_of_chain[start] = max(number, last_of_chain.get(start, 0))
    return {number for start, last in last_of_chain.items() for number in range(start, last + 1)}
