"""Which versions to keep, and which layers they need. No I/O."""

import bisect
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from deltastore.errors import InvalidInputError
from deltastore.store.arguments import to_integer
from deltastore.store.format.records import Record


@dataclass(frozen=True)
class Policy:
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
        """`live` has the numbers that no rollback abandoned. Only `keep_every` needs it."""
        if self == Policy():
            return list(records)
        kept = {record.number for record in records[-(self.keep_last or 1) :]}
        if self.keep_within is not None:
            kept |= {record.number for record in records if now - record.time <= self.keep_within}
        if self.keep_every is not None:  # The first of each stretch, as steps may miss multiples.
            line = [record for record in reversed(records) if record.number in live]
            kept |= set({record.step // self.keep_every: record.number for record in line}.values())
        return [record for record in records if record.number in kept]


def chain_starts(kept: Iterable[Record], compacted: Collection[int]) -> dict[int, int]:
    """Maps each version's number to that of the full layer which its chain starts from."""
    fulls = [0, *sorted(compacted)]
    return {r.number: max(r.base, fulls[bisect.bisect(fulls, r.number) - 1]) for r in kept}


def needed_numbers(kept: Iterable[Record], compacted: Collection[int]) -> set[int]:
    """The versions with a layer in some kept version's chain."""
    ends = {start: end for end, start in sorted(chain_starts(kept, compacted).items())}
    return {number for start, end in ends.items() for number in range(start, end + 1)}
