"""Merges a version's chain of layers into one full layer."""

import logging
import time
from collections.abc import Sequence
from functools import partial

from deltastore.errors import StorageError
from deltastore.storage import Codec, Encoding, Spread
from deltastore.store.format import FULL, LayerRef, Record, new_layer_path, numbered
from deltastore.store.read import History, Snapshot
from deltastore.store.results import Progress
from deltastore.store.write import OutdatedError, Transaction, copy_version, draft_of_copy

log = logging.getLogger("deltastore")

_REQUEST_BYTES = 32 << 10  # What could be read in the time that one more object costs.


def compaction_is_due(chain: Sequence[LayerRef]) -> bool:
    """Whether a chain's deltas cost more than its full layer, counting all bytes and objects.

    Once versions are pruned, compacting just then bounds the store, and keeps all rewriting linear.
    """
    full, *deltas = (ref.bytes + ref.objects * _REQUEST_BYTES for ref in chain)
    return sum(deltas) > full


def compact_version(
    history: History,
    record: Record,
    progress: Progress | None = None,
    spread: Spread | None = None,
    *,
    codec: Codec | None = None,
    chunk_bytes: int | None = None,
    even_if_compact: bool = False,
) -> None:
    """Only the last step changes what readers see, so a kill at any instant is harmless.

    `codec` and `chunk_bytes` default to those that the version was written with.
    """
    history.check_identity()  # We would drop whatever a later format has added.
    history.check_not_being_copied_to()
    erasures, snapshot = history.erasures(), Snapshot.open(history, record)
    if snapshot.is_compact and not even_if_compact:
        return
    own, started = snapshot.encoding, time.perf_counter()
    encoding = Encoding(codec or own.codec, chunk_bytes or own.chunk_bytes)
    path = new_layer_path(record.number, compacted=True)
    draft = draft_of_copy(snapshot, path, encoding, history.identity.format)
    try:
        with Transaction(history.folder, draft) as transaction:
            copy_version(snapshot, transaction.writer, progress, spread)
            size = transaction.commit_for(
                record, numbered(FULL, record.number), lambda: history.erasures() == erasures
            ).bytes
        seconds = time.perf_counter() - started
        log.info("Compacted version %d: %d bytes in %.3f s.", record.number, size, seconds)
    except (OutdatedError, StorageError):
        if history.erasures() != erasures:
            again = partial(compact_version, history, record, progress, spread)
            return again(codec=codec, chunk_bytes=chunk_bytes, even_if_compact=even_if_compact)
        # A prune sweeps an unfinished layer once another compaction has won, or nobody needs it.
        if history.compacted(record) is None:
            history.check_kept(record)
            raise
