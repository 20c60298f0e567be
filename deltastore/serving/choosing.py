"""Chooses the version that a follower serves: the wanted one, or the last that it can."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass

from deltastore.errors import MismatchError
from deltastore.loading import LoadOptions, plan_load
from deltastore.model import LiveModel
from deltastore.store.format import Record
from deltastore.store.read import History, Snapshot, dense_tensors, model_shape, not_abandoned

_MOST_MODELS = 8  # That it looks back through.


@dataclass(frozen=True)
class Choice:
    """If `record` is not the version that was wanted, `reason` says why."""

    record: Record | None
    reason: str = ""


class Chooser:
    """For one store. It remembers enough that a version like the one before costs no request."""

    def __init__(self, history: History, options: LoadOptions) -> None:
        self._history, self._options = history, options
        self._before_turn: tuple[Record, Record | None] | None = None
        self._misfit: tuple[dict[str, object], Choice] | None = None
        self._last_looked_at: Record | None = None

    def last_finite(self, newest: Record) -> Record | None:
        """The newest version itself, unless that has turned NaN or infinite."""
        if not newest.not_finite:
            self._before_turn = None
            return newest
        known = self._before_turn
        if known is None or known[0].base != newest.base:
            earlier, before = self._up_to(newest), None
        else:
            earlier, before = self._history.records(known[0].number + 1, newest), known[1]
        found = next((each for each in reversed(earlier) if not each.not_finite), before)
        self._before_turn = newest, found
        return found

    def is_known_misfit(self, record: Record) -> Choice | None:
        """What it chose for an earlier version of the same model, if that did not fit either."""
        if (
            self._misfit
            and record != self._last_looked_at
            and self._misfit[0] != self._shape(record)
        ):
            self._misfit = None
        self._last_looked_at = record
        return self._misfit[1] if self._misfit else None

    def best_fit(self, wanted: Record, model: LiveModel) -> Choice:
        """The last version that fits, with the fewest tables that the model lacks.

        A model may be only a part of what was trained. But once a table is added, the rest has
        been trained with that, and is no use without it.
        """
        fits, reason = list[tuple[int, Record]](), ""
        for record in self._last_of_each_model(wanted):
            try:
                plan = plan_load(self._open(record), model, self._options)
            except MismatchError as error:
                reason = reason or str(error)
                continue
            unused = sorted(plan.skipped.keys() & plan.snapshot.tables.keys())
            reason = reason or f"The store has the tables {unused}, which the model lacks."
            fits.append((len(unused), record))
            if not unused:
                break
        best = min(fits, key=lambda fit: fit[0])[1] if fits else None
        choice = Choice(best, "" if best == wanted else reason)
        self._misfit = (self._shape(wanted), choice) if choice.reason else None
        return choice

    def _last_of_each_model(self, newest: Record) -> Iterator[Record]:
        yield newest
        # Another model may well have started over, so abandoned versions count here.
        kept = (each for each in self._history.kept() if each.number < newest.number)
        records = [*(each for each in kept if not each.not_finite), newest]
        for _ in range(_MOST_MODELS):
            shape = self._shape(records[-1])
            first = bisect.bisect_left(records, True, key=lambda each: self._shape(each) == shape)
            if not (records := records[:first]):
                return
            yield records[-1]

    def _up_to(self, last: Record) -> list[Record]:
        """The kept versions that lead up to it."""
        records = [*(each for each in self._history.kept() if each.number < last.number), last]
        live = not_abandoned(self._history, records)
        return [each for each in records if each.number in live]

    def _shape(self, record: Record) -> dict[str, object]:
        snapshot = self._open(record)
        return model_shape(snapshot.tables, dense_tensors(snapshot))

    def _open(self, record: Record) -> Snapshot:
        return Snapshot.open(self._history, record)
