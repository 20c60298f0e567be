"""Which versions to keep, and which layers they need. No I/O."""

import difflib
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from types import NoneType
from typing import Any

from deltastore.errors import InvalidInputError
from deltastore.store.arguments import to_choice, to_integer
from deltastore.store.format import Chain, Record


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
        kept = [*records[last], *good[last], *self._best(good), *before_the_turn(good)]
        if self.keep_within is not None:
            kept += [record for record in records if now - record.time <= self.keep_within]
        if self.keep_every is not None:
            # The first of each interval, since steps may miss its multiples.
            kept += {record.step // self.keep_every: record for record in reversed(good)}.values()
        numbers = {*tagged, *(record.number for record in kept)}
        if len(numbers) < len(records):
            self.check_scores(records)
        return [record for record in records if record.number in numbers]

    def check_scores(self, records: Sequence[Record]) -> None:
        """With a typo in `best_by`, the best versions would be dropped."""
        if self.best_by is None:
            return
        extras = {record.number: _as_mapping(record.version().extra) for record in records}
        for number, extra in extras.items():
            value = extra.get(self.best_by)
            if type(value) not in (int, float, NoneType):
                raise InvalidInputError(
                    f"best_by={self.best_by!r} needs a number, and version {number} has "
                    f"{value!r:.60}. Nothing is pruned until that version is dropped."
                )
        if not any(self.best_by in extra for extra in extras.values()):
            keys = sorted({key for extra in extras.values() for key in _key_paths(extra)})
            raise InvalidInputError(
                f"No version has best_by={self.best_by!r} in its extra, so nothing is pruned. "
                f"They have {str(keys)[:500]}."
            )

    def looks_mistaken(self, extra: Any) -> bool:
        """Whether a save's `best_by` is no number, or it has only a name like that.

        Any other save may simply come before the first validation.
        """
        extra, wanted = _as_mapping(extra), _letters(self.best_by or "")
        if self.best_by is None or self.best_by in extra:
            return type(extra.get(self.best_by)) not in (int, float, NoneType)
        names = {name for path in _key_paths(extra) for name in (path, path.rpartition(" > ")[2])}
        return bool(difflib.get_close_matches(wanted, list(map(_letters, names)), 1, cutoff=0.8))

    def _best(self, records: Sequence[Record]) -> list[Record]:
        """Of equal ones, the earlier. A rollback's copy takes no second place."""
        sign, scored = 1 if self.best_mode == "min" else -1, dict[tuple[float, int], Record]()
        for record in records if self.keep_best else ():
            value = _as_mapping(record.version().extra).get(self.best_by)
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


def before_the_turn(records: Sequence[Record]) -> list[Record]:
    """The last version in which the least has turned NaN or infinite. It is mostly the newest."""
    return sorted(records, key=lambda record: (len(record.not_finite), -record.number))[:1]


def _as_mapping(extra: Any) -> Mapping[Any, Any]:
    return extra if isinstance(extra, Mapping) else {}


def _key_paths(extra: Mapping[Any, Any]) -> Iterator[str]:
    for key, value in extra.items():
        yield from [f"{key} > {path}" for path in _key_paths(_as_mapping(value))] or [str(key)]


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def chain_starts(kept: Iterable[Record], compacted: Collection[int]) -> dict[int, int]:
    """Maps each version's number to that of the full layer which its chain starts from."""
    in_order = sorted(compacted)
    return {record.number: Chain(record.spans, in_order).start for record in kept}


def needed_numbers(kept: Iterable[Record], compacted: Collection[int]) -> set[int]:
    """The versions with a layer in some kept version's chain."""
    in_order, stops = sorted(compacted), dict[int, int]()
    for record in kept:
        for numbers in Chain(record.spans, in_order).ranges:
            stops[numbers.start] = max(numbers.stop, stops.get(numbers.start, 0))
    return {number for start, stop in stops.items() for number in range(start, stop)}
