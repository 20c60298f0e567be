"""Drops versions and deletes layers, beside any number of writers, compactors and other prunes.

It needs no lock and no clock. A new version rests only on the newest, which is always kept, and
compacting only ever shortens chains. So a layer that one look at the store shows to be unneeded
can never be needed again. Only a tag could say otherwise, so versions are closed to tags first.
A rollback rests on an older version, and tags it meanwhile.

Before a version goes, the next that is kept is read back. So the newest that restores never goes,
nor does the last that restores from before a NaN.
"""

import contextlib
import dataclasses
import itertools
import logging
import re
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

from msgspec.structs import replace

from deltastore.errors import DamagedStoreError, InvalidInputError
from deltastore.storage import Folder, OutOfSpaceError, Spread, run_all, target_of
from deltastore.store.format import (
    EXPIRED,
    FULL,
    LAYER_NAME,
    LAYERS,
    TAGS,
    VERSIONS,
    Chain,
    Expiry,
    LayerRef,
    Record,
    Tags,
    number_of_layer,
    numbered,
    with_checksum,
)
from deltastore.store.maintenance.merging import stale_merges
from deltastore.store.maintenance.retention import (
    Retention,
    before_the_turn,
    chain_starts,
    needed_numbers,
)
from deltastore.store.maintenance.tagging import change_tags
from deltastore.store.maintenance.verification import read_back, verify_store
from deltastore.store.read import History, not_abandoned
from deltastore.store.results import Progress

log = logging.getLogger("deltastore")


@dataclass(frozen=True)
class Pruned:
    """What a prune did, or in a dry run would do. Versions are given by number.

    Compacting version `compact_version` and pruning again would remove rows that only dropped
    versions have, and free about `compact_bytes` more.
    """

    dropped: list[int]
    kept: list[int]
    layers: int
    bytes: int
    compact_version: int | None
    compact_bytes: int


def prune_store(history: History, retention: Retention, dry_run: bool = False) -> Pruned:
    """As a user runs it: it also sweeps merged layers and temporary files."""
    pruner = Pruner(history, retention)
    pruned, stale = pruner.run(dry_run), []
    for error in pruner.damage[:1]:
        log.warning("The newest version that restores is kept, because %s", error)
    with contextlib.suppress(DamagedStoreError):  # They may be what still restores.
        stale = stale_merges(history)
    freed = sum(sum(history.folder.sizes(path).values()) for path in stale)
    if not dry_run:
        for path in stale:
            history.folder.remove(path)
        _remove_temporaries(history.folder)
    layers = sum(not path.endswith(".json") for path in stale)
    return dataclasses.replace(pruned, layers=pruned.layers + layers, bytes=pruned.bytes + freed)


class _TagsChangedError(Exception):
    pass


class Pruner:
    """One prune. Afterwards, `damage` is what it has met and worked around."""

    def __init__(
        self,
        history: History,
        retention: Retention,
        progress: Progress | None = None,
        spread: Spread | None = None,
    ) -> None:
        self._history, self._folder, self._retention = history, history.folder, retention
        self._progress, self._spread = progress, spread
        self._sound: set[LayerRef] = set()
        self.damage: list[DamagedStoreError] = []

    def run(self, dry_run: bool = False) -> Pruned:
        while True:
            with contextlib.suppress(_TagsChangedError):
                return self._try(dry_run)

    def _try(self, dry_run: bool) -> Pruned:
        history, folder, store = self._history, self._folder, self._history.identity.id
        history.check_identity()  # A later release may have raised the format since it was opened.
        history.check_not_being_copied_to()
        names = folder.names(LAYERS)  # First, so that no layer listed is newer than what follows.
        tags = history.tags() if history.identity.format > 1 else Tags(store, 0, {}, [])
        files = history.read_expiry()
        expiry, records = files.expiry, history.kept()
        if not records:
            return Pruned([], [], 0, 0, None, 0)
        # What another prune has closed goes in any case: that one may still be running.
        candidates = [record for record in records if not tags.is_closed(record.number)]
        compacted = set(history.numbers(FULL))
        kept = self._select(candidates, set(tags.names.values()), sorted(compacted))
        numbers = {record.number for record in kept}
        anchors = _anchors(folder, kept, compacted, expiry)
        needed = needed_numbers(kept, compacted)
        layers = _Layers.read(history, names, kept[-1].number, compacted)
        unneeded = [name for name in names if layers.is_unneeded(name, numbers, needed)]
        new_anchors = set(anchors) - set(expiry.anchors)
        is_news = len(kept) < len(records) or (unneeded and new_anchors) or files.needs_writing
        for number in new_anchors & layers.full.keys() if is_news else ():
            self._check_anchor(number, layers.full[number])
        freed = sum(run_all(partial(layers.size, folder), unneeded))
        dropped = [record.number for record in records if record.number not in numbers]
        if not dry_run:
            new, paths = Expiry(store, gaps(numbers), anchors), [f"{LAYERS}/{n}" for n in unneeded]
            room = _Room(folder, new.ranges, paths, list(files.paths))
            if len(kept) < len(candidates) and history.identity.format > 1:
                room.make_for(partial(_close, history, replace(tags, closed=new.ranges)))
            if is_news:
                room.make_for(partial(record_expiry, folder, new, room.replaced))
            for path in paths:
                folder.remove(path)
            if dropped or unneeded:
                log.info("Pruned %d versions and %d bytes.", len(dropped), freed)
        compact_version, compact_bytes = layers.best_compaction(kept, compacted)
        return Pruned(
            dropped, sorted(numbers), len(unneeded), freed, compact_version, compact_bytes
        )

    def _select(
        self, records: list[Record], tagged: set[int], compacted: list[int]
    ) -> list[Record]:
        live = not_abandoned(self._history, records) if self._retention.has_rules else set()
        kept = self._retention.select(records, live, datetime.now(UTC), tagged)
        numbers = {record.number for record in kept}
        dropped = [record for record in records if record.number not in numbers]
        if not dropped:
            return kept
        successor = next(record for record in kept if record.number > dropped[-1].number)
        try:
            self._read_back_past(dropped, successor, compacted)
            for good in before_the_turn([record for record in kept if record.number in live]):
                if good.number < successor.number:
                    self._read_back_past(dropped, good, compacted)
            return kept
        except DamagedStoreError:
            report = verify_store(self._history, progress=self._progress)
        self.damage = [self._folder.damaged(each.path, each.reason) for each in report.problems]
        newest = {max(some, default=0) for some in (report.restorable, live & {*report.restorable})}
        for number in newest & self._retention.drop:
            raise InvalidInputError(
                f"Version {number} is the newest that restores, so it stays. First run "
                f"`{self._folder.command('repair')}`."
            )
        usable = [record for record in records if record.number in live & {*report.restorable}]
        numbers |= newest | {record.number for record in before_the_turn(usable)}
        return [record for record in records if record.number in numbers]

    def _read_back_past(self, dropped: list[Record], record: Record, compacted: list[int]) -> None:
        """Damage in a layer that all of the earlier ones need too is no reason to keep one.

        One that a rollback has abandoned may have overwritten the damaged part, and so restore.
        """
        earlier = [each for each in dropped if each.number < record.number]
        layers = self._history.chain(record, merges=()) if earlier else []
        ancestors = Chain(record.spans, ())
        if all(each.number in ancestors for each in earlier):
            chains = [Chain(each.spans, compacted) for each in earlier]
            layers = [ref for ref in layers if not all(_reads(chain, ref) for chain in chains)]
        self._read_back(layers)

    def _check_anchor(self, number: int, ref: LayerRef) -> None:
        """The layers that a compacted one replaces are the only way back."""
        history = self._history
        try:
            self._read_back([ref])
        except DamagedStoreError:
            # It is no damage if another prune, which knows of a later compaction, is removing it.
            if number in needed_numbers(history.kept(), history.numbers(FULL)):
                raise

    def _read_back(self, layers: Iterable[LayerRef]) -> None:
        unread = [ref for ref in layers if ref not in self._sound]
        read_back(self._folder, unread, self._progress, self._spread)
        self._sound.update(unread)


