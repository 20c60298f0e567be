"""Reads stored rows for shards, whatever the sharding and the precision that wrote them.

A load writes what `read_rows` yields, a follower collects it, and an audit compares it with the
model. `load_rows` spares plain CPU shards that copy.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from deltastore.loading.buckets import Moves
from deltastore.storage import Array, Ids, rows_differ
from deltastore.store import Selection, as_ids, common_ids, in_batches, shift
from deltastore.store.format import Column, Span, byte_span, dequantize, empty_rows, encode_as
from deltastore.store.read import RowRequest, Snapshot
from deltastore.tables import Region, Shard, needs_resplit, stored_span

WINDOW_BYTES = 64 << 20


@dataclass(frozen=True, eq=False)
class Binding:
    """Says that a shard's columns with these `names` come from the stored `table`.

    With no `names`, it is all that the shard has when its rows are first read. A restore needs
    that, because it gives a shard its optimizer's columns only as the plan is applied.

    With `moves`, rows go to other ids than they had. `absent_as_zeros` is for a keyed `table`.
    `ids` are local to the shard. Without them, it gets all rows that the store has.
    """

    shard: Shard
    table: str
    names: Collection[str] | None = None
    moves: Moves | None = None
    absent_as_zeros: bool = False
    ids: Selection | None = None

    @cached_property
    def columns(self) -> dict[str, Column]:
        columns = self.shard.columns()
        return columns if self.names is None else {name: columns[name] for name in self.names}

    @property
    def row_bytes(self) -> int:
        return sum(column.row_bytes for column in self.columns.values())

    @cached_property
    def float_row_bytes(self) -> int:
        """A quantized row may pass through floats on its way."""
        return sum(column.logical.row_bytes for column in self.columns.values())

    def windows(self, snapshot: Snapshot, window_bytes: int) -> Iterator[Selection]:
        region, size = self.shard.region, max(1, window_bytes // self.float_row_bytes)
        if self.ids is not None:
            return in_batches(self.ids, size)
        if self.absent_as_zeros:
            return in_batches(range(len(region.rows)), size)
        stored = snapshot.batches(self.table, size, region.ids)
        return filter(len, (self.shard.owned(shift(ids, -region.rows.start)) for ids in stored))

    def extra_ids(self, snapshot: Snapshot) -> Ids:
        """Those that a keyed shard has, and should not have."""
        if not self.shard.region.keyed:
            return np.empty(0, np.int64)
        ids, start = as_ids(self.shard.existing()), self.shard.region.rows.start
        return np.setdiff1d(
            ids, snapshot.present(self.table, ids + start) - start, assume_unique=True
        )


class ShardRows(NamedTuple):
    """Rows in memory, in their shard's own types and shapes. `ids` are local to the shard."""

    shard: Shard
    ids: Selection
    values: Mapping[str, Array]
    deleted: bool = False

    def write(self) -> None:
        if self.deleted:
            self.shard.delete(as_ids(self.ids))
        else:
            self.shard.write(self.ids, self.values)

    @property
    def bytes(self) -> int:
        return 8 * len(self.ids) + sum(array.nbytes for array in self.values.values())

    def differing(self, existing: Ids | None, names: Collection[str]) -> Array:
        """For each row, whether the shard has other bits. `existing` is for a keyed shard."""
        ids, there = self.ids, np.ones(len(self.ids), np.bool_)
        if existing is not None:
            there[:] = False
            if len(existing) and len(ids):
                there[common_ids(existing, as_ids(ids))[1]] = True
            ids = as_ids(ids)[there]
        live = self.shard.view(ids)
        if live is None:
            live = {name: np.empty_like(self.values[name][: len(ids)]) for name in names}
            self.shard.read(ids, live)
        differs = ~there
        for name in names:
            stored = self.values[name] if existing is None else self.values[name][there]
            differs[there] |= rows_differ(stored, live[name])
        return differs


def read_rows(
    snapshot: Snapshot, bindings: Iterable[Binding], window_bytes: int | None = None
) -> Iterator[ShardRows]:
    """It reads a window's bytes at a time: part of a large table, or many small ones together."""
    together, size = list[tuple[Binding, Selection]](), 0
    window = min(window_bytes or WINDOW_BYTES, WINDOW_BYTES)
    for binding in bindings:
        for ids in binding.windows(snapshot, window):
            more = len(ids) * binding.float_row_bytes
            if together and size + more > window:
                yield from _read_together(snapshot, together)
                together, size = [], 0
            together.append((binding, ids))
            size += more
    yield from _read_together(snapshot, together)


def load_rows(snapshot: Snapshot, bindings: Sequence[Binding]) -> None:
    """Overwrites the rows that the store has. It decodes straight into CPU memory where it can."""
    for binding in bindings:
        if binding.ids is None and len(extra := binding.extra_ids(snapshot)):
            binding.shard.delete(extra)
    in_place = {binding: _request_in_place(snapshot, binding) for binding in bindings}
    for rows in read_rows(snapshot, (each for each in bindings if in_place[each] is None)):
        rows.write()
    snapshot.fill(filter(None, in_place.values()))


