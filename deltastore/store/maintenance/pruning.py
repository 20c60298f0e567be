"""Drops versions and deletes layers, beside any number of writers, compactors and other prunes.

It needs no lock and no clock. A new version rests only on the newest, which is always kept, and
compacting only ever shortens chains. So a layer that one look at the store shows to be unneeded
can never be needed again. Only a tag could say otherwise, so versions are closed to tags first.
"""

import contextlib
import itertools
import math
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

from msgspec.structs import replace

from deltastore.storage import Folder, OutOfSpaceError, run_all, target_of
from deltastore.store.format import (
    EXPIRED,
    FULL,
    LAYER_NAME,
    LAYERS,
    TAGS,
    VERSIONS,
    Expiry,
    LayerRef,
    Record,
    Tags,
    number_of_layer,
    numbered,
    with_checksum,
)
from deltastore.store.maintenance.retention import Retention, chain_starts, needed_numbers
from deltastore.store.maintenance.tagging import change_tags
from deltastore.store.maintenance.verification import missing_from
from deltastore.store.read import History, not_abandoned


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


def prune_store(
    history: History, retention: Retention, dry_run: bool = False, *, thorough: bool = True
) -> Pruned:
    """Unless `thorough`, it skips the temporary files, whose search grows with the history."""
    while True:
        with contextlib.suppress(_TagsChangedError):
            return _prune(history, retention, dry_run, thorough)


class _TagsChangedError(Exception):
    pass


def _prune(history: History, retention: Retention, dry_run: bool, thorough: bool) -> Pruned:
    folder = history.folder
    history.check_identity()  # A later release may have raised the format since it was opened.
    history.check_not_being_copied_to()
    names = folder.names(LAYERS)  # First, so that no layer listed is newer than what follows.
    tags = history.tags() if history.identity.format > 1 else Tags(history.identity.id, 0, {}, [])
    files = history.read_expiry()
    expiry, records = files.expiry, history.kept()
    if not records:
        return Pruned([], [], 0, 0, None, 0)
    # What another prune has closed goes in any case: that one may still be running.
    candidates = [record for record in records if not tags.is_closed(record.number)]
    live = not_abandoned(history, candidates) if retention.has_rules else set()
    kept = retention.select(candidates, live, datetime.now(UTC), tags.names.values())
    numbers = {record.number for record in kept}
    compacted = set(history.numbers(FULL))
    anchors = _anchors(folder, kept, compacted, expiry)
    needed = needed_numbers(kept, compacted)
    layers = _Layers.read(history, names, kept[-1].number, compacted)
    unneeded = [name for name in names if layers.is_unneeded(name, numbers, needed)]
    _check_anchors(history, anchors, layers, unneeded)
    freed = sum(run_all(partial(layers.size, folder), unneeded))

    if not dry_run:
        new_anchors = set(anchors) - set(expiry.anchors)
        paths = [f"{LAYERS}/{name}" for name in unneeded]
        if len(kept) < len(candidates) and history.identity.format > 1:
            close = partial(_close, history, replace(tags, closed=gaps(numbers)))
            _making_room(close, folder, paths)
        if len(kept) < len(records) or (unneeded and new_anchors) or files.damage:
            new = Expiry(expiry.store, gaps(numbers), anchors)
            _making_room(partial(record_expiry, folder, new, files.paths), folder, paths)
        for path in paths:
            folder.remove(path)
        if thorough:
            _remove_temporaries(folder)
    dropped = [record.number for record in records if record.number not in numbers]
    compact_version, compact_bytes = layers.best_compaction(kept, compacted)
    return Pruned(dropped, sorted(numbers), len(unneeded), freed, compact_version, compact_bytes)


