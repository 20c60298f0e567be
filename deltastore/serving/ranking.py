"""Chooses the rows that matter most to followers, and remembers those that must wait."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

import numpy as np

from deltastore.errors import UnsupportedError
from deltastore.saving import ChangedRows
from deltastore.serving.published import PublishedShard
from deltastore.storage import Array, Ids, rows_differ
from deltastore.store import Selection, as_ids, in_batches, merge_sorted
from deltastore.store.format import IDENTITIES, WEIGHT, Column, dequantize, empty_rows, encode_as
from deltastore.tables import Region, Shard

RANKINGS = ("weight_change", "momentum", "momentum_diff", "impact")
_BY_WEIGHTS = ("weight_change", "impact")
_DECAY = 0.8  # Of a row's count of touches, at each publish.
_MOMENTUM = "momentum1"
_FOR_THE_OLDEST = 16  # One part in so many of the budget, so that no row waits for ever.
_ROWS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class _Backlog:
    """One shard's rows that wait: their `ids`, their `scores`, and the publish they wait `since`.

    `sent` has, for every row of the shard, what ranking needs to know of its last publish.
    """

    sent: dict[str, Array]
    touches: "_Touches | None" = None
    ids: Ids = field(default_factory=lambda: np.empty(0, np.int64))
    scores: Array = field(default_factory=lambda: np.empty(0, np.float32))
    since: Array = field(default_factory=lambda: np.empty(0, np.int32))

    def without(self, gone: Array) -> "_Backlog":
        return replace(
            self, ids=self.ids[~gone], scores=self.scores[~gone], since=self.since[~gone]
        )


class _Touches:
    """For each row, a decaying count of the publishes before which it changed.

    A count is brought up to date only when its row is touched, so a publish costs no full pass.
    """

    def __init__(self, rows: int) -> None:
        self._counts, self._as_of = np.zeros(rows, np.float32), np.zeros(rows, np.int32)

    def with_one_more(self, ids: Ids, publish: int) -> Array:
        return np.asarray(1 + self._counts[ids] * _DECAY ** (publish - self._as_of[ids]))

    def note(self, ids: Ids, counts: Array, publish: int) -> None:
        self._counts[ids], self._as_of[ids] = counts, publish


@dataclass(frozen=True)
class _Outcome:
    """A shard's `ids` to send. Once they are, `values` go into `sent`, and `backlog` is left."""

    ids: Selection
    values: dict[str, Array]
    backlog: _Backlog
    note_touches: Callable[[], None] | None = None


