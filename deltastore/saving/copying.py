"""Copies a save's rows and dense state out of the model, within the staging budget."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from deltastore.devices import HeldDownload
from deltastore.saving.staging import Staging, aligned, staged_size
from deltastore.storage import Array, numpy_dtype
from deltastore.store import Selection, shift
from deltastore.store.format import Column, Encoded
from deltastore.store.write import Draft, LayerWriter, PartPlan
from deltastore.tables import Captured, Shard, dtype_name, stored_span, to_numpy, to_torch

_WINDOW_BYTES = 128 << 20


@dataclass(frozen=True)
class PartToSave:
    """Rows of one shard that a save must write. `ids` are local to the shard."""

    shard: Shard
    ids: Selection
    columns: dict[str, Column]
    plan: PartPlan

    @staticmethod
    def of(shard: Shard, ids: Selection, draft: Draft) -> "PartToSave":
        region, columns = shard.region, shard.columns()
        if len(ids) == len(region.rows):
            ids = shard.existing() if region.keyed else range(len(ids))
        stored = draft.tables[region.table].columns
        spans = {name: stored_span(region, columns[name], stored[name]) for name in columns}
        plan = draft.plan_part(region.table, len(ids), group=region.group, spans=spans)
        return PartToSave(shard, ids, columns, plan)

    @property
    def size(self) -> int:
        return staged_size(self.columns, len(self.ids))

    @property
    def on_device(self) -> bool:
        return self.shard.device.type != "cpu"

    def in_table(self, ids: Selection) -> Selection:
        return shift(ids, self.shard.region.rows.start)


@dataclass(frozen=True)
class Copy:
    """What is left to write. If it `borrows_model`, the dense state is still the model's memory.

    The arrays lack what came from a device until `download` has delivered it.
    """

    rows: list[tuple[PartPlan, Selection, dict[str, Array]]]
    dense: dict[str, Encoded]
    borrows_model: bool
    download: HeldDownload


def copy_for_save(
    parts: Sequence[PartToSave],
    dense: Mapping[str, Captured],
    staging: Staging,
    writer: LayerWriter,
) -> Copy:
    """Copies all if it fits the budget. Otherwise the rows are written now, while the caller waits.

    Copying only some would hardly shorten the wait: filling fresh memory is nearly as slow.
    """
    arrays = [array for entry in dense.values() for array in entry.arrays]
    dense_size, download = sum(aligned(array.nbytes) for array in arrays), HeldDownload()
    rows_size = sum(part.size for part in parts)
    if not staging.fits(dense_size + rows_size):
        for part in parts:
            _write_now(part, staging, writer)
        writer.drain()
        parts, rows_size = [], 0
    if not staging.fits(dense_size):
        borrowed = {key: Encoded(e.node, list(map(_on_host, e.arrays))) for key, e in dense.items()}
        return Copy([], borrowed, borrows_model=True, download=download)

    on_device = any(isinstance(a, Tensor) for a in arrays) or any(p.on_device for p in parts)
    # Torch never gives pinned memory back, and a full save's buffer is needed only once.
    staging.reserve(dense_size + rows_size, pinned=on_device and not writer.draft.full)
    rows = []
    try:
        # The largest first, so that no encoding thread is left with a long tail.
        for part in sorted(parts, key=operator.attrgetter("size"), reverse=True):
            values = staging.rows(part.columns, len(part.ids))
            part.shard.start_read(part.ids, values, download)
            rows.append((part.plan, part.in_table(part.ids), values))
        copies = {
            key: Encoded(entry.node, [_stage(array, staging, download) for array in entry.arrays])
            for key, entry in dense.items()
        }
    finally:  # Training may go on to write from any stream, as TorchRec's pipelines do.
        download.wait()
    return Copy(rows, copies, borrows_model=False, download=download)


def _on_host(values: Array | Tensor) -> Array:
    return to_numpy(values) if isinstance(values, Tensor) else values


def _stage(values: Array | Tensor, staging: Staging, download: HeldDownload) -> Array:
    if not isinstance(values, Tensor):
        out = staging.array(values.dtype, values.shape)
        out[...] = values
        return out
    out = staging.array(numpy_dtype(dtype_name(values)), values.shape)
    rows = values if values.ndim else values[None]
    if rows.numel():
        download.add_rows(rows, range(len(rows)), to_torch(out.reshape(rows.shape)))
    return out


def _write_now(part: PartToSave, staging: Staging, writer: LayerWriter) -> None:
    """Straight from the model's memory where that is possible, and else a window at a time."""
    live = part.shard.view(part.ids)
    if live is not None:
        writer.append(part.plan, part.in_table(part.ids), live)
        return
    chunk_size = staged_size(part.columns, part.plan.chunk_rows)
    chunks = max(1, min(staging.budget, _WINDOW_BYTES) // chunk_size)
    step = chunks * part.plan.chunk_rows
    for start in range(0, len(part.ids), step):
        writer.drain()  # The buffer is about to be used again.
        staging.reserve(chunks * chunk_size, pinned=part.on_device)
        ids = part.ids[start : start + step]
        values = staging.rows(part.columns, len(ids))
        part.shard.read(ids, values)
        writer.append(part.plan, part.in_table(ids), values)