def _reads(chain: Chain, ref: LayerRef) -> bool:
    number = number_of_layer(ref.name)
    return number in chain and ("-full-" in ref.name) == (
        chain.is_compacted and number == chain.start
    )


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
        in_order, firsts = sorted(compacted), dict[int, tuple[int, Chain]]()
        for record in kept:  # Only a chain's first kept version frees what is before it.
            chain = Chain(record.spans, in_order)
            firsts.setdefault(chain.start, (record.number, chain))
        # The new full layer takes the place of the old, so the gain is the deltas between them.
        gains = [
            (sum(self.own[n].bytes for n in chain if start < n < first and n in self.own), first)
            for start, (first, chain) in firsts.items()
            if first != start
        ]
        gain, number = max(gains, default=(0, None))
        return number, gain


def _anchors(
    folder: Folder, kept: Sequence[Record], compacted: set[int], expiry: Expiry
) -> list[int]:
    """The compacted versions that kept chains start from."""
    starts = set(chain_starts(kept, compacted | set(expiry.anchors)).values())
    lost = (starts & set(expiry.anchors)) - compacted
    if lost:
        raise folder.damaged(numbered(FULL, min(lost)), "is missing")
    return sorted(starts & compacted)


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


@dataclass
class _Room:
    """On a full disk, a prune must delete some of the `unneeded` before it can write a document.

    First it says what it drops in the names of empty files, which need no room, and which the
    document will have `replaced`. Only where even those are refused would a kill leave the dropped
    versions looking damaged, until the same prune is run again.
    """

    folder: Folder
    dropped: list[tuple[int, int]]
    unneeded: list[str]
    replaced: list[str]

    def make_for(self, write: Callable[[], None]) -> None:
        while True:
            try:
                return write()
            except OutOfSpaceError:
                if not self.unneeded:
                    raise
            with contextlib.suppress(OutOfSpaceError):
                self._note_dropped()
            self.folder.remove(self.unneeded.pop())

    def _note_dropped(self) -> None:
        for path in (f"{EXPIRED}-{first}-{last}" for first, last in self.dropped):
            if path not in self.replaced:
                self.folder.replace(path, b"")
                self.folder.sync([path])
                self.replaced.append(path)


def sweep_lost_saves(history: History) -> None:
    """Removes the layers of killed saves, once others have taken their numbers."""
    names = [name for name in history.folder.names(LAYERS) if re.match(LAYER_NAME, name)]
    saves = [name for name in names if "-full-" not in name]
    tries = Counter(map(number_of_layer, saves))
    for name in saves:
        record = tries[number_of_layer(name)] > 1 and history.find_record(number_of_layer(name))
        if record and record.layer.name != name and not record.lost:
            history.folder.remove(f"{LAYERS}/{name}")


def _remove_temporaries(folder: Folder) -> None:
    for place in ("", VERSIONS, FULL, EXPIRED, TAGS):
        names = set(folder.names(place))
        for name in names:
            if target_of(name) in names:
                folder.remove(f"{place}/{name}".lstrip("/"))
