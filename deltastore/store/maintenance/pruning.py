"""Drops versions and sweeps layers, beside any number of writers, compactors and other prunes.

What kept versions need only ever shrinks, and each new version rests on the newest, which always
stays. So whatever one look at the store shows to be unneeded is unneeded for good, with no clock.
"""

import itertools
import math
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from deltastore.storage.backend import target_of
from deltastore.storage.folder import Folder
from deltastore.storage.parallel import run_all
from deltastore.store.format.records import LAYER_NAME, Expiry, LayerRef, Record, seal
from deltastore.store.maintenance.retention import Policy, chain_starts, needed_numbers
from deltastore.store.maintenance.verification import missing_from
from deltastore.store.read.history import EXPIRED, FULL, VERSIONS, History, numbered
from deltastore.store.read.layer import LAYERS


@dataclass(frozen=True)
class Pruned:
    """What a prune did, or in a dry run would do. Versions are given by number.

    Compacting version `compact_version` and pruning again would free about `compact_bytes` more.
    """

    dropped: list[int]
    kept: list[int]
    layers: int
    bytes: int
    compact_version: int | None
    compact_bytes: int


def prune(
    history: History, policy: Policy, dry_run: bool = False, *, thorough: bool = True
) -> Pruned:
    """Unless `thorough`, it skips the temporary files, whose search grows with the history."""
    folder = history.folder
    history.check_identity()  # A later release may have raised the format since it was opened.
    names = folder.names(LAYERS)  # First, so that no layer listed is newer than what follows.
    merged: list[str] = []
    expiry, records = history.expiry(merged), history.kept()
    if not records:
        return Pruned([], [], 0, 0, None, 0)
    live = {r.number for r in history.lineage(records[-1])} if policy.keep_every else set()
    kept = policy.select(records, live, datetime.now(UTC))
    numbers = {record.number for record in kept}
    compacted = set(history.numbers(FULL))
    starts = set(chain_starts(kept, compacted | set(expiry.anchors)).values())
    if lost := starts & set(expiry.anchors) - compacted:
        raise folder.damaged(numbered(FULL, min(lost)), "is missing")
    anchors = sorted(starts & compacted)
    needed = needed_numbers(kept, compacted)
    present = sorted({int(found[1]) for name in names if (found := re.match(LAYER_NAME, name))})
    layers = _Layers.read(history, [n for n in present if n <= kept[-1].number], compacted)
    debris = [name for name in names if layers.is_debris(name, numbers, needed)]
    _check_anchors(history, anchors, layers, debris)
    freed = sum(run_all(lambda name: layers.size(folder, name), debris))
    if not dry_run:
        if len(kept) < len(records) or (debris and set(anchors) - set(expiry.anchors)):
            edges = itertools.pairwise([0, *sorted(numbers)])
            gaps = [(before + 1, after - 1) for before, after in edges if after > before + 1]
            _expire(folder, Expiry(expiry.store, gaps, anchors), merged)
        for name in debris:
            folder.remove(f"{LAYERS}/{name}")
        for place in ("", VERSIONS, FULL, EXPIRED) if thorough else ():
            _sweep_temporaries(folder, place)
    dropped = [record.number for record in records if record.number not in numbers]
    return Pruned(
        dropped, sorted(numbers), len(debris), freed, *layers.best_compaction(kept, compacted)
    )


@dataclass(frozen=True)
class _Layers:
    """By version number: the layer that its save wrote, and the one that its compaction did."""

    own: Mapping[int, LayerRef]
    full: Mapping[int, LayerRef]

    @staticmethod
    def read(history: History, numbers: Sequence[int], compacted: set[int]) -> "_Layers":
        records = run_all(history.record, [number for number in numbers if number])
        marked = [record for record in records if record.number in compacted]
        markers = zip(marked, run_all(history.compacted, marked), strict=True)
        full = {record.number: marker.layer for record, marker in markers if marker}
        return _Layers({record.number: record.layer for record in records}, full)

    def is_debris(self, name: str, kept: set[int], needed: set[int]) -> bool:
        found = re.match(LAYER_NAME, name)
        if found is None or (number := int(found[1])) not in self.own:
            return False  # Not ours, or a save in flight.
        if number not in needed:
            return True
        if found[2]:  # Without a marker, it may be a compaction that is still running.
            return number in self.full and self.full[number].name != name
        return self.own[number].name != name or (number in self.full and number not in kept)

    def size(self, folder: Folder, name: str) -> int:
        number = int(name.partition("-")[0])
        refs = [ref for ref in (self.own.get(number), self.full.get(number)) if ref]
        known = [ref.bytes for ref in refs if ref.name == name]
        return known[0] if known else sum(folder.sizes(f"{LAYERS}/{name}").values())

    def best_compaction(
        self, kept: Sequence[Record], compacted: set[int]
    ) -> tuple[int | None, int]:
        """Only the first kept version of a chain can free what lies before it."""
        firsts = {
            start: end for end, start in sorted(chain_starts(kept, compacted).items(), reverse=True)
        }
        # The new full layer takes the place of the old, so the gain is the deltas between them.
        gains = [
            (sum(self.own[n].bytes for n in range(start + 1, first) if n in self.own), first)
            for start, first in firsts.items()
        ]
        gain, number = max(gains)
        return (number, gain) if gain else (None, 0)


def _check_anchors(
    history: History, anchors: Sequence[int], layers: _Layers, debris: Sequence[str]
) -> None:
    """The layers that a compaction replaced are the only way back if it is damaged."""
    oldest = min((int(name.partition("-")[0]) for name in debris), default=math.inf)
    for number in layers.full.keys() & {anchor for anchor in anchors if anchor >= oldest}:
        for problem in missing_from(history, layers.full[number])[:1]:
            # Unless another prune, which knows of a later compaction, is removing it.
            if number in needed_numbers(history.kept(), history.numbers(FULL)):
                raise history.folder.damaged(problem.path, problem.reason)


def _expire(folder: Folder, expiry: Expiry, merged: Sequence[str]) -> None:
    # Two copies: nothing points to them, so a lone one could vanish unnoticed.
    for _ in range(2):
        folder.create(f"{EXPIRED}/{secrets.token_hex(16)}.json", seal(expiry))
    run_all(folder.remove, merged)


def _sweep_temporaries(folder: Folder, place: str) -> None:
    names = set(folder.names(place))
    for name in names:
        if target_of(name) in names:
            folder.remove(f"{place}/{name}".lstrip("/"))
