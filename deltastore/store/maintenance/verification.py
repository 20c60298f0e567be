"""Checks every object of a store, and works out which versions still restore."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from deltastore.errors import DamagedStoreError
from deltastore.storage import Folder, Spread, ceil_div, map_in_threads, run_all
from deltastore.store.format import (
    COPYING,
    FULL,
    HEAD,
    MAX_RECORD_BYTES,
    TAGS_HEAD,
    VERSIONS,
    Chain,
    Expiry,
    LayerRef,
    Merge,
    Record,
    numbered,
)
from deltastore.store.maintenance.retention import needed_numbers
from deltastore.store.read import History, StoredObject, list_layer
from deltastore.store.results import Progress

T = TypeVar("T")

_MOST_LOST_RECORDS = 1000
_STRIPE_BYTES = 64 << 20
_MOST_STRIPES = 256


@dataclass(frozen=True)
class Problem:
    """A damaged object: its path within the store, and what is wrong with it."""

    path: str
    reason: str


@dataclass(frozen=True)
class Report:
    """What `verify` found. `restorable` and `broken` hold version numbers."""

    problems: list[Problem]
    restorable: list[int]
    broken: list[int]
    objects: int
    bytes: int

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def newest_restorable(self) -> int | None:
        return max(self.restorable, default=None)


@dataclass
class _CheckedLayer:
    """A layer whose manifest is sound, and what a reader could not get from it."""

    whole: dict[str, bool]
    inherits: set[int]
    damaged_tables: set[str] = field(default_factory=set)
    dense_is_damaged: bool = False


@dataclass(frozen=True)
class _Readable:
    """What a reader gets from a chain that starts at version `start`, up to some layer."""

    start: int
    tables: frozenset[str] = frozenset()
    without_dense: frozenset[int] = frozenset()

    def plus(self, number: int, layer: _CheckedLayer) -> "_Readable":
        tables = frozenset(
            table
            for table, whole in layer.whole.items()
            if table not in layer.damaged_tables and (whole or table in self.tables)
        )
        lost = self.without_dense | {number} if layer.dense_is_damaged else self.without_dense
        return _Readable(self.start, tables, lost)

    def restores(self, number: int, layer: _CheckedLayer) -> bool:
        """For the version whose layer was added last."""
        dense_from = {number, *(max(self.start, since) for since in layer.inherits)}
        return self.tables == layer.whole.keys() and not dense_from & self.without_dense


class Verifier:
    """Goes through a store. It notes each problem that it meets, and goes on.

    Afterwards, `sound` also has the pruned versions whose layers are still there, and restore.
    If it runs again, it skips the layers that it has found sound.
    """

    def __init__(
        self,
        history: History,
        quick: bool = False,
        progress: Progress | None = None,
    ) -> None:
        self._history, self._folder = history, history.folder
        self._quick, self._progress = quick, progress
        self._problems: dict[str, Problem] = {}
        self._bytes = self._objects = self._total = 0
        self._known: dict[LayerRef, _CheckedLayer] = {}
        self.sound: dict[int, Record] = {}
        self.newest = 0

    def run(self) -> Report:
        """What a prune takes meanwhile looks like damage, but only in one pass."""
        earlier: set[str] = set()
        while True:
            before, report = self._history.maintenance_marks(), self._one_pass()
            if self._problems.keys() <= earlier or self._history.maintenance_marks() == before:
                return report
            earlier = set(self._problems)

    def _one_pass(self) -> Report:
        self._problems, self.sound = {}, {}
        self._bytes = self._objects = 0
        history = self._history
        copying = self._folder.get(COPYING, MAX_RECORD_BYTES) is not None
        merges = history.merges()
        expiry, self.newest = self._check_expiry(), self._check_head(copying)
        self._check_tags(copying)
        self._attempt(history.erasures)
        numbers = range(1, self.newest + 1)
        found = run_all(self._attempt, [partial(history.record, n) for n in numbers])
        records = {record.number: record for record in found if record}
        kept = set(expiry.kept(self.newest) if expiry else numbers)
        compacted = sorted({*history.numbers(FULL), *(expiry.anchors if expiry else ())})
        needed = needed_numbers([records[n] for n in kept if n in records], compacted)
        self._total = sum(records[n].layer.bytes for n in needed & records.keys())
        merged = self._check_merges(merges, records, compacted)
        before: dict[int, _Readable | None] = {}  # Each version's own layer.
        after: dict[int, _Readable | None] = {}
        for number in sorted(needed):
            record, parent = records.get(number), records.get(number - 1)
            chain = Chain(record.spans, compacted) if record else None
            readable = after.get(number - 1)
            if chain is not None:
                is_first = chain.start == number
                readable = _Readable(number) if is_first else after.get(chain.before(number))
            if record and parent and not self._passes(partial(history.check_link, parent, record)):
                readable = readable if chain and chain.start == number else None
            for merge, sound in merged.get(number, ()):
                under = before.get(merge.first) if merge.first else _Readable(merge.last)
                readable = under.plus(merge.last, sound) if under else readable
            before[number] = readable
            layer = record and self._check_version(record, chain, number in kept)
            if record and readable and layer:
                readable = after[number] = readable.plus(number, layer)
                if readable.restores(number, layer) and not record.lost:
                    self.sound[number] = record
        for number in records.keys() - needed:
            if number - 1 in records:
                self._passes(partial(history.check_link, records[number - 1], records[number]))
        restorable, broken = sorted(kept & self.sound.keys()), sorted(kept - self.sound.keys())
        return Report(self.problems, restorable, broken, self._objects, self._bytes)

    def _check_version(
        self, record: Record, chain: Chain | None, is_kept: bool
    ) -> _CheckedLayer | None:
        """The last layer of its chain."""
        if chain is None or not chain.is_compacted or chain.start != record.number:
            return self.check_layer(record.layer)
        if is_kept and self._history.has_own_layer(record):  # Followers may still read it.
            self.check_layer(record.layer)
        marker = self._attempt(partial(self._history.require_compacted, record))
        self._total += marker.layer.bytes if marker else 0
        return self.check_layer(marker.layer) if marker else None

    def _check_merges(
        self, merges: list[Merge], records: Mapping[int, Record], compacted: list[int]
    ) -> dict[int, list[tuple[Merge, _CheckedLayer]]]:
        """The sound ones by the version that they serve, the widest last."""
        sound: dict[int, list[tuple[Merge, _CheckedLayer]]] = {}
        for merge in reversed(merges):
            had, record = dict(self._problems), records.get(merge.last + 1)
            ref = self._attempt(partial(self._history.merged, merge, record))
            self._total += ref.bytes if ref else 0
            layer = ref and self.check_layer(ref)
            if self._problems != had and merge not in self._history.merges():
                self._problems = had  # A newer one has replaced it meanwhile.
            elif not layer or layer.damaged_tables or layer.dense_is_damaged:
                continue
            elif record and Chain(record.spans, compacted).can_use(merge):
                sound.setdefault(record.number, []).append((merge, layer))
        return sound

    @property
    def problems(self) -> list[Problem]:
        return sorted(self._problems.values(), key=lambda problem: problem.path)

    def _check_expiry(self) -> Expiry | None:
        files = self._attempt(self._history.read_expiry)
        for error in files.damage if files else ():
            self._problems[error.path] = Problem(error.path, error.reason)
        return files.expiry if files else None

    def _check_tags(self, copying: bool) -> None:
        """Only the newest document is ever read."""
        tags = self._attempt(self._history.tags)
        head = self._attempt(partial(self._history.head, TAGS_HEAD))
        if head is None and tags and tags.number and not copying:
            self._problems.setdefault(TAGS_HEAD, Problem(TAGS_HEAD, "is missing"))

    def _check_head(self, copying: bool) -> int:
        """Returns the newest version's number."""
        head, listed = self._attempt(self._history.head), self._history.numbers(VERSIONS)
        most = 2 * len(listed) + _MOST_LOST_RECORDS  # Records are numbered from 1 with no gap.
        claims = {numbered(VERSIONS, number): number for number in listed} | {HEAD: head or 0}
        for path, number in claims.items():
            if number > most:
                self._problems[path] = Problem(path, f"names version {number}, far past the rest")
        newest = max([0, *(number for number in claims.values() if number <= most)])
        if head is None and newest:
            self._problems.setdefault(HEAD, Problem(HEAD, "is missing"))
        elif copying:
            # A copy writes the first new record last, so those after a gap are no versions yet.
            return min(set(range((head or 0) + 1, newest + 2)) - set(listed)) - 1
        return newest

    def check_layer(self, ref: LayerRef) -> _CheckedLayer | None:
        """None if not even its manifest can be read."""
        if ref in self._known:
            self._bytes, self._objects = self._bytes + ref.bytes, self._objects + ref.objects
            return self._known[ref]
        problems = len(self._problems)
        layer = self._attempt(partial(list_layer, self._folder, ref))
        if layer is None:
            return None
        for size in layer.indexes.values():
            self._count(size)
        sizes = self._folder.sizes(layer.path) if self._quick else {}

        def check(item: StoredObject) -> tuple[int, list[StoredObject]]:
            """Returns its size, and what is lost with it."""
            if self._passes(partial(self._check_size, item, sizes) if self._quick else item.check):
                return item.size, []
            return item.size, [item, *(m for m in item.members if not self._passes(m.check))]

        checked = _CheckedLayer(layer.whole, layer.inherits)
        results = map(check, layer.objects) if self._quick else map_in_threads(check, layer.objects)
        for size, lost in results:
            self._count(size)
            checked.damaged_tables |= {item.table for item in lost if item.table is not None}
            checked.dense_is_damaged |= any(item.dense for item in lost)
        if len(self._problems) == problems:
            self._known[ref] = checked
        return checked

    def _check_size(self, item: StoredObject, sizes: dict[str, int]) -> None:
        if item.path not in sizes:
            raise self._folder.damaged(item.path, "is missing")
        if sizes[item.path] != item.size:
            raise self._folder.damaged(
                item.path, f"has {sizes[item.path]:,} of {item.size:,} bytes"
            )

    def _count(self, size: int) -> None:
        self._objects += 1
        self._bytes += size
        if self._progress:
            self._progress(self._bytes, self._total)

    def _passes(self, check: Callable[[], object]) -> bool:
        def passes() -> bool:
            check()
            return True

        return bool(self._attempt(passes))

    def _attempt(self, action: Callable[[], T]) -> T | None:
        """Returns None, and notes the problem, if the action meets damage."""
        try:
            return action()
        except DamagedStoreError as error:
            self._problems.setdefault(error.path, Problem(error.path, error.reason))
            return None


