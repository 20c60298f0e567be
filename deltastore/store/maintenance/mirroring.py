"""Brings a mirror up to date with its source, beside the source's writer and its prunes.

A mirror has its source's identity, numbers and bytes. Layers go first, which no reader sees. Then
come the documents, of which the first new record goes last: with it, all new versions appear.
"""

import contextlib
import itertools
import re
from dataclasses import dataclass
from functools import partial

from deltastore.errors import ConflictError, DamagedStoreError, NotFoundError
from deltastore.storage import Folder, map_in_threads, run_all
from deltastore.store.format import (
    COPYING,
    FULL,
    HEAD,
    IDENTITY,
    LAYER_NAME,
    LAYERS,
    MERGED,
    TAGS,
    TAGS_HEAD,
    VERSIONS,
    Compacted,
    Expiry,
    Head,
    LayerRef,
    Merge,
    Record,
    Tags,
    number_of_layer,
    numbered,
    with_checksum,
)
from deltastore.store.maintenance.layer_copies import (
    copy_layer,
    copy_small_layer,
    layers_in_use,
    note_erasures,
    pass_on_erasures,
)
from deltastore.store.maintenance.pruning import gaps, prune_store, record_expiry
from deltastore.store.maintenance.retention import Retention, chain_starts, needed_numbers
from deltastore.store.read import History, Layer
from deltastore.store.results import Progress
from deltastore.store.write import settle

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
        before, erasures = source.maintenance_marks(), source.erasures()
        is_behind = erasures != mirror.erasures()
        try:
            wanted = _contents(source, mirror, keeps_own_compactions=not is_behind)
            if wanted.kept[-1].erasures and not erasures:
                continue  # A first erasure has just ended. Its count must arrive before its record.
            if source.identity.format > mirror.identity.format:
                destination.replace(IDENTITY, with_checksum(source.identity))
                destination.sync([IDENTITY])
            if is_behind:
                pass_on_erasures(source, mirror, wanted.layers)
            _copy_layers(source, mirror, wanted, progress, all_absent=is_behind)
        except (DamagedStoreError, NotFoundError):
            if source.maintenance_marks() == before:
                raise
        else:
            _copy_documents(source, mirror, wanted)
            if is_behind:
                _forget_all_but(mirror, wanted, erasures)
            _copy_merges(source, mirror, wanted.kept[-1])
            prune_store(mirror, Retention())
            if source.erasures() == erasures:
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
    twin = newest and source.find_record(newest.number)  # A repair may have made it a stand-in.
    if (
        (newest is not None and (twin is None or twin.id != newest.id))
        or _has_own_tags(tags, source)
        or _lacks_some(mirror.expiry(), source)
    ):
        raise ConflictError(
            f"{destination} has been saved to, tagged or pruned since it was a mirror of "
            f"{source.folder}, or has what a repair of that gave up. Copying would lose that, so "
            "name a new place."
        )
    return mirror


def _has_own_tags(tags: Tags, source: History) -> bool:
    """Nothing mends an old change of the source's tags, as nothing else reads it."""
    try:
        return bool(tags.number) and tags != source.find_tags(tags.number)
    except DamagedStoreError:
        return source.tags().number <= tags.number


def _lacks_some(expiry: Expiry, source: History) -> bool:
    """Whether it has dropped a version that the source keeps."""
    last = max((last for _, last in expiry.ranges), default=0)
    tags = source.tags()
    return any(n in expiry and not tags.is_closed(n) for n in source.expiry().kept(last))