def differing_rows(snapshot: Snapshot, shard: Shard) -> Ids:
    """The rows of a shard that the store lacks, or holds with other bits."""
    region, found = shard.region, [np.empty(0, np.int64)]
    binding = Binding(shard, region.table, ids=shard.existing())
    for rows in read_rows(snapshot, [binding]):
        ids, differs = rows.ids, rows.differing(None, rows.values.keys() - shard.self_changing)
        if region.keyed:
            keys = as_ids(shift(ids, region.rows.start))
            differs |= ~np.isin(keys, snapshot.existing(region.table, keys))
        found.append(as_ids(ids)[differs])
    return np.concatenate(found)


def _request_in_place(snapshot: Snapshot, binding: Binding) -> RowRequest | None:
    stored, rows = snapshot.schema(binding.table).rows, binding.shard.region.rows
    if (
        stored is None
        or binding.moves
        or binding.shard.region.keyed
        or _stored_forms(snapshot, binding) != binding.columns
    ):
        return None
    ids = range(max(0, min(rows.stop, stored) - rows.start))  # The table may have grown.
    live = binding.shard.view(ids)
    if live is None:
        return None
    out = {name: live[name] for name in binding.columns}
    return _request(snapshot, binding, shift(ids, rows.start), out)


def _read_together(
    snapshot: Snapshot, wanted: Sequence[tuple[Binding, Selection]]
) -> list[ShardRows]:
    forms = [_stored_forms(snapshot, binding) for binding, _ in wanted]
    in_table = [shift(ids, binding.shard.region.rows.start) for binding, ids in wanted]
    found, requests = [], []
    for (binding, _), ids, form in zip(wanted, in_table, forms, strict=True):
        stored = ids if binding.moves is None else binding.moves.to_read(ids)
        found.append(empty_rows(form, len(stored)))
        requests.append(_request(snapshot, binding, stored, found[-1]))
    snapshot.fill(requests)
    for (binding, _), ids, form, values in zip(wanted, in_table, forms, found, strict=True):
        if binding.moves is not None:
            values |= binding.moves.arrange(ids, values)
        if binding.absent_as_zeros:
            absent = ~np.isin(as_ids(ids), snapshot.existing(binding.table, as_ids(ids)))
            for array in values.values():
                array[absent] = 0
        for name, local in binding.columns.items():
            if form[name] != local:
                values[name] = _convert(values[name], form[name], local, binding.shard.region)
    return [ShardRows(b.shard, ids, rows) for (b, ids), rows in zip(wanted, found, strict=True)]


def _stored_forms(snapshot: Snapshot, binding: Binding) -> dict[str, Column]:
    """The form in which each column leaves the store. If it is not the shard's, it is converted."""
    region, forms = binding.shard.region, {}
    for name, local in binding.columns.items():
        stored = snapshot.schema(binding.table).columns[name]
        if stored.bits:
            same_codes = stored.bits == local.bits and byte_span(stored, region.span)
            forms[name] = local if same_codes else stored
        elif needs_resplit(region, local, stored):
            forms[name] = Column(stored.dtype, stored.shape, stored.splits or (0, region.dim))
        elif local.bits:  # Quantizing needs whole rows.
            forms[name] = stored
        else:
            forms[name] = Column(stored.dtype, local.shape)
    return forms


def _request(
    snapshot: Snapshot, binding: Binding, ids: Selection, out: Mapping[str, Array]
) -> RowRequest:
    region, stored = binding.shard.region, snapshot.schema(binding.table).columns
    spans = {name: stored_span(region, binding.columns[name], stored[name]) for name in out}
    # Row-wise state is flat in a shard, and one of several values per row in the store.
    shaped = {n: a[:, None] if spans[n] and a.ndim == 1 else a for n, a in out.items()}
    return RowRequest(binding.table, ids, shaped, spans)


def _convert(values: Array, form: Column, local: Column, region: Region) -> Array:
    if local.bits and region.split:
        return _cut_codes(values, form, local.bits, region)
    if form.bits:
        values = dequantize(values, form)[:, slice(*region.span)]
    elif form.splits:
        values = _resplit(values, form.splits, region.span)
    return encode_as(values, local)


def _cut_codes(values: Array, stored: Column, bits: int, region: Region) -> Array:
    """TorchRec quantizes whole rows, and gives each column shard the row's scale and bias."""
    whole = Column.quantized(bits, (0, region.dim))
    codes = values if stored == whole else encode_as(dequantize(values, stored), whole)
    start, stop = (edge * bits // 8 for edge in region.span)
    return np.concatenate([codes[:, start:stop], codes[:, -4:]], axis=1)


def _resplit(values: Array, edges: Sequence[int], span: Span) -> Array:
    """Row-wise state is a mean over a shard's columns, so merging takes a mean by width."""
    widths = np.diff(np.clip(edges, *span))
    overlapping = values.reshape(len(values), -1)[:, widths > 0].astype(np.float64)
    merged: Array = overlapping @ widths[widths > 0] / widths.sum()
    return merged
