"""Streams one version into a full layer, a window of rows at a time, here or on a cluster."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial

import numpy as np

from deltastore.errors import DeltaStoreError
from deltastore.storage.arrays import Encoding
from deltastore.storage.dtypes import Array, numpy_dtype
from deltastore.storage.folder import Folder
from deltastore.storage.parallel import in_order
from deltastore.store.format.records import LayerRef
from deltastore.store.progress import Progress
from deltastore.store.read.blocks import Target
from deltastore.store.read.layer import build_manifest, seal_layer
from deltastore.store.read.pack import PackReader
from deltastore.store.read.snapshot import Snapshot
from deltastore.store.selection import Selection
from deltastore.store.write.layer_writer import LayerWriter, PartPlan, Share, plan_part

WINDOW_BYTES = 48 << 20
_TASKS_AHEAD = 128


@dataclass(frozen=True)
class _Window:
    """Consecutive rows of one table, which fill whole chunks of the new layer."""

    plan: PartPlan
    ids: Selection
    after: int


def write_whole(
    snapshot: Snapshot,
    folder: Folder,
    path: str,
    encoding: Encoding,
    progress: Progress | None,
    executor: Executor | None = None,
) -> LayerRef:
    """Writes a version as a full layer with one plain array per table and column."""
    tables, windows = snapshot.tables, _windows(snapshot, encoding)
    total = sum(_most_rows(snapshot, name) * table.row_bytes for name, table in tables.items())
    done = 0
    with LayerWriter(folder, path, encoding) as writer:
        if executor is None:
            finished = _write_here(snapshot, windows, writer)
        else:
            task = partial(_write_window, snapshot, folder.rewriting(), path, encoding)
            finished = _write_elsewhere(executor, task, windows, writer)
        with contextlib.closing(finished):
            for window in finished:
                done += len(window.ids) * window.plan.schema.row_bytes
                if progress:
                    progress(done, total)
        last = snapshot.layers[-1].manifest
        for at in range(len(last.packs)):
            _copy_pack(snapshot, at, writer)
        shares = [writer.finish()]
    manifest = build_manifest(encoding.codec, tables, tables, shares, last.ranks, last.varying)
    return seal_layer(folder, path, manifest, shares)


def _copy_pack(snapshot: Snapshot, at: int, writer: LayerWriter) -> None:
    readers: dict[str, PackReader] = {}

    def reader() -> PackReader:
        layer = snapshot.layers[-1]
        if layer.path not in readers:
            readers[layer.path] = PackReader(layer, layer.manifest.packs[at])
        return readers[layer.path]

    def read(start: int, stop: int) -> Array:
        return snapshot.retrying(lambda: reader().read(start, stop))

    pack = snapshot.layers[-1].manifest.packs[at]
    writer.add_pack(pack.rank, pack.size, snapshot.retrying(reader).header, read)


def _write_here(
    snapshot: Snapshot, windows: Iterator[_Window], writer: LayerWriter
) -> Generator[_Window, None, None]:
    # One buffer is being written while the other is being filled.
    buffers = [np.empty(0, np.uint8), np.empty(0, np.uint8)]
    for turn, window in enumerate(windows):
        buffers[turn % 2], columns = _carve(buffers[turn % 2], window)
        snapshot.fill([Target(window.plan.table, window.ids, columns)])
        writer.drain()
        writer.append(window.plan, window.ids, columns)
        yield window


def _write_elsewhere(
    executor: Executor,
    task: Callable[[_Window], Share],
    windows: Iterator[_Window],
    writer: LayerWriter,
) -> Generator[_Window, None, None]:
    sent, received = itertools.tee(windows)
    with contextlib.closing(in_order(executor, task, sent, _TASKS_AHEAD)) as fragments:
        try:
            for fragment, window in zip(fragments, received, strict=True):
                writer.adopt(window.plan, fragment)
                yield window
        except DeltaStoreError:
            raise
        except Exception as error:
            raise DeltaStoreError(
                f"A compaction task failed ({type(error).__name__}: {error}). Check that every "
                "worker has deltastore and can reach the store, and run it again."
            ) from error


def _write_window(
    snapshot: Snapshot, folder: Folder, path: str, encoding: Encoding, window: _Window
) -> Share:
    _, columns = _carve(np.empty(0, np.uint8), window)
    snapshot.fill([Target(window.plan.table, window.ids, columns)])
    with LayerWriter(folder, path, encoding) as writer:
        writer.append(window.plan, window.ids, columns, after=window.after)
        return writer.finish(fragment=True)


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
