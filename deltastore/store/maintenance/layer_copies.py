"""Copies layers between stores, and brings a copy up to date after an erasure."""

import contextlib
import dataclasses
import secrets
from collections.abc import Collection, Iterator

from msgspec.structs import replace

from deltastore.errors import DamagedStoreError
from deltastore.storage import Folder, map_in_threads, target_of
from deltastore.store.format import (
    ERASURES,
    FULL,
    Head,
    LayerRef,
    bundle_path,
    index_path,
    with_checksum,
)
from deltastore.store.maintenance.retention import needed_numbers
from deltastore.store.read import MOVED, History, Layer, StoredObject, contents_of, list_layer
from deltastore.store.write import settle, write_root


def copy_layer(source: Folder, destination: Folder, ref: LayerRef) -> Iterator[int]:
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


def copy_small_layer(source: Folder, destination: Folder, ref: LayerRef) -> dict[str, int]:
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


def pass_on_erasures(source: History, mirror: History, wanted: Collection[LayerRef]) -> None:
    """Brings the layers that both have up to date, as safely as the erasure itself changed them."""
    folder = mirror.folder
    note_erasures(mirror, secrets.randbelow(10**11) + 10**11)  # No source ever counts that far.
    for ref in layers_in_use(mirror).intersection(wanted):
        settle(Layer.open(folder, ref), lambda: None)
        theirs, ours = Layer.open(source.folder, ref), Layer.open(folder, ref)
        if theirs.root == ours.root:
            continue
        manifest, had = replace(theirs.manifest, moved=set()), ours.manifest.bundles
        indexes = theirs.indexes(manifest.indexes)
        ranks = [index.rank for index in manifest.indexes]
        fetched = dict(zip(ranks, indexes, strict=True))
        as_here = dataclasses.replace(ours, manifest=manifest, fetched_indexes=fetched)
        sizes = {
            index_path(ref.path, each.rank): each.size
            for each in manifest.indexes
            if each not in ours.manifest.indexes
        }
        for item in contents_of(as_here).objects:
            try:
                item.check()
            except DamagedStoreError:
                sizes[item.path] = item.size
        new_bundles = {bundle_path(ref.path, name) for name in manifest.bundles.keys() - had.keys()}
        moved = {path.removeprefix(f"{ref.path}/") for path in sizes.keys() - new_bundles}
        staged = dataclasses.replace(
            as_here, manifest=replace(manifest, moved=moved), fetched_indexes={}
        )
        for path, size in sizes.items():
            folder.replace(staged.located(path), source.folder.require(theirs.located(path), size))
        folder.sync([staged.located(path) for path in sizes])
        for item in contents_of(staged).objects:
            if item.path.removesuffix(MOVED) in sizes:
                item.check()
        write_root(staged, staged.manifest)
        settle(Layer.open(folder, ref), lambda: None)


def layers_in_use(mirror: History) -> set[LayerRef]:
    if mirror.newest() is None:
        return set()
    kept, compacted = mirror.kept(), mirror.numbers(FULL)
    records = mirror.folder.map(mirror.record, sorted(needed_numbers(kept, compacted)))
    markers = [mirror.compacted(each) for each in records if each.number in compacted]
    own = (
        each
        for each in records
        if each.number not in compacted or (each in kept and mirror.has_own_layer(each))
    )
    return {*(each.layer for each in own), *(each.layer for each in markers if each)}


def note_erasures(history: History, count: int) -> None:
    history.folder.replace(ERASURES, with_checksum(Head(history.identity.id, count)))
    history.folder.sync([ERASURES])
