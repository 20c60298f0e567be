"""Checks every object of a store, and works out which versions still restore."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from deltastore.errors import DamagedStoreError
from deltastore.storage.arrays import Stamp, ZarrArray, group_metadata
from deltastore.storage.parallel import run_all, stream
from deltastore.store.format.manifest import DELETED, DENSE, IDS, group_documents, part_documents
from deltastore.store.format.records import LayerRef, Record
from deltastore.store.maintenance.retention import needed_numbers
from deltastore.store.progress import Progress
from deltastore.store.read.history import EXPIRED, FULL, HEAD, VERSIONS, History, numbered
from deltastore.store.read.layer import Layer
from deltastore.store.read.pack import PackReader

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


@dataclass(frozen=True)
class _Object:
    """`owner` is what cannot be restored without it: a table, the dense state, or nothing."""

    path: str
    size: int
    owner: tuple[str, str] | None
    check: Callable[[], object]


class _Verifier:
    def __init__(self, history: History, quick: bool, progress: Progress | None) -> None:
        self._history, self._folder = history, history.folder
        self._quick, self._progress = quick, progress
        self._problems: dict[str, Problem] = {}
        self._bytes = self._objects = self._total = 0

    def run(self) -> Report:
        history = self._history
        expiry = self._attempt(history.expiry)
        head = self._attempt(history.head)
        newest = max([head or 0, *history.numbers(VERSIONS)])
        if head is None and newest:
            self._problems.setdefault(HEAD, Problem(HEAD, "is missing"))
        found = run_all(lambda n: self._attempt(partial(history.record, n)), range(1, newest + 1))
        records = {record.number: record for record in found if record}
        kept = expiry.kept(newest) if expiry else list(range(1, newest + 1))
        compacted = {*history.numbers(FULL), *(expiry.anchors if expiry else ())}
        needed = needed_numbers([records[n] for n in kept if n in records], compacted)
        self._total = sum(records[n].layer.bytes for n in needed & records.keys())
        restorable = []
        sound: set[str] | None = None  # The tables that read back at the version before.
        for number in range(1, newest + 1):
            record, parent = records.get(number), records.get(number - 1)
            if record and parent and not self._passes(partial(history.check_link, parent, record)):
                sound = None
            if record is None or number not in needed:
                sound = None
                continue
            pruned = expiry is not None and number in expiry
            if not (pruned and number in compacted):
                checked = self.check_layer(record.layer)
            if number in compacted:
                checked = self._check_compaction(record)
            sound = _sound_tables(
                checked, set() if number == record.base or number in compacted else sound
            )
            whole = checked and sound == set(checked.whole) and _DENSE not in checked.unreadable
            if whole and not pruned:
                restorable.append(number)
        broken = sorted(set(kept) - set(restorable))
        return Report(self.problems, restorable, broken, self._objects, self._bytes)

    @property
    def problems(self) -> list[Problem]:
        return sorted(self._problems.values(), key=lambda problem: problem.path)

    def _check_compaction(self, record: Record) -> _Checked | None:
        marker = self._attempt(partial(self._history.compacted, record))
        if marker is None:
            path = numbered(FULL, record.number)
            self._problems.setdefault(path, Problem(path, "is missing"))
            return None
        self._total += marker.layer.bytes
        return self.check_layer(marker.layer)

    def check_layer(self, ref: LayerRef) -> _Checked | None:
        layer = self._attempt(partial(Layer.open, self._folder, ref))
        if layer is None:
            return None
        self._count(ref.manifest_bytes)
        sizes = self._folder.sizes(layer.path) if self._quick else {}

        def passes(item: _Object) -> tuple[_Object, bool]:
            return item, self._passes(
                partial(self._check_size, item, sizes) if self._quick else item.check
            )

        unreadable = set()
        for item, passed in (map if self._quick else stream)(passes, self._checks(layer)):
            self._count(item.size)
            if item.owner and not passed:
                unreadable.add(item.owner)
        return _Checked({n: entry.whole for n, entry in layer.manifest.tables.items()}, unreadable)

    def _check_size(self, item: _Object, sizes: dict[str, int]) -> None:
        if item.path not in sizes:
            raise self._folder.damaged(item.path, "is missing")
        if sizes[item.path] != item.size:
            raise self._folder.damaged(
                item.path, f"has {sizes[item.path]:,} of {item.size:,} bytes"
            )

    def _checks(self, layer: Layer) -> Iterator[_Object]:
        manifest, folder = layer.manifest, self._folder

        def chunk(
            owner: tuple[str, str] | None, array: ZarrArray, at: int, stamp: Stamp
        ) -> _Object:
            return _Object(
                array.chunk_path(at), stamp[0], owner, partial(array.fetch, folder, at, stamp)
            )

        documents = group_documents(layer.path, manifest)
        for table, entry in manifest.tables.items():
            for part in entry.parts:
                documents |= part_documents(layer.path, manifest.codec, table, entry.schema, part)
                for name in part.arrays:
                    array = layer.array(table, part, name)
                    for at in range(len(part.blocks)):
                        unread = name in (IDS, DELETED) and part.is_consecutive(at)
                        yield chunk(
                            None if unread else ("table", table), array, at, part.stamp(at, name)
                        )
        for pack in manifest.packs:
            documents[f"{layer.path}/{DENSE}/zarr.json"] = group_metadata()
            array = pack.array(layer.path, manifest.codec)
            yield _Object(
                array.metadata_path, pack.header[0], _DENSE, partial(PackReader, layer, pack)
            )
            yield from (chunk(_DENSE, array, at, stamp) for at, stamp in enumerate(pack.stamps))
        for path, document in documents.items():
            yield _Object(path, len(document), None, partial(self._check_document, path, document))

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


def verify(history: History, quick: bool = False, progress: Progress | None = None) -> Report:
    """`quick` checks that objects are there and of the right size, without reading them."""

    def maintenance() -> list[set[str]]:
        return [set(history.folder.names(folder)) for folder in (EXPIRED, FULL)]

    while True:
        before = maintenance()
        report = _Verifier(history, quick, progress).run()
        if report.ok or maintenance() == before:  # Or else a prune may have taken what is missing.
            return report


def missing_from(history: History, ref: LayerRef) -> list[Problem]:
    verifier = _Verifier(history, True, None)
    verifier.check_layer(ref)
    return verifier.problems
