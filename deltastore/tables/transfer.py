"""Moves stored rows into shards, whatever the sharding that wrote them."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from deltastore.storage.dtypes import Array, Ids, as_bytes, numpy_dtype
from deltastore.store.schema import Column, Span
from deltastore.store.selection import Selection, as_ids, shift
from deltastore.store.snapshot import Snapshot, Target
from deltastore.tables.shard import Region, Shard

WINDOW_BYTES = 64 << 20


def span_in(region: Region, local: Column, stored: Column) -> Span | None:
    """Which part of a stored column a shard holds. None for all of it."""
    if local.shape:
        return region.span if region.split else None
    if stored.splits and not needs_conversion(region, local, stored):
        at = stored.splits.index(region.span[0])
        return at, at + 1
    return None


def needs_conversion(region: Region, local: Column, stored: Column) -> bool:
    """Whether row-wise optimizer state was saved under another column split."""
    edges = stored.splits or (0, region.dim)
    return not local.shape and region.span not in itertools.pairwise(edges)


def load_shards(snapshot: Snapshot, shards: Sequence[Shard]) -> None:
    """Overwrites the shards. CPU memory is decoded into directly, and the rest goes in windows."""
    direct = []
    for shard in shards:
        shard.flush()
        everything = range(len(shard.region.rows))
        stored, columns = snapshot.schema(shard.region.table).columns, shard.columns()
        converts = any(needs_conversion(shard.region, c, stored[n]) for n, c in columns.items())
        if not converts and (live := shard.view(everything)) is not None:
            direct.append(_target(snapshot, shard, everything, live))
        else:
            region = shard.region
            for ids in snapshot.batches(region.table, _window_rows(shard), region.rows):
                local = shift(ids, -region.rows.start)
                shard.write(local, stored_rows(snapshot, shard, local))
    snapshot.fill(direct)
    for shard in shards:
        shard.written()


def differing_rows(snapshot: Snapshot, shard: Shard) -> Ids:
    """The rows of a shard that the store lacks, or holds with other bits."""
    region, found = shard.region, [np.empty(0, np.int64)]
    existing, step = shard.existing(), _window_rows(shard)
    for start in range(0, len(existing), step):
        ids = existing[start : start + step]
        if (live := shard.view(ids)) is None:
            shard.read(ids, live := empty_rows(shard.columns(), len(ids)))
        differs = np.zeros(len(ids), np.bool_)
        for name, values in stored_rows(snapshot, shard, ids).items():
            if name not in shard.drifting:
                differs |= (as_bytes(values) != as_bytes(live[name])).reshape(len(ids), -1).any(1)
        if region.keyed:
            keys = as_ids(shift(ids, region.rows.start))
            differs |= ~np.isin(keys, snapshot.existing(region.table, keys))
        found.append(as_ids(ids)[differs])
    return np.concatenate(found)


def stored_rows(snapshot: Snapshot, shard: Shard, ids: Selection) -> dict[str, Array]:
    """Some of a shard's rows as the store has them, in the shard's own shapes."""
    region, local = shard.region, shard.columns()
    stored = snapshot.schema(region.table).columns
    converted = [name for name in local if needs_conversion(region, local[name], stored[name])]
    out = empty_rows({**local, **{name: stored[name] for name in converted}}, len(ids))
    snapshot.fill([_target(snapshot, shard, ids, out)])
    for name in converted:
        out[name] = _resplit(out[name], stored[name].splits or (0, region.dim), region.span)
    return out


def empty_rows(columns: Mapping[str, Column], rows: int) -> dict[str, Array]:
    return {name: np.empty((rows, *c.shape), numpy_dtype(c.dtype)) for name, c in columns.items()}


def _target(snapshot: Snapshot, shard: Shard, ids: Selection, out: Mapping[str, Array]) -> Target:
    region, local = shard.region, shard.columns()
    stored = snapshot.schema(region.table).columns
    spans = {name: span_in(region, local[name], stored[name]) for name in out}
    shaped = {n: a[:, None] if spans[n] and a.ndim == 1 else a for n, a in out.items()}
    return Target(region.table, shift(ids, region.rows.start), shaped, spans)


def _resplit(values: Array, edges: Sequence[int], span: Span) -> Array:
    """Row-wise state is a mean over a shard's columns, so merging takes a mean by width."""
    widths = np.diff(np.clip(edges, *span))
    overlapping = values.reshape(len(values), -1)[:, widths > 0].astype(np.float64)
    merged: Array = overlapping @ widths[widths > 0] / widths.sum()
    return merged.astype(values.dtype)


def _window_rows(shard: Shard) -> int:
    return max(1, WINDOW_BYTES // sum(column.row_bytes for column in shard.columns().values()))
