"""Copies a save's rows and dense state out of the model, within the staging budget."""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from deltastore.devices import Download, HeldDownload, Values, dtype_name, to_numpy
from deltastore.saving.dense_changes import EntryToSave
from deltastore.saving.finite import check_rows_are_finite
from deltastore.saving.selection import ChangedRows
from deltastore.saving.staging import Staging, aligned, staged_size
from deltastore.storage import Array, Ids, numpy_dtype
from deltastore.store import Selection, shift
from deltastore.store.format import Column, encode_as
from deltastore.store.write import LayerWriter
from deltastore.tables import Shard, stored_span
from deltastore.trackers import Tracker

_WINDOW_BYTES = 128 << 20

_Batch = Mapping[str, Array]


class PartToSave(NamedTuple):
    """Rows of one shard that a save must write. `ids` are local to the shard.

    `columns` are the shard's. `batches` has the rows, once they are copied.
    """

    shard: Shard
    tracker: Tracker
    ids: Selection
    columns: dict[str, Column]
    batches: Sequence[_Batch] | None

    @staticmethod
    def of(change: ChangedRows, ids: Selection, columns: dict[str, Column]) -> "PartToSave":
        """`ids` are those chosen of the changed rows."""
        shard, batches = change.shard, change.gathered if ids is change.ids else None
        if len(ids) == len(shard.region.rows):
            ids = shard.existing() if shard.region.keyed else range(len(ids))
        return PartToSave(shard, change.tracker, ids, columns, batches)

    @property
    def size(self) -> int:
        return staged_size(self.columns, len(self.ids))

    @property
    def on_device(self) -> bool:
        return self.shard.device.type != "cpu"


class RowWriter:
    """Hands one part's rows to the layer's writer, a block at a time."""

    def __init__(self, part: PartToSave, writer: LayerWriter, *, check_finite: bool) -> None:
        region, draft = part.shard.region, writer.draft
        self._stored = part.shard.as_stored(part.columns)
        whole = draft.tables[region.table].columns
        spans = {name: stored_span(region, own, whole[name]) for name, own in self._stored.items()}
        self.plan = draft.plan_part(region.table, len(part.ids), group=region.group, spans=spans)
        self._part, self._writer, self._check_finite = part, writer, check_finite

    def write(self, ids: Selection, batches: Sequence[_Batch], *, live: bool = False) -> None:
        """`live` batches are the model's own memory."""
        region = self._part.shard.region
        sizes = (len(next(iter(batch.values()))) for batch in batches)
        edges = [0, *itertools.accumulate(sizes)]

        def read(rows: slice) -> _Batch:
            values = _rows_of(batches, edges, rows, copy=live)
            self._part.tracker.note(ids[rows], values)
            values = {name: encode_as(values[name], c) for name, c in self._stored.items()}
            if self._check_finite:
                check_rows_are_finite(region.table, shift(ids[rows], region.rows.start), values)
            return values

        self._writer.append_from(self.plan, shift(ids, region.rows.start), read)


@dataclass(frozen=True)
class Copy:
    """What is left to write. If it `borrows_model`, the dense state is still the model's memory.

    The arrays lack what came from a device until `download` has delivered it.
    """

    parts: list[PartToSave]
    dense: dict[str, EntryToSave]
    borrows_model: bool
    download: HeldDownload


def copy_for_save(
    parts: Sequence[PartToSave],
    dense: Mapping[str, EntryToSave],
    staging: Staging,
    writer: LayerWriter,
    *,
    check_finite: bool,
) -> Copy:
    """Copies all if it fits the budget. Otherwise the rows are written now, while the caller waits.

    Copying only some would hardly shorten the wait: filling fresh memory is nearly as slow.
    """
    dense_size = sum(aligned(size) for entry in dense.values() for size in entry.sizes)
    left, download = [part for part in parts if part.batches is None], HeldDownload()
    on_device = any(part.on_device for part in left) or any(
        isinstance(array, Tensor) for entry in dense.values() for array in entry.arrays
    )
    # Torch never gives pinned memory back, and a full save's buffer is needed only once.
    pinned = on_device and not writer.draft.full
    if not staging.has_room(dense_size + sum(part.size for part in left), pinned=pinned):
        parts = [part._replace(batches=None) for part in parts]  # Theirs is the old buffer.
        rows_size = sum(part.size for part in parts)
        if not staging.fits(dense_size + rows_size):
            for part in parts:
                _write_now(part, staging, writer, check_finite)
            writer.drain()
            staging.release()  # A window may be larger than the budget.
            parts, rows_size = [], 0
        if not staging.fits(dense_size):
            borrowed = {key: entry.copied(borrow) for key, entry in dense.items()}
            return Copy([], borrowed, borrows_model=True, download=download)
        staging.reserve(dense_size + rows_size, pinned=pinned)

    copied = []
    try:
        for part in parts:
            if part.batches is None:
                values = staging.rows(part.columns, len(part.ids))
                part.shard.start_read(part.ids, values, download)
                part = part._replace(batches=[values])
            copied.append(part)
        stage = partial(_stage, staging, download)
        copies = {key: entry.copied(stage) for key, entry in dense.items()}
    finally:  # Training may go on to write from any stream, as TorchRec's pipelines do.
        download.wait()
    return Copy(copied, copies, borrows_model=False, download=download)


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


def _write_now(part: PartToSave, staging: Staging, writer: LayerWriter, check_finite: bool) -> None:
    """Straight from the model's memory where that is possible, and else a window at a time."""
    rows, live = RowWriter(part, writer, check_finite=check_finite), part.shard.view(part.ids)
    if live is not None:
        rows.write(part.ids, [live], live=True)
        return
    chunk_size = staged_size(part.columns, rows.plan.chunk_rows)
    chunks = max(1, min(staging.budget, _WINDOW_BYTES) // chunk_size)
    step = chunks * rows.plan.chunk_rows
    for start in range(0, len(part.ids), step):
        writer.drain()  # The buffer is about to be used again.
        staging.reserve(chunks * chunk_size, pinned=part.on_device)
        ids = part.ids[start : start + step]
        values = staging.rows(part.columns, len(ids))
        part.shard.read(ids, values)
        rows.write(ids, [values])
