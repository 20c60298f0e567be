"""Copies one version into a full layer, a window of rows at a time, here or on a cluster.

Compactions, rollbacks, forks, the Zarr export and the import of such an export all do this.
"""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial

import numpy as np

from deltastore.errors import DeltaStoreError
from deltastore.storage import Array, Encoding, Folder, in_order, numpy_dtype
from deltastore.store.format import Record
from deltastore.store.progress import Progress
from deltastore.store.read import RowRequest, Snapshot
from deltastore.store.selection import Selection
from deltastore.store.write.committer import Committer
from deltastore.store.write.draft import Draft, PartPlan
from deltastore.store.write.layer_writer import LayerWriter, Share
from deltastore.store.write.pack_layout import PackLayout
from deltastore.store.write.transaction import Transaction

WINDOW_BYTES = 48 << 20
_TASKS_AHEAD = 128


@dataclass(frozen=True)
class _Window:
    """Rows of one table that fill whole chunks of the new layer, and follow `after` others."""

    plan: PartPlan
    ids: Selection
    after: int


def draft_of_copy(snapshot: Snapshot, path: str, encoding: Encoding, format: int) -> Draft:
    return Draft.of_full_layer(path, format, encoding, snapshot.tables, snapshot.ranks)


def copy_version(
    snapshot: Snapshot,
    writer: LayerWriter,
    progress: Progress | None,
    executor: Executor | None = None,
) -> None:
    """Writes all of a version, with one array per table and column. Use `draft_of_copy`."""
    windows = _windows(snapshot, writer.draft, whole_objects=executor is not None)
    if executor is None:
        finished = _write_here(snapshot, windows, writer)
    else:
        task = partial(_write_window, snapshot, writer.folder.rewriting(), writer.draft)
        finished = _write_both_ways(snapshot, executor, task, windows, writer)
    tables, done = snapshot.tables, 0
    total = sum(snapshot.most_rows(name) * table.row_bytes for name, table in tables.items())
    with contextlib.closing(finished):
        for window in finished:
            done += len(window.ids) * window.plan.schema.row_bytes
            if progress:
                progress(done, total)
    copy_dense(snapshot, writer)


def commit_copy(
    snapshot: Snapshot,
    committer: Committer,
    progress: Progress | None,
    *,
    step: int | None = None,
    restored_from: int | None = None,
) -> Record:
    """Commits a full version that equals the snapshot, to its own store or to another."""
    path, record = committer.next_layer_path(), snapshot.record
    draft = draft_of_copy(snapshot, path, snapshot.encoding, committer.format)
    with Transaction(committer.history.folder, draft) as transaction:
        copy_version(snapshot, transaction.writer, progress)
        step = record.step if step is None else step
        return transaction.commit(
            committer, step=step, extra=record.extra, restored_from=restored_from
        )


def copy_dense(snapshot: Snapshot, writer: LayerWriter) -> None:
    for rank in snapshot.layers[-1].pack_ranks:
        _copy_pack(snapshot, rank, writer)
    writer.varying += snapshot.varying


def _copy_pack(snapshot: Snapshot, rank: int, writer: LayerWriter) -> None:
    """With the arrays that it has inherited."""
    layout = PackLayout()
    for key, entry in snapshot.retrying(lambda: snapshot.pack(rank)).entries.items():
        layout.add(key, entry.value, [array.type for array in entry.arrays])

    def read(start: int, stop: int) -> Array:
        # The snapshot may move to another chain meanwhile, whose last layer has the same entries.
        return snapshot.retrying(lambda: layout.read(start, stop, snapshot.pack(rank).streaming()))

    writer.add_pack(rank, layout, read)


def _write_here(
    snapshot: Snapshot, windows: Iterator[_Window], writer: LayerWriter
) -> Generator[_Window, None, None]:
    # One buffer is being written while the other is being filled.
    buffers = [np.empty(0, np.uint8), np.empty(0, np.uint8)]
    for turn, window in enumerate(windows):
        buffers[turn % 2], columns = _lay_out(buffers[turn % 2], window)
        snapshot.fill([RowRequest(window.plan.table, window.ids, columns)])
        writer.drain()
        writer.append(window.plan, window.ids, columns)
        yield window


def _write_both_ways(
    snapshot: Snapshot,
    executor: Executor,
    task: Callable[[_Window], Share],
    windows: Iterator[_Window],
    writer: LayerWriter,
) -> Generator[_Window, None, None]:
    """Tables that share a bundle are written here, and the others by the executor."""
    for bundled, some in itertools.groupby(windows, lambda w: writer.draft.bundles(w.plan.size)):
        if bundled:
            yield from _write_here(snapshot, some, writer)
        else:
            yield from _write_elsewhere(executor, task, some, writer)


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


def _write_window(snapshot: Snapshot, folder: Folder, draft: Draft, window: _Window) -> Share:
    """One task of an executor. It may run twice, and in another process."""
    _, columns = _lay_out(np.empty(0, np.uint8), window)
    snapshot.fill([RowRequest(window.plan.table, window.ids, columns)])
    with contextlib.closing(LayerWriter(folder, draft)) as writer:
        writer.append(window.plan, window.ids, columns, after=window.after)
        return writer.finish_fragment()


def _windows(snapshot: Snapshot, draft: Draft, *, whole_objects: bool) -> Iterator[_Window]:
    """With `whole_objects`, no two windows have chunks for the same object of an array."""
    for table, schema in snapshot.tables.items():
        plan = draft.plan_part(table, snapshot.most_rows(table))
        key_bytes = 16 if schema.keyed else 0  # For holding and sorting a row's id.
        chunk_bytes = plan.chunk_rows * max(1, schema.row_bytes + key_bytes)
        together = (whole_objects and plan.part.chunks_per_object) or 1
        size = max(1, WINDOW_BYTES // (together * chunk_bytes)) * together * plan.chunk_rows
        for index, ids in enumerate(snapshot.batches(table, size)):
            if index == 0 and len(ids) < size:  # The exact size is known, so padding can go.
                plan = draft.plan_part(table, len(ids))
            yield _Window(plan, ids, index * size)


def _lay_out(buffer: Array, window: _Window) -> tuple[Array, dict[str, Array]]:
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
