"""Brings a mirror up to date with its source, beside the source's writer and its prunes.

A mirror has its source's identity, numbers and bytes. Layers go first, which no reader sees. Then
come the documents, of which the first new record goes last: with it, all new versions appear.
"""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from deltastore.errors import ConflictError, DamagedStoreError, NotFoundError
from deltastore.storage import Folder, map_in_threads, run_all, target_of
from deltastore.store.format import (
    COPYING,
    FULL,
    HEAD,
    IDENTITY,
    TAGS,
    TAGS_HEAD,
    VERSIONS,
    Compacted,
    Expiry,
    Head,
    LayerRef,
    Record,
    Tags,
    number_of_layer,
    numbered,
    with_checksum,
)
from deltastore.store.maintenance.pruning import gaps, prune_store, record_expiry
from deltastore.store.maintenance.retention import Retention, chain_starts, needed_numbers
from deltastore.store.read import History, StoredObject, list_layer
from deltastore.store.results import Progress

_TRIES = 10
_SMALL_LAYER_BYTES = 8 << 20


@dataclass(frozen=True)
class _Contents:
    """One consistent look at a store. `markers` are those of its chains, by version."""

    kept: list[Record]
    tags: Tags
    markers: dict[int, Compacted]
    layers: list[LayerRef]


def mirror_store(source: History, destination: Folder, progress: Progress | None) -> Record:
    """Returns the mirror's newest version."""
    source.check_identity()
    source.resolve()  # An empty store is more likely a wrong URL than worth a mirror.
    mirror = _open_mirror(source, destination)
    for _ in range(_TRIES):
        before = source.maintenance_marks()
        try:
            wanted = _contents(source, mirror)
            _copy_layers(source, mirror, wanted, progress)
        except (DamagedStoreError, NotFoundError):
            if source.maintenance_marks() == before:
                raise
        else:
            _copy_documents(source, mirror, wanted)
            _copy_merges(source, mirror, wanted.kept[-1])
            prune_store(mirror, Retention())
            return wanted.kept[-1]
    raise ConflictError(
        f"{source.folder} is pruned faster than it can be copied. Keep more versions meanwhile."
    )


def _open_mirror(source: History, destination: Folder) -> History:
    if History.find(destination) is None:
        destination.create(IDENTITY, with_checksum(source.identity))
    mirror = History.open(destination)
    if mirror.identity.id != source.identity.id:
        raise ConflictError(f"{destination} holds another store. Name a new place, or a mirror.")
    destination.create(HEAD, with_checksum(Head(source.identity.id, 0)))
    newest, tags = mirror.newest(), mirror.tags()
    if (
        (newest is not None and newest != source.find_record(newest.number))
        or (tags.number and tags != source.find_tags(tags.number))
        or _lacks_some(mirror.expiry(), source)
    ):
        raise ConflictError(
            f"{destination} has been saved to, tagged or pruned since it was a mirror of "
            f"{source.folder}. Copying would lose that, so name a new place."
        )
    return mirror


def _lacks_some(expiry: Expiry, source: History) -> bool:
    """Whether it has dropped a version that the source keeps."""
    last = max((last for _, last in expiry.ranges), default=0)
    tags = source.tags()
    return any(n in expiry and not tags.is_closed(n) for n in source.expiry().kept(last))


def _contents(history: History, mirror: History) -> _Contents:
    """Where the mirror has compacted a version by itself, that layer serves."""
    tags = history.tags()
    kept = [record for record in history.kept() if not tags.is_closed(record.number)]
    by_number = {record.number: record for record in kept}
    if not by_number.keys() >= set(tags.names.values()):
        raise NotFoundError(f"A tag in {history.folder} names a version that was pruned.")
    compacted = {*history.numbers(FULL), *mirror.numbers(FULL), *history.expiry().anchors}
    numbers = sorted(needed_numbers(kept, compacted))
    markers, layers = {}, []
    for record in run_all(lambda n: by_number.get(n) or history.record(n), numbers):
        if record.number in compacted:
            marker = mirror.compacted(record) or history.compacted(record)
            if marker is None:
                raise history.folder.damaged(numbered(FULL, record.number), "is missing")
            markers[record.number] = marker
            layers.append(marker.layer)
        if record.number not in compacted or record.number in by_number:
            layers.append(record.layer)
    return _Contents(kept, tags, markers, layers)


