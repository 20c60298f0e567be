"""Chooses the rows that matter most to followers, and remembers those that must wait."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from deltastore.errors import UnsupportedError
from deltastore.loading.rows import empty_rows
from deltastore.saving.copying import Offer
from deltastore.serving.published import PublishedShard
from deltastore.storage.dtypes import Array, Ids, as_bytes
from deltastore.store.format.quantization import dequantize
from deltastore.store.format.schema import IDENTITIES, WEIGHT
from deltastore.store.selection import Selection, as_ids
from deltastore.tables.shard import Region, Shard

RANKINGS = ("weight_change", "momentum", "momentum_diff")
_MOMENTUM = "momentum1"
_FOR_THE_OLDEST = 16  # One part in so many of the budget, so that no row waits for ever.
_ROWS_AT_ONCE = 1 << 16


@dataclass
class _Backlog:
    """One shard's pending rows. `sent` has what ranking needs of every row's last publish."""

    sent: dict[str, Array]
    ids: Ids = field(default_factory=lambda: np.empty(0, np.int64))
    scores: Array = field(default_factory=lambda: np.empty(0, np.float32))
    since: Array = field(default_factory=lambda: np.empty(0, np.int32))

    def without(self, gone: Array) -> "_Backlog":
        return _Backlog(self.sent, self.ids[~gone], self.scores[~gone], self.since[~gone])


class Priorities:
    """Nothing that `choose` decides is remembered before `settle`, so a failure forgets no row."""

    def __init__(self, fraction: float, rank_by: str | None) -> None:
        self._fraction, self._rank_by = fraction, rank_by or "momentum_diff"
        self._free = rank_by is None
        self._backlogs: dict[Region, _Backlog] = {}
        self._decided: dict[Region, tuple[_Backlog, Selection, dict[str, Array]]] = {}
        self._credit: dict[Region, float] = {}
        self._turn = 0
        self.flush = False

    def check(self, shard: Shard) -> None:
        source, table = cast(PublishedShard, shard).source, shard.region.table
        if shard.region.keyed:
            raise UnsupportedError(f"Table {table!r} is keyed, so it needs fraction=1.")
        if self._rank_by != "weight_change" and _MOMENTUM not in source.columns():
            if self._free:
                self._rank_by = "weight_change"
                return
            raise UnsupportedError(
                f"rank_by={self._rank_by!r} needs momentum, and table {table!r} has none. Pass "
                "optimizer= once it has stepped, or rank by 'weight_change'."
            )

    def choose(self, offers: Sequence[Offer]) -> list[Selection]:
        self._decided = {}
        groups: dict[Region | None, list[Offer]] = {}
        for offer in offers:
            region = offer.shard.region
            if offer.whole or offer.new or region not in self._backlogs:
                everything = range(len(region.rows))
                self._decided[region] = (
                    _Backlog(self._remembered(offer.shard, everything)),
                    everything,
                    {},
                )
            else:  # Shards of one row must not take each other's share, so split ones go alone.
                groups.setdefault(region if region.split else None, []).append(offer)
        for group in groups.values():
            self._choose_among(group)
        return [self._decided[offer.shard.region][1] for offer in offers]

    def settle(self) -> None:
        for backlog, ids, values in self._decided.values():
            for name, array in values.items():
                backlog.sent[name][ids] = array
        self._backlogs = {region: backlog for region, (backlog, _, _) in self._decided.items()}
        self._decided = {}
        self._turn += 1

    def _choose_among(self, offers: Sequence[Offer]) -> None:
        scored = [self._score(offer.shard, as_ids(offer.ids)) for offer in offers]
        scores, since = (
            np.concatenate([getattr(b, n) for b, _ in scored]) for n in ("scores", "since")
        )
        share, key = (
            self._fraction * sum(len(offer.ids) for offer in offers),
            offers[0].shard.region,
        )
        if share < 1:  # Too few rows for even one, so the shares add up until there is one.
            share += self._credit.get(key, 0)
            self._credit[key] = share % 1
        budget = math.floor(share)
        chosen = np.full(len(scores), self.flush or budget >= len(scores))
        if budget and not chosen.all():
            oldest = (budget + self._turn % _FOR_THE_OLDEST) // _FOR_THE_OLDEST
            chosen[np.argpartition(-scores, budget - oldest)[: budget - oldest]] = True
            rest = np.flatnonzero(~chosen)
            chosen[rest[np.lexsort((-scores[rest], since[rest]))[:oldest]]] = True
        ends = np.cumsum([len(backlog.ids) for backlog, _ in scored])
        for offer, (backlog, forced), some in zip(
            offers, scored, np.split(chosen, ends[:-1]), strict=True
        ):
            ids = np.union1d(backlog.ids[some], forced)
            self._decided[offer.shard.region] = (
                backlog.without(some),
                ids,
                self._remembered(offer.shard, ids),
            )

    def _score(self, shard: Shard, touched: Ids) -> tuple[_Backlog, Ids]:
        """The backlog with the touched rows ranked anew, and those whose identity has changed."""
        old = self._backlogs[shard.region]
        scores = np.empty(len(touched), np.float32)
        forced, needless = np.zeros((2, len(touched)), np.bool_)
        for start in range(0, len(touched), _ROWS_AT_ONCE):
            at = slice(start, start + _ROWS_AT_ONCE)
            now = self._remembered(shard, touched[at])
            before = {name: array[touched[at]] for name, array in old.sent.items()}
            if IDENTITIES in now:
                forced[at] = _differs(now[IDENTITIES], before[IDENTITIES])
            with np.errstate(all="ignore"):
                if self._rank_by == "weight_change":
                    needless[at] = ~_differs(now[WEIGHT], before[WEIGHT])
                    a, b = (
                        dequantize(x[WEIGHT], shard.columns()[WEIGHT]).astype(np.float32)
                        for x in (now, before)
                    )
                    scores[at] = np.linalg.norm(a - b, axis=1)
                elif self._rank_by == "momentum":
                    scores[at] = _momentum(shard, touched[at])
                else:
                    scores[at] = np.abs(now[_MOMENTUM] - before[_MOMENTUM])
        ids = np.union1d(old.ids, touched)
        new = _Backlog(
            old.sent, ids, np.empty(len(ids), np.float32), np.full(len(ids), self._turn, np.int32)
        )
        waiting, fresh = ids.searchsorted(old.ids), ids.searchsorted(touched)
        new.scores[waiting], new.since[waiting] = old.scores, old.since
        new.scores[fresh] = np.where(np.isnan(scores), np.inf, scores)
        gone = np.zeros(len(ids), np.bool_)
        gone[fresh] = forced | needless
        return new.without(gone), touched[forced]

    def _remembered(self, shard: Shard, ids: Selection) -> dict[str, Array]:
        names = [IDENTITIES, WEIGHT] if self._rank_by == "weight_change" else [IDENTITIES]
        values = empty_rows({n: c for n, c in shard.columns().items() if n in names}, len(ids))
        shard.read(ids, values)
        if self._rank_by == "momentum_diff":
            values[_MOMENTUM] = _momentum(shard, ids)
        return values


def _momentum(shard: Shard, ids: Selection) -> Array:
    """One number per row: the mean size of its first optimizer state."""
    source, found = cast(PublishedShard, shard).source, np.empty(len(ids), np.float32)
    for start in range(0, len(ids), _ROWS_AT_ONCE):
        some = ids[start : start + _ROWS_AT_ONCE]
        source.read(some, values := empty_rows({_MOMENTUM: source.columns()[_MOMENTUM]}, len(some)))
        found[start : start + len(some)] = np.abs(values[_MOMENTUM]).reshape(len(some), -1).mean(1)
    return found


def _differs(first: Array, second: Array) -> Array:
    return np.asarray((as_bytes(first) != as_bytes(second)).reshape(len(first), -1).any(1))
