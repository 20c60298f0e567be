"""Moves stored rows into shards, whatever the sharding and the precision that wrote them."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from deltastore.storage.dtypes import Array, Ids, as_bytes, numpy_dtype
from deltastore.store.format.quantization import byte_span, dequantize, encode_as
from deltastore.store.format.schema import Column, Span
from deltastore.store.read.blocks import Target
from deltastore.store.read.snapshot import Snapshot
from deltastore.store.selection import Selection, as_ids, shift
from deltastore.tables.shard import Region, Shard

WINDOW_BYTES = 64 << 20


@dataclass(frozen=True)
class Binding:
    """Says that some `columns` of a shard come from the stored `table`."""

    shard: Shard
    table: str
    columns: Mapping[str, Column]

    @staticmethod
    def of(shard: Shard) -> "Binding":
        return Binding(shard, shard.region.table, shard.columns())

    @property
    def row_bytes(self) -> int:
        return sum(column.row_bytes for column in self.columns.values())

    @property
    def window_rows(self) -> int:
        return max(1, WINDOW_BYTES // sum(c.logical.row_bytes for c in self.columns.values()))

    def windows(self, snapshot: Snapshot) -> Iterator[Selection]:
        """The shard's ids that the store has, a bounded number at a time."""
        rows = self.shard.region.rows
        return (
            shift(ids, -rows.start) for ids in snapshot.batches(self.table, self.window_rows, rows)
        )


def span_in(region: Region, local: Column, stored: Column) -> Span | None:
    """Which part of a stored column a shard reads or writes. None for all of it."""
    if stored.bits:
        return (
            byte_span(stored, region.span) if region.split and local.bits == stored.bits else None
        )
    if local.shape and not local.bits:
        return region.span if region.split else None
    if stored.splits and not needs_resplit(region, local, stored):
        at = stored.splits.index(region.span[0])
        return at, at + 1
    return None


def needs_resplit(region: Region, local: Column, stored: Column) -> bool:
    """Whether row-wise optimizer state was saved under another column split."""
    edges = stored.splits or (0, region.dim)
    return not local.shape and region.span not in itertools.pairwise(edges)


def load_shards(snapshot: Snapshot, bindings: Sequence[Binding]) -> None:
    """Overwrites the rows that the store has. It decodes straight into CPU memory where it can."""
    direct = []
    for binding in bindings:
        shard, table = binding.shard, snapshot.schema(binding.table)
        shard.flush()
        rows = shard.region.rows
        ids = range(len(range(rows.start, min(rows.stop, table.rows or 0))))
        as_stored = not table.keyed and _read_as(snapshot, binding) == binding.columns
        if as_stored and (live := shard.view(ids)) is not None:
            direct.append(_target(snapshot, binding, ids, {n: live[n] for n in binding.columns}))
        else:
            for some in binding.windows(snapshot):
                shard.write(some, stored_rows(snapshot, [(binding, some)])[0])
    snapshot.fill(direct)
    for binding in bindings:
        binding.shard.written()


def differing_rows(snapshot: Snapshot, shard: Shard) -> Ids:
    """The rows of a shard that the store lacks, or holds with other bits."""
    region, binding, found = shard.region, Binding.of(shard), [np.empty(0, np.int64)]
    existing = shard.existing()
    for start in range(0, len(existing), binding.window_rows):
        ids = existing[start : start + binding.window_rows]
        if (live := shard.view(ids)) is None:
            shard.read(ids, live := empty_rows(binding.columns, len(ids)))
        differs = np.zeros(len(ids), np.bool_)
        for name, values in stored_rows(snapshot, [(binding, ids)])[0].items():
            if name not in shard.drifting:
                differs |= (as_bytes(values) != as_bytes(live[name])).reshape(len(ids), -1).any(1)
        if region.keyed:
            keys = as_ids(shift(ids, region.rows.start))
            differs |= ~np.isin(keys, snapshot.existing(region.table, keys))
        found.append(as_ids(ids)[differs])
    return np.concatenate(found)


def stored_rows(
    snapshot: Snapshot, wanted: Sequence[tuple[Binding, Selection]]
) -> list[dict[str, Array]]:
    """For each binding, those rows as the store has them, in the shard's own types and shapes."""
    found = [empty_rows(_read_as(snapshot, binding), len(ids)) for binding, ids in wanted]
    snapshot.fill(_target(snapshot, *pair, out) for pair, out in zip(wanted, found, strict=True))
    for (binding, _), out in zip(wanted, found, strict=True):
        region, read_as = binding.shard.region, _read_as(snapshot, binding)
        for name, local in binding.columns.items():
            if (column := read_as[name]) == local:
                continue
            if local.bits and region.split:
                out[name] = _cut_codes(out[name], column, local.bits, region)
                continue
            if column.bits:
                out[name] = dequantize(out[name], column)[:, slice(*region.span)]
            elif needs_resplit(region, local, snapshot.schema(binding.table).columns[name]):
                out[name] = _resplit(out[name], column.splits or (0, region.dim), region.span)
            out[name] = encode_as(out[name], local)
    return found


def empty_rows(columns: Mapping[str, Column], rows: int) -> dict[str, Array]:
    return {name: np.empty((rows, *c.shape), numpy_dtype(c.dtype)) for name, c in columns.items()}


def _read_as(snapshot: Snapshot, binding: Binding) -> dict[str, Column]:
    """The form in which each column leaves the store. If it is not the shard's, it is converted."""
    region, found = binding.shard.region, {}
    for name, local in binding.columns.items():
        stored = snapshot.schema(binding.table).columns[name]
        if stored.bits:
            same = stored.bits == local.bits and byte_span(stored, region.span)
            found[name] = local if same else stored
        elif needs_resplit(region, local, stored):
            found[name] = Column(stored.dtype, stored.shape, stored.splits or (0, region.dim))
        else:
            found[name] = stored if local.bits else Column(stored.dtype, local.shape)
    return found


def _target(
    snapshot: Snapshot, binding: Binding, ids: Selection, out: Mapping[str, Array]
) -> Target:
    region, stored = binding.shard.region, snapshot.schema(binding.table).columns
    spans = {name: span_in(region, binding.columns[name], stored[name]) for name in out}
    shaped = {n: a[:, None] if spans[n] and a.ndim == 1 else a for n, a in out.items()}
    return Target(binding.table, shift(ids, region.rows.start), shaped, spans)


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
