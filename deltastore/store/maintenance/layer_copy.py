"""Copies one layer to another store byte for byte, and checks what has arrived."""

import contextlib
from collections.abc import Iterator

from deltastore.errors import DamagedStoreError
from deltastore.storage import Folder, map_in_threads, target_of
from deltastore.store.format import LayerRef
from deltastore.store.read import StoredObject, list_layer


def copy_layer(source: Folder, destination: Folder, ref: LayerRef) -> Iterator[int]:
    """Yields each object's size. Those that an earlier try has left sound are not sent again.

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
