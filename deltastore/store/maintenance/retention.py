"""Which versions to keep, and which layers they need. No I/O."""

import bisect
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from types import NoneType

from deltastore.errors import InvalidInputError
from deltastore.store.arguments import to_choice, to_integer
from deltastore.store.format import Record


@dataclass(frozen=True)
class Retention:
    """A version stays if any `keep_` rule keeps it, or if there is none and it is not in `drop`."""

    keep_last: int | None = None
    keep_every: int | None = None
    keep_within: timedelta | None = None
    keep_best: int | None = None
    best_by: str | None = None
    best_mode: str = "min"
    drop: frozenset[int] = frozenset()

    def __post_init__(self) -> None:
        for name in ("keep_last", "keep_every", "keep_best"):
            value = getattr(self, name)
            if value is not None and to_integer(value, name) < 1:
                raise InvalidInputError(f"{name} must be at least 1, not {value}.")
        within = self.keep_within
        if within is not None and not (isinstance(within, timedelta) and within >= timedelta(0)):
            raise InvalidInputError(f"keep_within must be a positive timedelta, not {within!r}.")
        to_choice(self.best_mode, "best_mode", ("min", "max"))
        if not isinstance(self.best_by, NoneType if self.keep_best is None else str):
            raise InvalidInputError(
                "keep_best and best_by, a key of the versions' extra, go together."
            )

    @property
    def has_rules(self) -> bool:
        rules = (self.keep_last, self.keep_every, self.keep_within, self.keep_best)
        return any(rule is not None for rule in rules)

    def select(
        self,
        records: Sequence[Record],
        live: Collection[int],
        now: datetime,
        tagged: Collection[int] = (),
    ) -> list[Record]:
        """The records to keep, of those given oldest first. The newest is always among them.

        `live` has the numbers that no rollback abandoned.
        """
        if not self.has_rules:
            self._check_drop(records[-1].number, tagged)
            return [record for record in records if record.number not in self.drop]
        good = [record for record in records if record.number in live]
        last = slice(-(self.keep_last or 1), None)
        kept = [*records[last], *good[last], *self._best(records)]
        if self.keep_within is not None:
            kept += [record for record in records if now - record.time <= self.keep_within]
        if self.keep_every is not None:
            # The first of each interval, since steps may miss its multiples.
            kept += {record.step // self.keep_every: record for record in reversed(good)}.values()
        numbers = {*tagged, *(record.number for record in kept)}
        return [record for record in records if record.number in numbers]

    def _best(self, records: Sequence[Record]) -> list[Record]:
        """Of equal ones, the earlier. A rollback's copy takes no second place."""
        sign, scored = 1 if self.best_mode == "min" else -1, dict[tuple[float, int], Record]()
        for record in records if self.keep_best else ():
            extra = record.version().extra
            value = extra.get(self.best_by) if isinstance(extra, Mapping) else None
            if type(value) is int or (type(value) is float and math.isfinite(value)):
                scored[sign * value, record.step] = record
        return [scored[key] for key in sorted(scored)[: self.keep_best]]

    def _check_drop(self, newest: int, tagged: Collection[int]) -> None:
        if newest in self.drop:
            raise InvalidInputError(
                f"Version {newest} is the newest, so it stays. To undo it, roll back."
            )
        for number in self.drop.intersection(tagged):
            raise InvalidInputError(
                f"Version {number} is tagged, so it stays. Delete its tags first."
            )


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
