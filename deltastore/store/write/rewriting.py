"""Copies one version into a full layer, a window of rows at a time, here or on a cluster.

Compactions, merges, forks, the Zarr export and the import of such an export all do this.
"""

import contextlib
import dataclasses
import itertools
import secrets
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

from deltastore.storage import Array, Encoding, Folder, Spread, as_bytes
from deltastore.store.format import Merge, Patch, Patched, Record
from deltastore.store.read import RowRequest, Snapshot
from deltastore.store.results import Progress
from deltastore.store.selection import Selection
from deltastore.store.write.committer import Committer
from deltastore.store.write.draft import Draft, PartPlan
from deltastore.store.write.layer_writer import LayerWriter, Share
from deltastore.store.write.pack_layout import PackLayout
from deltastore.store.write.transaction import Transaction
from deltastore.store.write.windows import RowBuffer, TableWriter, window_rows

_Table = tuple[PartPlan, Iterable[Selection]]
"""A table's one part, and its ids in windows."""
_Task = list[tuple[PartPlan, Selection, int]]
"""Windows for one worker, each with the number of its part's rows that come before it."""


def draft_of_copy(snapshot: Snapshot, path: str, encoding: Encoding, format: int) -> Draft:
    return Draft.of_full_layer(path, format, encoding, snapshot.tables, snapshot.ranks)


def copy_version(
    snapshot: Snapshot, writer: LayerWriter, progress: Progress | None, spread: Spread | None = None
) -> None:
    """Writes all of a version, with one array per table and column. Use `draft_of_copy`."""
    copy_tables(snapshot, writer, progress, spread)
    copy_dense(snapshot, writer)


def copy_tables(
    snapshot: Snapshot, writer: LayerWriter, progress: Progress | None, spread: Spread | None
) -> None:
    total = sum(snapshot.most_rows(name) * each.row_bytes for name, each in snapshot.tables.items())
    out, draft = TableWriter(writer, progress, total), writer.draft
    if draft.bundles(total):  # That is too little to hand out.
        spread = None
    tables = (_plan_table(snapshot, draft, name, spread is not None) for name in snapshot.tables)
    if spread is None:
        for plan, windows in tables:
            out.write_part(plan, windows, partial(_read_window, snapshot, plan))
        return
    sent, received = itertools.tee(_tasks(draft, tables))
    tasks = ([(plan.unwritten(), ids, after) for plan, ids, after in task] for task in sent)
    run = partial(_run_task, snapshot, writer.folder, draft)
    with contextlib.closing(spread(run, tasks)) as shares:
        for task, share in zip(received, shares, strict=True):
            if share.bundles:
                writer.include(share)
            else:
                writer.adopt(task[0][0], share)
            for plan, ids, _ in task:
                out.report(plan, ids)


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
        notes = {"not_finite": record.not_finite}
        return transaction.commit(committer, step=step, extra=record.extra, notes=lambda: notes)


def copy_dense(snapshot: Snapshot, writer: LayerWriter) -> None:
    for rank in snapshot.layers[-1].pack_ranks:
        _copy_pack(snapshot, rank, writer)
    writer.varying += snapshot.varying


def _copy_pack(snapshot: Snapshot, rank: int, writer: LayerWriter) -> None:
    """With the arrays that it has inherited."""
    layout = PackLayout()
    for key, entry in snapshot.retrying(lambda: snapshot.pack(rank)).entries.items():
        layout.add(key, entry.value, [array.type for array in entry.arrays])
    writer.add_pack(rank, layout, partial(_read_pack, snapshot, rank, layout, {}))


def merge_dense(snapshot: Snapshot, merge: Merge, writer: LayerWriter) -> None:
    """Writes what the version takes from the merged layers. No later one can take more."""
    for rank in snapshot.layers[-1].pack_ranks:
        pack, layout, patches = snapshot.pack(rank), PackLayout(), {}
        for key, entry in pack.entries.items():
            types = [array.type for array in entry.arrays]
            if entry.since is not None and entry.since >= merge.first:
                layout.add(key, None, types)
            elif entry.since is not None and (found := pack.patches_from(key, merge.first)):
                sizes = [array.stop - array.offset for array in entry.arrays]
                joined = {at: Patch.joined(some, sizes[at]) for at, some in found.items()}
                patched = Patched(None, types, entry.since, (merge.last,), joined)
                patches[key] = layout.add_patched(key, patched)
        if layout.header:
            writer.add_pack(rank, layout, partial(_read_pack, snapshot, rank, layout, patches))


def _read_pack(
    snapshot: Snapshot,
    rank: int,
    layout: PackLayout,
    at_hand: Mapping[str, list[Array]],
    start: int,
    stop: int,
) -> Array:
    def read() -> Array:
        stored = snapshot.pack(rank).streaming()

        def read_array(key: str, at: int, some: slice) -> Array:
            return as_bytes(at_hand[key][at])[some] if key in at_hand else stored(key, at, some)

        return layout.read(start, stop, read_array)

    # The snapshot may move to another chain meanwhile, whose last layer has the same entries.
    return snapshot.retrying(read)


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


def _tasks(draft: Draft, tables: Iterable[_Table]) -> Iterator[_Task]:
    """One window of a large table, or all windows of the tables that share a bundle."""
    bundle, size = _Task(), 0
    for plan, all_ids in tables:
        bundled, after = draft.bundles(plan.size), 0
        if bundled and not draft.bundles(size + plan.size):
            yield from filter(None, [bundle])
            bundle, size = [], 0
        size += plan.size if bundled else 0
        for ids in all_ids:
            if bundled:
                bundle.append((plan, ids, 0))
            else:
                yield [(plan, ids, after)]
            after += len(ids)
    yield from filter(None, [bundle])


def _run_task(snapshot: Snapshot, folder: Folder, draft: Draft, task: _Task) -> Share:
    """It may run twice, and in another process."""
    with contextlib.closing(LayerWriter(folder.rewriting(), draft)) as writer:
        writer.bundle_prefix = secrets.randbelow(10**9)  # Two runs would lay it out differently.
        out, plans = TableWriter(writer), dict[str, PartPlan]()
        for plan, ids, after in task:
            own = plans.setdefault(plan.table, plan.unwritten())
            out.write_part(own, [ids], partial(_read_window, snapshot, own), after=after)
        return writer.finish() if draft.bundles(task[0][0].size) else writer.finish_fragment()
