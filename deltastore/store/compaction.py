"""Merges a version's chain of layers into one full layer."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from deltastore.errors import DeltaStoreError
from deltastore.storage.arrays import Encoding
from deltastore.storage.dtypes import Array, numpy_dtype
from deltastore.storage.folder import Folder
from deltastore.store.dense import PackReader
from deltastore.store.history import FULL, History, numbered
from deltastore.store.layer import build_manifest, new_layer_path, seal_layer
from deltastore.store.layer_writer import LayerWriter, PartPlan, plan_part
from deltastore.store.records import Compacted, LayerRef, Record, seal
from deltastore.store.selection import Selection
from deltastore.store.snapshot import Snapshot, Target

Progress = Callable[[int, int], None]
"""Called with the bytes done so far, and an estimate of all of them."""

WINDOW_BYTES = 96 << 20


@dataclass(frozen=True)
class _Window:
    """Consecutive rows of one table, which fill whole chunks of the new layer."""

    plan: PartPlan
    ids: Selection
    after: int


def compact(
    history: History, record: Record, encoding: Encoding, progress: Progress | None = None
) -> LayerRef | None:
    """Returns the new layer, or None if the version already has a compacted one.

    Only the last step changes what readers see, so a kill at any instant is harmless.
    """
    folder = history.folder
    snapshot = Snapshot.open(history, record)
    if _is_compact(snapshot):
        return None
    path = new_layer_path(record.number, compacted=True)
    try:
        layer = write_whole(snapshot, folder, path, encoding, progress)
    except BaseException:
        with contextlib.suppress(DeltaStoreError):
            folder.remove(path)
        raise
    if folder.create(
        numbered(FULL, record.number), seal(Compacted(record.store, record.id, layer))
    ):
        return layer
    folder.remove(path)
    return None


def write_whole(
    snapshot: Snapshot, folder: Folder, path: str, encoding: Encoding, progress: Progress | None
) -> LayerRef:
    """Writes a version as a full layer with one plain array per table and column."""
    total = sum(_most_rows(snapshot, name) * t.row_bytes for name, t in snapshot.tables.items())
    done = 0
    last = snapshot.layers[-1]
    with LayerWriter(folder, path, encoding) as writer:
        # One buffer is being written while the other is being filled.
        buffers = [np.empty(0, np.uint8), np.empty(0, np.uint8)]
        for turn, window in enumerate(_windows(snapshot, encoding)):
            buffers[turn % 2], columns = _carve(buffers[turn % 2], window)
            snapshot.fill([Target(window.plan.table, window.ids, columns)])
            writer.drain()
            writer.append(window.plan, window.ids, columns)
            done += len(window.ids) * window.plan.schema.row_bytes
            if progress:
                progress(done, total)
        for pack in last.manifest.packs:
            reader = PackReader(last, pack)
            writer.add_pack(pack.rank, pack.size, reader.header, reader.read)
        shares = [writer.finish()]
    tables = snapshot.tables
    manifest = build_manifest(
        encoding.codec, tables, tables, shares, last.manifest.ranks, last.manifest.varying
    )
    return seal_layer(folder, path, manifest, shares)


def _is_compact(snapshot: Snapshot) -> bool:
    entries = snapshot.layers[0].manifest.tables.values()
    return len(snapshot.layers) == 1 and not any(p.group for e in entries for p in e.parts)


def _most_rows(snapshot: Snapshot, table: str) -> int:
    if (rows := snapshot.schema(table).rows) is not None:
        return rows
    return sum(layer.manifest.tables[table].rows for layer in snapshot.layers_of(table))


def _windows(snapshot: Snapshot, encoding: Encoding) -> Iterator[_Window]:
    for table, schema in snapshot.tables.items():
        plan = plan_part(encoding, table, schema, _most_rows(snapshot, table), ids=schema.keyed)
        step = plan.part.chunk_rows
        size = max(1, WINDOW_BYTES // (step * (schema.row_bytes + 16 * schema.keyed or 1))) * step
        for index, ids in enumerate(snapshot.batches(table, size)):
            if not index and len(ids) < size:  # The exact size is known, so padding can go.
                plan = plan_part(encoding, table, schema, len(ids), ids=schema.keyed)
            yield _Window(plan, ids, index * size)


def _carve(buffer: Array, window: _Window) -> tuple[Array, dict[str, Array]]:
    """Lays a window's columns out in `buffer`, or in a larger one. Fresh pages are slow."""
    rows, schema = len(window.ids), window.plan.schema
    needed = rows * schema.row_bytes + 64 * len(schema.columns)
    if len(buffer) < needed:
        buffer = np.empty(max(needed, WINDOW_BYTES + 4096), np.uint8)
    columns, at = {}, 0
    for name, column in schema.columns.items():
        size = rows * column.row_bytes
        values = buffer[at : at + size].view(numpy_dtype(column.dtype))
        columns[name] = values.reshape(rows, *column.shape)
        at += size + -size % 64
    return buffer, columns