def verify_store(history: History, quick: bool = False, progress: Progress | None = None) -> Report:
    """`quick` checks that objects are there and of the right size, without reading them."""
    return Verifier(history, quick, progress).run()


def read_back(
    folder: Folder,
    layers: Sequence[LayerRef],
    progress: Progress | None = None,
    spread: Spread | None = None,
) -> None:
    """Reads every byte that a restore would take from those layers. Raises at the first damage."""
    done, total = 0, sum(ref.bytes for ref in layers)
    for ref in layers:
        count = min(ceil_div(ref.bytes, _STRIPE_BYTES), _MOST_STRIPES) if spread else 1
        if spread and count > 1:
            sizes = spread(partial(_read_stripe, folder, ref, count), range(count))
        else:
            sizes = _checked_sizes(folder, ref, 1, 0)
        with contextlib.closing(sizes):
            for size in sizes:
                done += size
                if progress:
                    progress(done, total)


def _read_stripe(folder: Folder, ref: LayerRef, count: int, stripe: int) -> int:
    return sum(_checked_sizes(folder, ref, count, stripe))


def _checked_sizes(
    folder: Folder, ref: LayerRef, count: int, stripe: int
) -> Generator[int, None, None]:
    def check(item: StoredObject) -> int:
        item.check()
        return item.size

    needed = (item for item in list_layer(folder, ref).objects if item.is_needed)
    stripes = itertools.islice(needed, stripe, None, count)
    yield from map_in_threads(check, stripes, local=folder.is_local)
