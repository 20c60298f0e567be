"""Keeps the newest version quick to restore, by merging the layers before its own.

A merged layer is only a shortcut. The layers that it stands for stay, no prune relies on it, and
it may be deleted at any time.
"""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

from deltastore.storage import TEMPORARY, Spread
from deltastore.store.format import FORMAT, MERGED, LayerRef, Merge, Record, number_of_layer
from deltastore.store.read import MOST_LAYERS, History, Layer, Snapshot, Tail
from deltastore.store.results import Progress
from deltastore.store.write import Draft, Transaction, copy_tables, merge_dense

log = logging.getLogger("deltastore")

# Times are given as the bytes of a full layer that a restore reads meanwhile.
_PER_RESTORE = 7 << 20
_PER_TABLE = 600 << 10
_PER_LAYER = 512 << 10
_PER_PART = 192 << 10
_SMALL_PART_BYTES, _PER_SMALL_BYTE = 64 << 10, 5  # One thread decodes those.
_PER_DELTA_BYTE = 2  # Its rows are scattered.
_ALLOWED = 0.6  # What the deltas may add to a restore. The rest, up to 1, is for the model's error.
_TIER_RATIO = 2


@dataclass(frozen=True)
class Weight:
    """What one layer adds to a restore: `rows` for its bytes, and `overhead` for opening it."""

    rows: int
    overhead: int

    @staticmethod
    def of(layer: Layer, *, is_first: bool) -> "Weight":
        ref, manifest = layer.ref, layer.manifest
        entries = manifest.tables.values()
        if is_first:
            whole = sum((entry.schema.rows or 0) * entry.schema.row_bytes for entry in entries)
            return Weight(max(whole, ref.bytes), _PER_RESTORE + _PER_TABLE * len(entries))
        # A table that it holds whole is read from here, in place of the first layer.
        whole = sum((e.schema.rows or 0) * e.schema.row_bytes for e in entries if e.whole)
        scattered = max(0, ref.bytes - ref.dense_bytes - whole)
        # Ranks read their shares side by side, so a table's parts count as one.
        tables = {at for index in manifest.indexes for at, _, _ in index.ranges}
        parts = len(tables) + sum(bool(entry.parts) for entry in entries)
        small = _PER_SMALL_BYTE * min(scattered, parts * _SMALL_PART_BYTES)
        return Weight(_PER_DELTA_BYTE * scattered, _PER_LAYER + _PER_PART * parts + small)

    @property
    def total(self) -> int:
        return self.rows + self.overhead


def start_of_merge(chain: Sequence[Weight]) -> int | None:
    """The position of the first layer to merge with all later ones but the last, if one is due.

    Each merge leaves a layer that is much smaller than the one before it. So sizes fall in tiers,
    and a byte is rewritten about once for each tier.
    """
    allowed, (_, *deltas) = _ALLOWED * chain[0].total, chain
    if len(deltas) < 2 or (len(chain) <= MOST_LAYERS and _total(deltas) <= allowed):
        return None
    for start in range(len(chain) - 3, 0, -1):
        left, merged = chain[1:start], chain[start:-1]
        rows = sum(each.rows for each in merged)
        if left and left[-1].rows <= _TIER_RATIO * rows:
            continue
        largest = max(each.rows for each in chain[1:-1])  # No merge of deltas gets below that.
        after = _total(left) + rows + max(each.overhead for each in merged) + chain[-1].total
        if (after <= allowed or not left) and largest <= allowed / 2:
            return start
    # The first layer is rewritten only for deltas that have grown, and not for their number.
    return 0 if sum(each.rows for each in deltas[:-1]) > allowed / 4 else None


def _total(layers: Sequence[Weight]) -> int:
    return sum(each.total for each in layers)


def merge_layers(
    history: History,
    record: Record,
    chain: Sequence[LayerRef],
    start: int,
    progress: Progress | None = None,
    spread: Spread | None = None,
) -> None:
    """Merges `chain[start:-1]`. A kill at any instant leaves only debris."""
    history.check_identity()  # We would drop whatever a later format has added.
    history.check_not_being_copied_to()
    erasures = history.erasures()
    started, snapshot = time.perf_counter(), Snapshot.of_chain(history.folder, record, chain)
    tail, inner = Tail(history, snapshot, start), chain[start].merge
    first = 0 if start == 0 else inner.first if inner else snapshot.layers[start].number
    merge, whole = Merge(record.number - 1, first), frozenset(filter(tail.holds_whole, tail.tables))
    path, encoding = merge.new_layer_path(), snapshot.encoding
    draft = Draft(path, FORMAT, encoding, tail.tables, whole, start == 0, snapshot.ranks)
    with Transaction(history.folder, draft) as transaction:
        copy_tables(tail, transaction.writer, progress, spread)
        for table in tail.tables.keys() - whole:
            transaction.writer.delete(table, tail.deleted(table))
        merge_dense(snapshot, merge, transaction.writer)
        size = transaction.commit_for(
            record, merge.marker_path, lambda: history.erasures() == erasures
        ).bytes
    log.info(
        "Merged %d layers before version %d: %d bytes in %.3f s.",
        *(len(tail.layers), record.number, size, time.perf_counter() - started),
    )


def stale_merges(history: History, *, unfinished_too: bool = False) -> list[str]:
    """The paths in MERGED that the newest version has no use for, markers first.

    A layer with no marker may be one that someone is still writing. It counts if it would be of no
    use once it is finished, or with `unfinished_too`.
    """
    names = history.folder.names(MERGED)  # First, so that none is newer than what follows.
    newest = history.newest() if names else None
    if newest is None:
        return []
    chain = history.chain(newest)
    used = {ref.merge: ref for ref in chain if ref.merge}
    marked = {Merge.named(name) for name in names if name.endswith(".json")}
    starts = {ref.merge.first if ref.merge else number_of_layer(ref.name) for ref in chain[1:]}
    stale = []
    for name in sorted(names, key=lambda name: not name.endswith(".json")):
        merge, path = Merge.named(name), f"{MERGED}/{name}"
        if merge is None:
            is_stale = unfinished_too and name.startswith(TEMPORARY)
        elif merge in used:
            is_stale = path not in (merge.marker_path, used[merge].path)
        else:
            would_fit = merge.last + 1 in starts and merge.first in {0, *starts}
            is_stale = merge in marked or unfinished_too or not would_fit
        if is_stale:
            stale.append(path)
    return stale
