"""Merges a version's chain of layers into one full layer."""

from collections.abc import Sequence
from concurrent.futures import Executor

from deltastore.errors import StorageError
from deltastore.storage import Codec, Encoding
from deltastore.store.format import LayerRef, Record, new_layer_path
from deltastore.store.read import History, Snapshot
from deltastore.store.results import Progress
from deltastore.store.write import Transaction, copy_version, draft_of_copy

_REQUEST_BYTES = 32 << 10  # What could be read in the time that one more object costs.


def compaction_is_due(chain: Sequence[LayerRef]) -> bool:
    """Whether a chain's deltas cost more than its full layer, counting all bytes and objects.

    Compacting just then keeps a restore within twice its best, and all rewriting linear. Dense
    state counts too: a restore reads only the last delta's, but every delta's takes up space.
    """
    full, *deltas = (ref.bytes + ref.objects * _REQUEST_BYTES for ref in chain)
    return sum(deltas) > full


def compact_version(
    history: History,
    record: Record,
    progress: Progress | None = None,
    executor: Executor | None = None,
    *,
    codec: Codec | None = None,
    chunk_bytes: int | None = None,
) -> None:
    """Only the last step changes what readers see, so a kill at any instant is harmless.

    `codec` and `chunk_bytes` default to those that the version was written with.
    """
    history.check_identity()  # We would drop whatever a later format has added.
    history.check_not_being_copied_to()
    snapshot = Snapshot.open(history, record)
    if snapshot.is_compact:
        return
    own = snapshot.encoding
    encoding = Encoding(codec or own.codec, chunk_bytes or own.chunk_bytes)
    path = new_layer_path(record.number, compacted=True)
    draft = draft_of_copy(snapshot, path, encoding, history.identity.format)
    try:
        with Transaction(history.folder, draft) as transaction:
            copy_version(snapshot, transaction.writer, progress, executor)
            transaction.commit_compaction(record)
    except StorageError:
        # A prune sweeps an unfinished layer once another compaction has won, or nobody needs it.
        if history.compacted(record) is None:
            history.check_kept(record)
            raise