class Ranking:
    """Nothing that `select` decides is remembered before it is saved, so a failure loses no row."""

    def __init__(self, fraction: float, rank_by: str | None) -> None:
        self._fraction, self._rank_by = fraction, rank_by or "momentum_diff"
        self._is_default = rank_by is None
        self._backlogs: dict[Region, _Backlog] = {}
        self._credit: dict[Region, float] = {}
        self._publishes = 0
        self._selected: tuple[dict[Region, _Outcome], int] | None = None

    def check(self, shard: Shard) -> None:
        """Refuses a shard that cannot be ranked. The default ranking gives way instead."""
        table = shard.region.table
        if shard.region.keyed:
            raise UnsupportedError(f"Table {table!r} is keyed, so it needs fraction=1.")
        if self._rank_by in _BY_WEIGHTS or _MOMENTUM in _source(shard).columns():
            return
        if not self._is_default:
            raise UnsupportedError(
                f"rank_by={self._rank_by!r} needs momentum, and table {table!r} has none. Pass "
                "optimizer= once it has stepped, or rank by 'weight_change'."
            )
        self._rank_by = "weight_change"

    def select(self, changes: Sequence[ChangedRows], *, flush: bool) -> list[Selection]:
        """With `flush`, every row that waits is sent."""
        outcomes: dict[Region, _Outcome] = {}
        # Shards compete for one budget. Column shards would take each other's, so each goes alone.
        rivals: dict[Region | None, list[ChangedRows]] = {}
        for change in changes:
            region = change.shard.region
            if change.whole or change.never_saved or region not in self._backlogs:
                everything = range(len(region.rows))
                sent = self._to_remember(change.shard, everything)
                touches = _Touches(len(everything)) if self._rank_by == "impact" else None
                outcomes[region] = _Outcome(everything, {}, _Backlog(sent, touches))
            else:
                rivals.setdefault(region if region.split else None, []).append(change)
        for group in rivals.values():
            outcomes |= self._select_among(group, flush)
        self._selected = outcomes, self._publishes + 1
        return [outcomes[change.shard.region].ids for change in changes]

    def has_backlog(self) -> bool:
        return any(len(backlog.ids) for backlog in self._backlogs.values())

    def mark_saved(self) -> None:
        """Says that the rows selected last are durable. Calling it again changes nothing."""
        if self._selected is None:
            return
        outcomes, publishes = self._selected
        for outcome in outcomes.values():
            for name, values in outcome.values.items():
                outcome.backlog.sent[name][outcome.ids] = values
            if outcome.note_touches is not None:
                outcome.note_touches()
        self._backlogs = {region: outcome.backlog for region, outcome in outcomes.items()}
        self._publishes, self._selected = publishes, None

    def _select_among(self, changes: Sequence[ChangedRows], flush: bool) -> dict[Region, _Outcome]:
        for change in changes:  # A row that waits is in the backlog, and counts as touched no more.
            for ids, values in _windows(change.shard, change.ids, change.shard.columns()):
                change.tracker.note(ids, values)
        scored = [self._score(change.shard, as_ids(change.ids)) for change in changes]
        scores = np.concatenate([backlog.scores for backlog, _ in scored])
        since = np.concatenate([backlog.since for backlog, _ in scored])
        budget = self._budget(changes)
        chosen = np.full(len(scores), flush or budget >= len(scores))
        if budget and not chosen.all():
            oldest = (budget + self._publishes % _FOR_THE_OLDEST) // _FOR_THE_OLDEST
            best = budget - oldest
            chosen[np.argpartition(-scores, best)[:best]] = True
            rest = np.flatnonzero(~chosen)
            longest_waiting_first = np.lexsort((-scores[rest], since[rest]))
            chosen[rest[longest_waiting_first[:oldest]]] = True
        outcomes, start = {}, 0
        for change, (backlog, reassigned) in zip(changes, scored, strict=True):
            own = chosen[start : start + len(backlog.ids)]
            start += len(own)
            ids = merge_sorted([backlog.ids[own], reassigned])
            values = self._to_remember(change.shard, ids)
            note = None
            if backlog.touches is not None:
                touched = as_ids(change.ids)
                counts = backlog.touches.with_one_more(touched, self._publishes)
                note = partial(backlog.touches.note, touched, counts, self._publishes)
            outcomes[change.shard.region] = _Outcome(ids, values, backlog.without(own), note)
        return outcomes

    def _budget(self, changes: Sequence[ChangedRows]) -> int:
        share = self._fraction * sum(len(change.ids) for change in changes)
        if share < 1:  # Too few rows for even one, so the shares add up until there is one.
            key = changes[0].shard.region
            share += self._credit.get(key, 0)
            self._credit[key] = share % 1
        return math.floor(share)

    def _score(self, shard: Shard, touched: Ids) -> tuple[_Backlog, Ids]:
        """The backlog with the touched rows ranked anew, and the slots that have a new raw id.

        Those slots are always sent, so they are not in the backlog.
        """
        old = self._backlogs[shard.region]
        scores = np.empty(len(touched), np.float32)
        reassigned, unchanged = np.zeros((2, len(touched)), np.bool_)
        for start in range(0, len(touched), _ROWS_AT_ONCE):
            at = slice(start, start + _ROWS_AT_ONCE)
            now = self._to_remember(shard, touched[at])
            before = {name: array[touched[at]] for name, array in old.sent.items()}
            if IDENTITIES in now:
                reassigned[at] = rows_differ(now[IDENTITIES], before[IDENTITIES])
            with np.errstate(all="ignore"):
                if self._rank_by in _BY_WEIGHTS:
                    unchanged[at] = ~rows_differ(now[WEIGHT], before[WEIGHT])
                    column = shard.as_stored(shard.columns())[WEIGHT]
                    scores[at] = _distance(now[WEIGHT], before[WEIGHT], column)
                elif self._rank_by == "momentum":
                    scores[at] = _momentum(shard, touched[at])
                else:
                    scores[at] = np.abs(now[_MOMENTUM] - before[_MOMENTUM])
        ids, old_scores = merge_sorted([old.ids, touched]), old.scores
        if old.touches is not None:
            with np.errstate(over="ignore"):
                scores *= scores * old.touches.with_one_more(touched, self._publishes)
            old_scores = old.scores * _DECAY
        since = np.full(len(ids), self._publishes, np.int32)
        new = replace(old, ids=ids, scores=np.empty(len(ids), np.float32), since=since)
        waiting, fresh = ids.searchsorted(old.ids), ids.searchsorted(touched)
        new.scores[waiting], new.since[waiting] = old_scores, old.since
        new.scores[fresh] = np.where(np.isnan(scores), np.inf, scores)
        gone = np.zeros(len(ids), np.bool_)
        gone[fresh] = reassigned | unchanged
        return new.without(gone), touched[reassigned]

    def _to_remember(self, shard: Shard, ids: Selection) -> dict[str, Array]:
        """What `sent` would hold for those rows, if they were sent now."""
        names = [IDENTITIES, WEIGHT] if self._rank_by in _BY_WEIGHTS else [IDENTITIES]
        stored = {
            name: column
            for name, column in shard.as_stored(shard.columns()).items()
            if name in names
        }
        values, start = empty_rows(stored, len(ids)), 0
        for some, exact in _windows(shard, ids, stored):
            for name, column in stored.items():
                values[name][start : start + len(some)] = encode_as(exact[name], column)
            start += len(some)
        if self._rank_by == "momentum_diff":
            values[_MOMENTUM] = _momentum(shard, ids)
        return values


def _source(shard: Shard) -> Shard:
    return cast(PublishedShard, shard).source


def _distance(first: Array, second: Array, column: Column) -> Array:
    a, b = (dequantize(values, column).astype(np.float32) for values in (first, second))
    return np.asarray(np.linalg.norm(a - b, axis=1))


def _momentum(shard: Shard, ids: Selection) -> Array:
    """One number per row: the mean size of its first optimizer state."""
    sizes = [
        np.abs(values[_MOMENTUM]).reshape(len(some), -1).mean(1)
        for some, values in _windows(_source(shard), ids, [_MOMENTUM])
    ]
    return np.concatenate([np.empty(0, np.float32), *sizes], dtype=np.float32)


def _windows(
    shard: Shard, ids: Selection, names: Collection[str]
) -> Iterator[tuple[Selection, dict[str, Array]]]:
    columns = {name: column for name, column in shard.columns().items() if name in names}
    for some in in_batches(ids, _ROWS_AT_ONCE) if columns else ():
        values = empty_rows(columns, len(some))
        shard.read(some, values)
        yield some, values