@dataclass(frozen=True)
class _Layers:
    """By version number: the layer that its save wrote, and the one that its compaction did."""

    own: Mapping[int, LayerRef]
    full: Mapping[int, LayerRef]

    @staticmethod
    def read(history: History, names: Sequence[str], newest: int, compacted: set[int]) -> "_Layers":
        """Reads the records of the versions, up to `newest`, that the folders' `names` claim."""
        numbers = {number_of_layer(name) for name in names if re.match(LAYER_NAME, name)}
        records = run_all(history.record, sorted(n for n in numbers if 0 < n <= newest))
        marked = [record for record in records if record.number in compacted]
        markers = zip(marked, run_all(history.compacted, marked), strict=True)
        full = {record.number: marker.layer for record, marker in markers if marker}
        return _Layers({record.number: record.layer for record in records}, full)

    def is_unneeded(self, name: str, kept: set[int], needed: set[int]) -> bool:
        if not re.match(LAYER_NAME, name) or number_of_layer(name) not in self.own:
            return False  # Not ours, or a save in flight.
        number = number_of_layer(name)
        if number not in needed:
            return True
        if "-full-" in name:  # Without a marker, it may be a compaction that is still running.
            return number in self.full and self.full[number].name != name
        if self.own[number].name != name:
            return True  # A save that crashed, and whose number another has taken.
        # Once it is compacted, only a follower that is one version behind reads a delta.
        return number in self.full and number not in kept

    def size(self, folder: Folder, name: str) -> int:
        number = number_of_layer(name)
        refs = [ref for ref in (self.own.get(number), self.full.get(number)) if ref]
        known = [ref.bytes for ref in refs if ref.name == name]
        return known[0] if known else sum(folder.sizes(f"{LAYERS}/{name}").values())

    def best_compaction(
        self, kept: Sequence[Record], compacted: set[int]
    ) -> tuple[int | None, int]:
        """The version whose compaction would free most, and how many bytes that is."""
        firsts: dict[int, int] = {}  # Only a chain's first kept version frees what is before it.
        for number, start in chain_starts(kept, compacted).items():
            firsts.setdefault(start, number)
        # The new full layer takes the place of the old, so the gain is the deltas between them.
        gains = [
            (sum(self.own[n].bytes for n in range(start + 1, first) if n in self.own), first)
            for start, first in firsts.items()
        ]
        gain, number = max(gains)
        return (number, gain) if gain else (None, 0)


def _anchors(
    folder: Folder, kept: Sequence[Record], compacted: set[int], expiry: Expiry
) -> list[int]:
    """The compacted versions that kept chains start from."""
    starts = set(chain_starts(kept, compacted | set(expiry.anchors)).values())
    lost = (starts & set(expiry.anchors)) - compacted
    if lost:
        raise folder.damaged(numbered(FULL, min(lost)), "is missing")
    return sorted(starts & compacted)


def _check_anchors(
    history: History, anchors: Sequence[int], layers: _Layers, unneeded: Sequence[str]
) -> None:
    """Checks each compacted layer before those that it replaced go: they are the only way back."""
    oldest = min(map(number_of_layer, unneeded), default=math.inf)
    for number in layers.full.keys() & {anchor for anchor in anchors if anchor >= oldest}:
        problems = missing_from(history, layers.full[number])
        # It is no damage if another prune, which knows of a later compaction, is removing it.
        if problems and number in needed_numbers(history.kept(), history.numbers(FULL)):
            raise history.folder.damaged(problems[0].path, problems[0].reason)


def gaps(numbers: set[int]) -> list[tuple[int, int]]:
    """The ranges, both ends included, that are missing from 1 to the highest of the numbers."""
    neighbours = itertools.pairwise([0, *sorted(numbers)])
    return [(before + 1, after - 1) for before, after in neighbours if after > before + 1]


def record_expiry(folder: Folder, expiry: Expiry, replaced: Sequence[str]) -> None:
    # Two copies: nothing points to them, so a lone one could vanish unnoticed.
    for _ in range(2):
        folder.create(f"{EXPIRED}/{secrets.token_hex(16)}.json", with_checksum(expiry))
    run_all(folder.remove, replaced)


def _close(history: History, edited: Tags) -> None:
    if not change_tags(history, edited):
        raise _TagsChangedError


def _making_room(write: Callable[[], None], folder: Folder, unneeded: list[str]) -> None:
    """On a full disk, deleting first is the only way out. It deletes as few layers as it can.

    A crash in between leaves their versions looking damaged, until the same prune is run again.
    """
    while True:
        try:
            return write()
        except OutOfSpaceError:
            if not unneeded:
                raise
            folder.remove(unneeded.pop())


def _remove_temporaries(folder: Folder) -> None:
    for place in ("", VERSIONS, FULL, EXPIRED, TAGS):
        names = set(folder.names(place))
        for name in names:
            if target_of(name) in names:
                folder.remove(f"{place}/{name}".lstrip("/"))
