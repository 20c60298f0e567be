"""Copies one version into a full layer, a window of rows at a time, here or on a cluster.

Compactions, rollbacks, forks, the Zarr export and the import of such an export all do this.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from functools import partial

from deltastore.errors import DeltaStoreError
from deltastore.storage import Array, Encoding, Folder, in_order
from deltastore.store.format import Record
from deltastore.store.read import RowRequest, Snapshot
from deltastore.store.results import Progress
from deltastore.store.selection import Selection
from deltastore.store.write.committer import Committer
from deltastore.store.write.draft import Draft, PartPlan
from deltastore.store.write.layer_writer import LayerWriter, Share
from deltastore.store.write.pack_layout import PackLayout
from deltastore.store.write.transaction import Transaction
from deltastore.store.write.windows import RowBuffer, TableWriter, window_rows

_TASKS_AHEAD = 128

_Table = tuple[PartPlan, Iterable[Selection]]
"""A table's one part, and its ids in windows."""


def draft_of_copy(snapshot: Snapshot, path: str, encoding: Encoding, format: int) -> Draft:
    return Draft.of_full_layer(path, format, encoding, snapshot.tables, snapshot.ranks)


def copy_version(
    snapshot: Snapshot,
    writer: LayerWriter,
    progress: Progress | None,
    executor: Executor | None = None,
) -> None:
    """Writes all of a version, with one array per table and column. Use `draft_of_copy`."""
    total = sum(snapshot.most_rows(name) * each.row_bytes for name, each in snapshot.tables.items())
    out, draft = TableWriter(writer, progress, total), writer.draft
    tables = (_plan_table(snapshot, draft, name, executor is not None) for name in snapshot.tables)
    # Tables that share a bundle cannot be handed to different workers.
    for bundled, some in itertools.groupby(tables, lambda table: draft.bundles(table[0].size)):
        if executor is None or bundled:
            for plan, windows in some:
                out.write_part(plan, windows, partial(_read_window, snapshot, plan))
        else:
            _write_on_executor(snapshot, some, out, executor)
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
    draft = dataclasses.replace(draft, restored_from=restored_from)
    with Transaction(committer.history.folder, draft) as transaction:
        copy_version(snapshot, transaction.writer, progress)
        step = record.step if step is None else step
        return transaction.commit(committer, step=step, extra=record.extra)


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


def _plan_table(snapshot: Snapshot, draft: Draft, table: str, whole_objects: bool) -> _Table:
    """With `whole_objects`, no two windows have chunks for the same object of an array."""
    plan = draft.plan_part(table, snapshot.most_rows(table))
    key_bytes = 16 if plan.schema.keyed else 0  # For holding and sorting a row's id.
    together = (whole_objects and plan.part.chunks_per_object) or 1
    size = window_rows(together * plan.chunk_rows, plan.schema.row_bytes + key_bytes)
    windows = snapshot.batches(table, size)
    first = list(itertools.islice(windows, 1))
    if first and len(first[0]) < size:  # The exact size is known, so padding can go.
        plan = draft.plan_part(table, len(first[0]))
    return plan, itertools.chain(first, windows)


def _read_window(
    snapshot: Snapshot, plan: PartPlan, ids: Selection, buffer: RowBuffer
) -> dict[str, Array]:
    columns = buffer.window(plan.schema.columns, len(ids))
    snapshot.fill([RowRequest(plan.table, ids, columns)])
    return columns


def _write_on_executor(
    snapshot: Snapshot, tables: Iterable[_Table], out: TableWriter, executor: Executor
) -> None:
    def windows() -> Iterator[tuple[PartPlan, Selection, int]]:
        for plan, all_ids in tables:
            after = 0
            for ids in all_ids:
                yield plan, ids, after
                after += len(ids)

    sent, received = itertools.tee(windows())
    tasks = ((plan.unwritten(), ids, after) for plan, ids, after in sent)
    run = partial(_run_task, snapshot, out.writer.folder.rewriting(), out.writer.draft)
    with contextlib.closing(in_order(executor, run, tasks, _TASKS_AHEAD)) as fragments:
        for plan, ids, _ in received:
            try:
                out.writer.adopt(plan, next(fragments))
            except DeltaStoreError:
                raise
            except Exception as error:
                raise DeltaStoreError(
                    f"A compaction task failed ({type(error).__name__}: {error}). Check that every "
                    "worker has deltastore and can reach the store, and run it again."
                ) from error
            out.report(plan, ids)


def _run_task(
    snapshot: Snapshot, folder: Folder, draft: Draft, task: tuple[PartPlan, Selection, int]
) -> Share:
    """Writes one window. It may run twice, and in another process."""
    plan, ids, after = task
    with contextlib.closing(LayerWriter(folder, draft)) as writer:
        read = partial(_read_window, snapshot, plan)
        TableWriter(writer).write_part(plan.unwritten(), [ids], read, after=after)
        return writer.finish_fragment()
