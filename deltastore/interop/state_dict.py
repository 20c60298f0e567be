"""A version as a flat dict of tensors under the model's own keys, none of them in memory yet."""

import itertools
import logging
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from deltastore.errors import UnsupportedError
from deltastore.interop.foreign import Source
from deltastore.storage import Array
from deltastore.store import Progress
from deltastore.store.format import ALIAS, IDENTITIES, MODEL, SORTED, WEIGHT, Tagged, column_key
from deltastore.store.read import DenseState, Snapshot

log = logging.getLogger("deltastore")

PIECE_BYTES = 64 << 20


def model_sources(snapshot: Snapshot, dense: DenseState) -> dict[str, Source]:
    """Rows that came from no model have no `state_dict`, so each column is `<table>.<column>`."""
    sources: list[tuple[str, Source]] = []
    from_model = snapshot.has_dense_state
    for table, schema in snapshot.tables.items():
        for name in [WEIGHT] if from_model else schema.columns:
            sources.append((column_key(table, name), column_source(snapshot, table, name)))
        if schema.keyed:
            shape = (snapshot.count(table), 1) if from_model else (snapshot.count(table),)
            key = column_key(table, "weight_id" if from_model else "ids")
            ids = partial(_from_the_start, partial(_ids, snapshot, table, shape[1:]))
            sources.append((key, Source("int64", shape, ids)))
    for key in dense.keys(MODEL):
        source = _dense_source(snapshot, dense, key)
        if source is not None:
            sources.append((key.removeprefix(MODEL), source))
    if len(dict(sources)) < len(sources):
        raise UnsupportedError("Two columns would have the same key. Export with --format zarr.")
    return dict(sources)


def other_values(dense: DenseState, sources: dict[str, Source]) -> list[str]:
    """The `state_dict` keys whose values are not plain tensors."""
    return [
        key.removeprefix(MODEL)
        for key in dense.keys(MODEL)
        if key.removeprefix(MODEL) not in sources
    ]


def column_source(snapshot: Snapshot, table: str, name: str) -> Source:
    schema = snapshot.schema(table)
    column = schema.columns[name].logical

    def pieces(within: range | None = None) -> Iterator[Array]:
        size = max(1, PIECE_BYTES // max(32, column.row_bytes))
        for ids in snapshot.batches(table, size, within):
            yield snapshot.read(table, ids, [name]).columns[name]

    shape = (snapshot.count(table), *column.shape)
    return Source(column.dtype, shape, partial(_from_the_start, pieces) if schema.keyed else pieces)


def with_progress(sources: dict[str, Source], progress: Progress | None) -> dict[str, Source]:
    total, done = sum(source.bytes for source in sources.values()), 0

    def pieces(source: Source, rows: range) -> Iterator[Array]:
        nonlocal done
        for piece in source.pieces(rows):
            yield piece
            done += piece.nbytes
            if progress:
                progress(done, total)

    return {key: Source(s.dtype, s.shape, partial(pieces, s)) for key, s in sources.items()}


def _dense_source(snapshot: Snapshot, dense: DenseState, key: str) -> Source | None:
    kind = dense.tensor_type(key)
    if kind is not None:
        dtype, shape = kind

        def read(rows: range) -> Iterator[Array]:
            offsets, sizes = [0] * len(shape), list(shape)
            if shape:
                offsets[0], sizes[0] = rows.start, len(rows)
            yield snapshot.retrying(lambda: snapshot.dense().region(key, offsets, sizes))

        return Source(dtype, shape, read)
    value = dense.value(key)
    if not isinstance(value, Tagged) or value.tag not in (ALIAS, SORTED):
        return None
    table, name = value.value
    if value.tag == ALIAS:
        return column_source(snapshot, table, name)
    pieces = partial(_from_the_start, partial(_sorted, snapshot, table, name))
    return Source("int64", (snapshot.count(table),), pieces)


def _from_the_start(all_pieces: Callable[[], Iterator[Array]], rows: range) -> Iterator[Array]:
    """For rows whose position is known only by reading those before."""
    start = 0
    for piece in all_pieces():
        if start + len(piece) > rows.start:
            yield piece[max(0, rows.start - start) : rows.stop - start]
        start += len(piece)
        if start >= rows.stop:
            return


def _sorted(snapshot: Snapshot, table: str, name: str | None) -> Iterator[Array]:
    """One of MCH's buffers: a column, or else the slots, in each shard's order of raw ids."""
    slots = snapshot.schema(table).slots
    for start, stop in itertools.pairwise(slots.edges if slots else ()):
        rows = snapshot.read(table, range(start, stop), {IDENTITIES, name or IDENTITIES})
        order = np.argsort(rows.columns[IDENTITIES], kind="stable")
        yield (rows.columns[name] if name else rows.ids)[order]


def _ids(snapshot: Snapshot, table: str, shape: tuple[int, ...]) -> Iterator[Array]:
    return (np.reshape(ids, (-1, *shape)) for ids in snapshot.batches(table, PIECE_BYTES // 32))