def _copy_layers(
    source: History, mirror: History, wanted: _Contents, progress: Progress | None
) -> None:
    if source.identity.format > mirror.identity.format:
        mirror.folder.replace(IDENTITY, with_checksum(source.identity))
        mirror.folder.sync([IDENTITY])
    newest, compacted = mirror.newest(), set(mirror.numbers(FULL))
    # A document reaches the mirror only after its layer has.
    present = {marker.layer.name for n, marker in wanted.markers.items() if n in compacted}
    last = newest.number if newest else 0
    missing = [
        ref
        for ref in wanted.layers
        if ref.name not in present and ("-full-" in ref.name or number_of_layer(ref.name) > last)
    ]
    done, total = 0, sum(ref.bytes for ref in missing)
    small = [ref for ref in missing if ref.bytes <= _SMALL_LAYER_BYTES]
    large = [ref for ref in missing if ref.bytes > _SMALL_LAYER_BYTES]
    # Small layers are copied side by side, and so are the objects of a large one.
    small_ones = map_in_threads(partial(_copy_small_layer, source.folder, mirror.folder), small)
    large_ones = (
        {"": size} for ref in large for size in _copy_layer(source.folder, mirror.folder, ref)
    )
    paths: list[str] = []
    with contextlib.closing(small_ones):
        for sizes in itertools.chain(small_ones, large_ones):
            done += sum(sizes.values())
            paths += sizes
            if progress:
                progress(done, total)
    mirror.folder.sync(paths)


def _copy_documents(source: History, mirror: History, wanted: _Contents) -> None:
    folder, store, newest = mirror.folder, source.identity.id, wanted.kept[-1]
    old = mirror.newest()
    first = old.number + 1 if old else 1
    records = source.records(first, newest) if first <= newest.number else []
    dropped = gaps({record.number for record in wanted.kept})
    anchors = set(chain_starts(wanted.kept, wanted.markers).values()) & wanted.markers.keys()
    had = set(mirror.numbers(FULL))

    def create(path: str, document: Record | Compacted | Tags) -> None:
        if not folder.create(path, with_checksum(document)):
            raise ConflictError(f"Someone else is writing to {folder}. Name a new place.")

    def create_record(record: Record) -> None:
        create(numbered(VERSIONS, record.number), record)

    folder.create(COPYING, b"{}\n")
    for number in wanted.markers.keys() - had:
        create(numbered(FULL, number), wanted.markers[number])
    never_here = [(max(start, first), last) for start, last in dropped if last >= first]
    if never_here:
        record_expiry(folder, Expiry(store, never_here, []), [])
    run_all(create_record, records[1:])
    run_all(create_record, records[:1])
    folder.replace(HEAD, with_checksum(Head(store, newest.number)))
    if wanted.tags.number > mirror.tags().number:
        create(numbered(TAGS, wanted.tags.number), wanted.tags)  # Earlier ones no longer matter.
    if wanted.tags.number:
        folder.replace(TAGS_HEAD, with_checksum(Head(store, wanted.tags.number)))
        folder.sync([TAGS_HEAD])
    files = mirror.read_expiry()
    if dropped and (files.expiry.ranges, files.expiry.anchors) != (dropped, sorted(anchors)):
        record_expiry(folder, Expiry(store, dropped, sorted(anchors)), files.paths)
    folder.remove(COPYING)
    folder.sync([COPYING])


def _copy_merges(source: History, mirror: History, newest: Record) -> None:
    """They keep the mirror as quick to restore as its source. Any may go while it is copied."""
    had = set(mirror.merges())
    with contextlib.suppress(DamagedStoreError):
        for ref in source.chain(newest):
            if ref.merge and ref.merge not in had:
                list(_copy_layer(source.folder, mirror.folder, ref))
                marker = Compacted(newest.store, source.record(ref.merge.last + 1).id, ref)
                mirror.folder.create(ref.merge.marker_path, with_checksum(marker))


def _copy_small_layer(source: Folder, destination: Folder, ref: LayerRef) -> dict[str, int]:
    """Starts afresh. Returns the size of each object, whose name is yet to be synced."""
    layer = list_layer(source, ref)
    sizes = layer.indexes | {item.path: item.size for item in layer.objects}
    destination.remove(layer.path)
    for path, size in sizes.items():
        destination.put(path, source.require(path, size))
    try:
        for item in list_layer(destination, ref).objects:
            item.check()
    except DamagedStoreError:
        for item in list_layer(source, ref).objects:
            item.check()  # If the damage is the source's, say so.
        raise
    return sizes


def _copy_layer(source: Folder, destination: Folder, ref: LayerRef) -> Iterator[int]:
    """Copies byte for byte, checks what has arrived, and yields each object's size.

    Those that an earlier try has left sound are not sent again.
    Each object is written atomically, so one that is there is durable.
    """
    layer = list_layer(source, ref)
    present = destination.sizes(layer.path)
    for path, size in layer.indexes.items():
        destination.replace(path, source.require(path, size))
        yield size

    def copy(pair: tuple[StoredObject, StoredObject]) -> StoredObject:
        original, twin = pair
        if present.get(twin.path) == twin.size:
            with contextlib.suppress(DamagedStoreError):
                twin.check()
                return twin
        destination.replace(twin.path, source.require(twin.path, twin.size))
        try:
            twin.check()
        except DamagedStoreError:
            original.check()  # If the damage is the source's, say so.
            raise
        return twin

    paths = list(layer.indexes)
    pairs = zip(layer.objects, list_layer(destination, ref).objects, strict=True)
    for copied in map_in_threads(copy, pairs):
        paths.append(copied.path)
        yield copied.size
    for path in present:
        if target_of(path.rpartition("/")[2]) is not None:
            destination.remove(path)
    destination.sync(paths)