def _contents(history: History, mirror: History, *, keeps_own_compactions: bool) -> _Contents:
    """The mirror's own compactions serve, unless they may hold rows that have been erased."""
    tags = history.tags()
    kept = [record for record in history.kept() if not tags.is_closed(record.number)]
    by_number = {record.number: record for record in kept}
    if not by_number.keys() >= set(tags.names.values()):
        raise NotFoundError(f"A tag in {history.folder} names a version that was pruned.")
    own = mirror.numbers(FULL) if keeps_own_compactions else []
    compacted = {*history.numbers(FULL), *own, *history.expiry().anchors}
    numbers = sorted(needed_numbers(kept, compacted))
    markers, layers = {}, []
    for record in run_all(lambda n: by_number.get(n) or history.record(n), numbers):
        if record.number in compacted:
            marker = (record.number in own and mirror.compacted(record)) or history.compacted(
                record
            )
            if marker is None:
                raise history.folder.damaged(numbered(FULL, record.number), "is missing")
            markers[record.number] = marker
            layers.append(marker.layer)
        is_kept = record.number in by_number
        if record.number not in compacted or (is_kept and history.has_own_layer(record)):
            layers.append(record.layer)
    return _Contents(kept, tags, markers, layers)


def _copy_layers(
    source: History,
    mirror: History,
    wanted: _Contents,
    progress: Progress | None,
    *,
    all_absent: bool,
) -> None:
    """With `all_absent`, it also copies old ones that the mirror's own compactions had replaced."""
    newest, compacted = mirror.newest(), set(mirror.numbers(FULL))
    # A document reaches the mirror only after its layer has.
    present = {marker.layer.name for n, marker in wanted.markers.items() if n in compacted}
    last = newest.number if newest else 0
    missing = [
        ref
        for ref in wanted.layers
        if ref.name not in present and ("-full-" in ref.name or number_of_layer(ref.name) > last)
    ]
    if all_absent:
        in_use = layers_in_use(mirror)
        missing = [ref for ref in wanted.layers if ref not in in_use]
    done, total = 0, sum(ref.bytes for ref in missing)
    small = [ref for ref in missing if ref.bytes <= _SMALL_LAYER_BYTES]
    large = [ref for ref in missing if ref.bytes > _SMALL_LAYER_BYTES]
    # Small layers are copied side by side, and so are the objects of a large one.
    small_ones = map_in_threads(partial(copy_small_layer, source.folder, mirror.folder), small)
    large_ones = (
        {"": size} for ref in large for size in copy_layer(source.folder, mirror.folder, ref)
    )
    # A failed copy may have left part of a layer that a repair has since deleted from the source.
    # With its record's arrival, that part would become the version's layer.
    new_layers = {record.layer for record in wanted.kept if record.number > last}
    paths = [ref.path for ref in new_layers.difference(wanted.layers)]
    run_all(mirror.folder.remove, paths)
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
    for number, marker in wanted.markers.items():
        if number not in had:
            create(numbered(FULL, number), marker)
        elif mirror.document(numbered(FULL, number), Compacted) != marker:  # After an erasure.
            folder.replace(numbered(FULL, number), with_checksum(marker))
            folder.sync([numbered(FULL, number)])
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


def _forget_all_but(mirror: History, wanted: _Contents, erasures: int) -> None:
    """Deletes the mirror's own compactions, its merges, and what killed copies have left."""
    folder, paths = mirror.folder, {ref.path for ref in wanted.layers}
    for number in mirror.numbers(FULL):
        if number not in wanted.markers:
            folder.remove(numbered(FULL, number))
    for merge in mirror.merges():
        folder.remove(merge.marker_path)
    for place in (LAYERS, MERGED):
        for name in folder.names(place):
            if f"{place}/{name}" not in paths and (re.match(LAYER_NAME, name) or Merge.named(name)):
                folder.remove(f"{place}/{name}")
    for ref in wanted.layers:
        settle(Layer.open(folder, ref), lambda: None)
    note_erasures(mirror, erasures)


def _copy_merges(source: History, mirror: History, newest: Record) -> None:
    """They keep the mirror as quick to restore as its source. Any may go while it is copied."""
    had = set(mirror.merges())
    with contextlib.suppress(DamagedStoreError):
        for ref in source.chain(newest):
            if ref.merge and ref.merge not in had:
                list(copy_layer(source.folder, mirror.folder, ref))
                marker = Compacted(newest.store, source.record(ref.merge.last + 1).id, ref)
                mirror.folder.create(ref.merge.marker_path, with_checksum(marker))
