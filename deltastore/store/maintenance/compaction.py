"""Merges a version's chain of layers into one full layer."""

import contextlib
from collections.abc import Sequence
from concurrent.futures import Executor

from deltastore.errors import DeltaStoreError, StorageError
from deltastore.storage.arrays import Encoding
from deltastore.store.format.records import Compacted, LayerRef, Record, seal
from deltastore.store.progress import Progress
from deltastore.store.read.history import FULL, History, numbered
from deltastore.store.read.layer import new_layer_path
from deltastore.store.read.snapshot import Snapshot
from deltastore.store.write.rewriting import write_whole

_REQUEST_BYTES = 32 << 10  # What could be read in the time that one more object costs.


def is_due(chain: Sequence[LayerRef]) -> bool:
    """Whether the deltas cost more to read than the full layer before them.

    Compacting just then keeps a restore within twice its best, and all rewriting linear.
    """
    base, *deltas = (ref.bytes + ref.objects * _REQUEST_BYTES for ref in chain)
    return sum(deltas) - sum(ref.dense_bytes for ref in chain[1:]) > base


def compact(
    history: History,
    record: Record,
    encoding: Encoding,
    progress: Progress | None = None,
    executor: Executor | None = None,
) -> None:
    """Only the last step changes what readers see, so a kill at any instant is harmless."""
    folder = history.folder
    history.check_identity()  # It would drop what a later format has added.
    snapshot = Snapshot.open(history, record)
    if _is_compact(snapshot):
        return
    path = new_layer_path(record.number, compacted=True)
    try:
        layer = write_whole(snapshot, folder, path, encoding, progress, executor)
    except BaseException as error:
        with contextlib.suppress(DeltaStoreError):
            folder.remove(path)
        if not isinstance(error, StorageError):
            raise
        # A prune sweeps a layer in the making once another has won, or nobody needs it.
        if history.compacted(record) is None:
            history.check_kept(record)
            raise
        return
    if not folder.create(
        numbered(FULL, record.number), seal(Compacted(record.store, record.id, layer))
    ):
        folder.remove(path)


def _is_compact(snapshot: Snapshot) -> bool:
    entries = snapshot.layers[0].manifest.tables.values()
    return len(snapshot.layers) == 1 and not any(p.group for e in entries for p in e.parts)
