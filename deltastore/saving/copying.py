"""Copies a save's rows and dense state out of the model, within the staging budget."""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor

from deltastore.devices import Download, HeldDownload, Values, dtype_name, to_numpy
from deltastore.saving.dense_changes import EntryToSave
from deltastore.saving.finiteness import Finiteness, check_narrowing
from deltastore.saving.selection import ChangedRows
from deltastore.saving.staging import Staging
from deltastore.storage import Array, Ids, numpy_dtype
from deltastore.store import Selection, in_batches, shift
from deltastore.store.format import WEIGHT, Column, encode_as
from deltastore.store.write import (
    LayerWriter,
    RowBuffer,
    RowValues,
    TableWriter,
    aligned,
    window_rows,
)
from deltastore.tables import stored_span

_Batch = Mapping[str, Array]


@dataclass(frozen=True)
class Copy:
    """What is left to write. If it `borrows_model`, the dense state is still the model's memory.

    The arrays lack what came from a device until `download` has delivered it.
    """

    changes: list[ChangedRows]
    dense: dict[str, EntryToSave]
    borrows_model: bool
    download: HeldDownload


def copy_for_save(
    changes: Sequence[ChangedRows],
    dense: Mapping[str, EntryToSave],
    staging: Staging,
    writer: LayerWriter,
    finiteness: Finiteness,
) -> Copy:
    """Copies all if it fits the budget. Otherwise the rows are written now, while the caller waits.

    Copying only some would hardly shorten the wait: filling fresh memory is nearly as slow.
    """
    dense_size = sum(aligned(size) for entry in dense.values() for size in entry.sizes)
    left, download = [change for change in changes if change.batches is None], HeldDownload()
    on_device = any(change.shard.device.type != "cpu" for change in left) or any(
        isinstance(array, Tensor) for entry in dense.values() for array in entry.arrays
    )
    # Torch never gives pinned memory back, and a full save's buffer is needed only once.
    pinned = on_device and not writer.draft.full
    if not staging.has_room(dense_size + sum(change.size for change in left), pinned=pinned):
        changes = [change._replace(batches=None) for change in changes]  # Theirs is the old buffer.
        rows_size = sum(change.size for change in changes)
        if not staging.fits(dense_size + rows_size):
            budget = staging.budget
            staging.release()
            write_rows(changes, writer, finiteness, budget=budget)
            writer.drain()
            changes, rows_size = [], 0
        if not staging.fits(dense_size):
            borrowed = {key: entry.copied(borrow) for key, entry in dense.items()}
            return Copy([], borrowed, borrows_model=True, download=download)
        staging.reserve(dense_size + rows_size, pinned=pinned)
    copied = []
    try:
        for change in changes:
            if change.batches is None:
                values = staging.rows(change.columns, len(change.ids))
                change.shard.start_read(change.ids, values, download)
                change = change._replace(batches=[values])
            copied.append(change)
        stage = partial(_stage, staging, download)
        copies = {key: entry.copied(stage) for key, entry in dense.items()}
    finally:  # Training may go on to write from any stream, as TorchRec's pipelines do.
        download.wait()
    return Copy(copied, copies, borrows_model=False, download=download)


def write_rows(
    changes: Sequence[ChangedRows], writer: LayerWriter, finiteness: Finiteness, budget: int = 0
) -> None:
    """Rows that are not copied yet come from the model, within a `budget` of memory."""
    out, draft = TableWriter(writer), writer.draft
    # The largest first, so that no encoding thread is left with a long tail.
    for change in sorted(changes, key=lambda change: -change.size):
        region, stored = change.shard.region, change.shard.as_stored(change.columns)
        in_table = draft.tables[region.table].columns
        spans = {name: stored_span(region, own, in_table[name]) for name, own in stored.items()}
        plan = draft.plan_part(region.table, len(change.ids), group=region.group, spans=spans)
        ids = shift(change.ids, region.rows.start)
        read = partial(_block_source, change, stored, finiteness)
        if change.batches is not None:
            writer.append(plan, ids, read(ids, RowBuffer()))
        else:
            row_bytes = sum(column.row_bytes for column in change.columns.values())
            size = window_rows(plan.chunk_rows, row_bytes, budget // 2)
            in_place = change.shard.view(change.ids) is not None
            out.write_part(plan, [ids] if in_place else in_batches(ids, size), read)


def _block_source(
    change: ChangedRows,
    stored: Mapping[str, Column],
    finiteness: Finiteness,
    ids: Selection,
    buffer: RowBuffer,
) -> RowValues:
    """Reads the rows, unless they are copied already. `ids` are those of the whole table.

    The result gives one block to the thread that encodes it, and takes its new fingerprints.
    """
    region, batches = change.shard.region, change.batches
    local = shift(ids, -region.rows.start)
    live = change.shard.view(local) if batches is None else None
    if live is not None:
        batches = [live]
    elif batches is None:
        batches = [buffer.window(change.columns, len(ids))]
        change.shard.read(local, batches[0])
    edges = [0, *itertools.accumulate(len(next(iter(batch.values()))) for batch in batches)]

    def read_block(rows: slice) -> _Batch:
        # A fingerprint must be of the very bytes that are written, which the model's may not stay.
        values = _rows_of(batches, edges, rows, copy=live is not None)
        change.tracker.note(local[rows], values)
        exact, values = values, {name: encode_as(values[name], c) for name, c in stored.items()}
        if stored[WEIGHT] != change.columns[WEIGHT]:
            check_narrowing(region.table, ids[rows], exact[WEIGHT], values[WEIGHT], stored[WEIGHT])
        finiteness.note_rows(region, ids[rows], values)
        return values

    return read_block


def _rows_of(batches: Sequence[_Batch], edges: Sequence[int], rows: slice, copy: bool) -> _Batch:
    """`edges` are where the batches start, and where the last ends."""
    stop = min(rows.stop, edges[-1])
    touched = range(bisect.bisect_right(edges, rows.start) - 1, bisect.bisect_left(edges, stop))
    cuts = [
        (batches[at], slice(max(0, rows.start - edges[at]), stop - edges[at])) for at in touched
    ]
    if len(cuts) == 1 and not copy:
        ((batch, cut),) = cuts
        return {name: column[cut] for name, column in batch.items()}
    return {name: np.concatenate([batch[name][cut] for batch, cut in cuts]) for name in batches[0]}


def borrow(values: Values, ids: Ids | None) -> Array:
    if ids is None:
        return to_numpy(values)
    out, download = np.empty((len(ids), values.shape[1]), np.uint8), Download()
    download.add_rows(values, ids, out)
    download.wait()
    return out


def _stage(staging: Staging, download: Download, values: Values, ids: Ids | None) -> Array:
    shape = tuple(values.shape) if ids is None else (len(ids), *values.shape[1:])
    out = staging.array(numpy_dtype(dtype_name(values)), shape)
    if out.size:
        rows, target = (values, out) if out.ndim else (values[None], out[None])
        download.add_rows(rows, range(len(rows)) if ids is None else ids, target)
    return out
