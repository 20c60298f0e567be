"""Copies a save's rows and dense state out of the model, within the staging budget."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from deltastore.loading.rows import span_in
from deltastore.saving.staging import Staging, padded, rows_size
from deltastore.storage.arrays import Encoding
from deltastore.storage.dtypes import Array
from deltastore.store.format.schema import Column, Table
from deltastore.store.format.tagged_json import Encoded
from deltastore.store.selection import Selection, shift
from deltastore.store.write.layer_writer import LayerWriter, PartPlan, plan_part
from deltastore.tables.shard import Shard

_WINDOW_BYTES = 128 << 20


@dataclass(frozen=True)
class Offer:
    """A shard's changed rows. A `whole` table starts afresh, and a `new` shard was never saved."""

    shard: Shard
    ids: Selection
    whole: bool
    new: bool


@dataclass(frozen=True)
class Change:
    """Rows of one shard that a save must write. `ids` are local to the shard."""

    shard: Shard
    ids: Selection
    columns: dict[str, Column]
    plan: PartPlan

    @staticmethod
    def of(shard: Shard, ids: Selection, table: Table, encoding: Encoding, full: bool) -> "Change":
        region, columns = shard.region, shard.columns()
        if len(ids) == len(region.rows):
            ids = shard.existing() if region.keyed else range(len(ids))
        spans = {name: span_in(region, columns[name], table.columns[name]) for name in columns}
        plan = plan_part(
            encoding,
            region.table,
            table,
            len(ids),
            ids=table.keyed or not full,
            group=region.group,
            spans=spans,
        )
        return Change(shard, ids, columns, plan)

    @property
    def size(self) -> int:
        return rows_size(self.columns, len(self.ids))

    @property
    def window(self) -> int:
        """The size of one chunk of every column."""
        return rows_size(self.columns, self.plan.part.chunk_rows)


@dataclass(frozen=True)
class Staged:
    """What is left to write. Unless `detached`, the dense state is still the model's own memory."""

    rows: list[tuple[PartPlan, Selection, dict[str, Array]]]
    dense: dict[str, Encoded]
    detached: bool


def gather(
    changes: Sequence[Change], dense: Mapping[str, Encoded], staging: Staging, writer: LayerWriter
) -> Staged:
    """Stages all if it fits the budget. Otherwise the rows are written now, while the caller waits.

    Staging only some would hardly shorten the wait: filling fresh memory is nearly as slow.
    """
    size = sum(padded(array.nbytes) for entry in dense.values() for array in entry.arrays)
    detached = size <= staging.budget
    if size + sum(change.size for change in changes) > staging.budget:
        _stream(changes, staging, writer)
        changes = []
    staging.reserve(size * detached + sum(change.size for change in changes))
    rows = []
    for change in sorted(changes, key=lambda change: -change.size):  # No thread gets a long tail.
        values = staging.rows(change.columns, len(change.ids))
        change.shard.read(change.ids, values)
        rows.append((change.plan, shift(change.ids, change.shard.region.rows.start), values))
    if detached:
        dense = {k: Encoded(e.node, list(map(staging.copy, e.arrays))) for k, e in dense.items()}
    return Staged(rows, dict(dense), detached)


def _stream(changes: Sequence[Change], staging: Staging, writer: LayerWriter) -> None:
    for change in changes:
        shard, ids = change.shard, change.ids
        if (live := shard.view(ids)) is not None:
            writer.append(change.plan, shift(ids, shard.region.rows.start), live)
            continue
        chunks = max(1, min(staging.budget, _WINDOW_BYTES) // change.window)
        step = chunks * change.plan.part.chunk_rows
        for start in range(0, len(ids), step):
            writer.drain()
            staging.reserve(chunks * change.window)
            some = ids[start : start + step]
            shard.read(some, values := staging.rows(change.columns, len(some)))
            writer.append(change.plan, shift(some, shard.region.rows.start), values)
    writer.drain()
