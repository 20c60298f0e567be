"""Checks every object of a store, and works out which versions still restore."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from deltastore.errors import DamagedStoreError
from deltastore.storage.parallel import run_all, stream
from deltastore.store.compaction import Progress
from deltastore.store.dense import PackReader
from deltastore.store.history import FULL, HEAD, VERSIONS, History
from deltastore.store.layer import Layer
from deltastore.store.manifest import DELETED, IDS, group_documents, part_documents
from deltastore.store.records import LayerRef

T = TypeVar("T")
_DENSE = ("dense", "")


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


@dataclass(frozen=True)
class _Checked:
    """A layer whose index is sound, and what a reader could not get from it."""

    whole: dict[str, bool]
    unreadable: set[tuple[str, str]]


class _Verifier:
    def __init__(self, history: History, progress: Progress | None) -> None:
        self._history, self._folder, self._progress = history, history.folder, progress
        self._problems: dict[str, Problem] = {}
        self._bytes = self._objects = self._total = 0

    def run(self) -> Report:
        history = self._history
        head = self._attempt(history.head)
        newest = max([head or 0, *history.numbers(VERSIONS)])
        if head is None and newest:
            self._problems.setdefault(HEAD, Problem(HEAD, "is missing"))
        found = run_all(lambda n: self._attempt(partial(history.record, n)), range(1, newest + 1))
        compacted = set(history.numbers(FULL))
        self._total = sum(record.layer.bytes for record in found if record)
        restorable = []
        sound: set[str] | None = None  # The tables that read back at the version before.
        for number, record in enumerate(found, 1):
            parent = found[number - 2] if number > 1 else None
            if record is None:
                sound = None
                continue
            if parent and not self._passes(partial(history.check_link, parent, record)):
                sound = None
            checked = self._check_layer(record.layer)
            starts = record.base == number
            if number in compacted:
                marker = self._attempt(partial(history.compacted, record))
                if marker is None or marker.layer:
                    self._total += marker.layer.bytes if marker and marker.layer else 0
                    checked = self._check_layer(marker.layer) if marker and marker.layer else None
                    starts = True
            sound = _sound_tables(checked, set() if starts else sound)
            if checked and sound == set(checked.whole) and _DENSE not in checked.unreadable:
                restorable.append(number)
        broken = sorted(set(range(1, newest + 1)) - set(restorable))
        problems = sorted(self._problems.values(), key=lambda problem: problem.path)
        return Report(problems, restorable, broken, self._objects, self._bytes)

    def _check_layer(self, ref: LayerRef) -> _Checked | None:
        layer = self._attempt(partial(Layer.open, self._folder, ref))
        if layer is None:
            return None
        unreadable = set()
        self._count(ref.manifest_bytes)
        for owner, size, passed in stream(
            lambda check: (check[0], check[1], self._passes(check[2])), self._checks(layer)
        ):
            self._count(size)
            if owner and not passed:
                unreadable.add(owner)
        return _Checked({n: entry.whole for n, entry in layer.manifest.tables.items()}, unreadable)

    def _checks(
        self, layer: Layer
    ) -> Iterator[tuple[tuple[str, str] | None, int, Callable[[], object]]]:
        """Yields, for each object: who needs it in order to restore, its size, and its check."""
        manifest, folder = layer.manifest, self._folder
        documents = group_documents(layer.path, manifest)
        for table, entry in manifest.tables.items():
            for part in entry.parts:
                documents |= part_documents(layer.path, manifest.codec, table, entry.schema, part)
                for name in part.arrays:
                    array = layer.array(table, part, name)
                    for index in range(len(part.blocks)):
                        stamp = part.stamp(index, name)
                        unread = name in (IDS, DELETED) and part.is_consecutive(index)
                        owner = None if unread else ("table", table)
                        yield owner, stamp[0], partial(array.fetch, folder, index, stamp)
        for pack in manifest.packs:
            yield _DENSE, pack.header[0], partial(PackReader, layer, pack)
            array = pack.array(layer.path, manifest.codec)
            for index, stamp in enumerate(pack.stamps):
                yield _DENSE, stamp[0], partial(array.fetch, folder, index, stamp)
        for path, document in documents.items():
            yield None, len(document), partial(self._check_document, path, document)

    def _check_document(self, path: str, expected: bytes) -> None:
        if self._folder.require(path, len(expected)) != expected:
            raise self._folder.damaged(path, "differs from what the layer's index describes")

    def _count(self, size: int) -> None:
        self._objects += 1
        self._bytes += size
        if self._progress:
            self._progress(self._bytes, self._total)

    def _passes(self, check: Callable[[], object]) -> bool:
        return self._attempt(lambda: [check()]) is not None

    def _attempt(self, action: Callable[[], T]) -> T | None:
        try:
            return action()
        except DamagedStoreError as error:
            self._problems[error.path] = Problem(error.path, error.reason)
            return None


def _sound_tables(checked: _Checked | None, before: set[str] | None) -> set[str] | None:
    """None means that the chain itself is broken, until the next full layer."""
    if checked is None or before is None:
        return None
    return {
        table
        for table, whole in checked.whole.items()
        if ("table", table) not in checked.unreadable and (whole or table in before)
    }


def verify(history: History, progress: Progress | None = None) -> Report:
    return _Verifier(history, progress).run()
