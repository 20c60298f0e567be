"""Checks every object of a store, and works out which versions still restore."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from deltastore.errors import DamagedStoreError
from deltastore.storage import map_in_threads, run_all
from deltastore.store.format import (
    COPYING,
    FULL,
    HEAD,
    MAX_RECORD_BYTES,
    TAGS_HEAD,
    VERSIONS,
    Expiry,
    LayerRef,
    Record,
    numbered,
)
from deltastore.store.maintenance.retention import needed_numbers
from deltastore.store.read import History, StoredObject, list_layer
from deltastore.store.results import Progress

T = TypeVar("T")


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


class _Chain:
    """Follows the layers in order, and knows what a reader would still get from them."""

    def __init__(self) -> None:
        self._start = 0
        self._sound_tables: set[str] | None = None  # None if broken, until the next full layer.
        self._without_dense: set[int] = set()

    def start_at(self, number: int) -> None:
        self._start, self._sound_tables = number, set()

    def cut(self) -> None:
        self._sound_tables = None

    def add(self, number: int, layer: _CheckedLayer | None) -> bool:
        """Returns whether that version restores."""
        if layer is None or self._sound_tables is None:
            self.cut()
            return False
        self._sound_tables = {
            table
            for table, whole in layer.whole.items()
            if table not in layer.damaged_tables and (whole or table in self._sound_tables)
        }
        if layer.dense_is_damaged:
            self._without_dense.add(number)
        dense_from = {number, *(max(self._start, since) for since in layer.inherits)}
        return self._sound_tables == set(layer.whole) and not dense_from & self._without_dense


class _Verifier:
    """One pass over a store. It notes each problem that it meets, and goes on."""

    def __init__(self, history: History, quick: bool, progress: Progress | None) -> None:
        self._history, self._folder = history, history.folder
        self._quick, self._progress = quick, progress
        self._problems: dict[str, Problem] = {}
        self._bytes = self._objects = self._total = 0

    def run(self) -> Report:
        history = self._history
        copying = self._folder.get(COPYING, MAX_RECORD_BYTES) is not None
        expiry, newest = self._check_expiry(), self._check_head(copying)
        self._check_tags(copying)
        found = run_all(self._attempt, [partial(history.record, n) for n in range(1, newest + 1)])
        records = {record.number: record for record in found if record}
        kept = expiry.kept(newest) if expiry else list(range(1, newest + 1))
        compacted = {*history.numbers(FULL), *(expiry.anchors if expiry else ())}
        needed = needed_numbers([records[n] for n in kept if n in records], compacted)
        self._total = sum(records[n].layer.bytes for n in needed & records.keys())
        restorable, chain = [], _Chain()
        for number in range(1, newest + 1):
            record, parent = records.get(number), records.get(number - 1)
            if record and parent and not self._passes(partial(history.check_link, parent, record)):
                chain.cut()
            if record is None or number not in needed:
                chain.cut()
                continue
            pruned = expiry is not None and number in expiry
            if number == record.base or number in compacted:
                chain.start_at(number)
            if number in compacted:
                if not pruned:  # Followers may still read its delta.
                    self.check_layer(record.layer)
                layer = self._check_compaction(record)
            else:
                layer = self.check_layer(record.layer)
            if chain.add(number, layer) and not pruned:
                restorable.append(number)
        broken = sorted(set(kept) - set(restorable))
        return Report(self.problems, restorable, broken, self._objects, self._bytes)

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
        newest = max([head or 0, *listed])
        if head is None and newest:
            self._problems.setdefault(HEAD, Problem(HEAD, "is missing"))
        elif copying:
            # A copy writes the first new record last, so those after a gap are no versions yet.
            return min(set(range((head or 0) + 1, newest + 2)) - set(listed)) - 1
        return newest

    def _check_compaction(self, record: Record) -> _CheckedLayer | None:
        marker = self._attempt(partial(self._history.compacted, record))
        if marker is None:
            path = numbered(FULL, record.number)
            self._problems.setdefault(path, Problem(path, "is missing"))
            return None
        self._total += marker.layer.bytes
        return self.check_layer(marker.layer)

    def check_layer(self, ref: LayerRef) -> _CheckedLayer | None:
        """None if not even its manifest can be read."""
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
            self._problems[error.path] = Problem(error.path, error.reason)
            return None


def verify_store(history: History, quick: bool = False, progress: Progress | None = None) -> Report:
    """`quick` checks that objects are there and of the right size, without reading them."""
    while True:
        before = history.maintenance_marks()
        report = _Verifier(history, quick, progress).run()
        if report.ok or history.maintenance_marks() == before:
            return report


def missing_from(history: History, ref: LayerRef) -> list[Problem]:
    """A quick check of one layer."""
    verifier = _Verifier(history, True, None)
    verifier.check_layer(ref)
    return verifier.problems
