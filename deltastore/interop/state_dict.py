"""A version as a flat dict of tensors under the model's own keys, none of them in memory yet."""

import itertools
import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from deltastore.errors import UnsupportedError
from deltastore.storage import Array, numpy_dtype
from deltastore.store import Progress
from deltastore.store.format import ALIAS, IDENTITIES, MODEL, SORTED, WEIGHT, Tagged, column_key
from deltastore.store.read import DenseState, Snapshot

log = logging.getLogger("deltastore")

PIECE_BYTES = 64 << 20


@dataclass(frozen=True)
class Stream:
    """A tensor whose `pieces` are consecutive runs of its rows. A scalar is one piece.

    `some_pieces`, if given, are those of a range of rows, and cost no more than that.
    """

    dtype: str
    shape: tuple[int, ...]
    pieces: Callable[[], Iterator[Array]]
    some_pieces: Callable[[range], Iterator[Array]] | None = None

    @staticmethod
    def of(array: Array) -> "Stream":
        return Stream(array.dtype.name, array.shape, lambda: iter([array]))

    def pieces_in(self, rows: range) -> Iterator[Array]:
        if self.some_pieces is not None:
            yield from self.some_pieces(rows)
            return
        start = 0
        for piece in self.pieces():
            if start + len(piece) > rows.start:
                yield piece[max(0, rows.start - start) : rows.stop - start]
            start += len(piece)
            if start >= rows.stop:
                return

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * numpy_dtype(self.dtype).itemsize

    def whole(self) -> Array:
        out, at = np.empty(self.shape, numpy_dtype(self.dtype)), 0
        for piece in self.pieces():
            out.reshape(-1)[at : at + piece.size] = piece.reshape(-1)
            at += piece.size
        return out


def model_streams(snapshot: Snapshot, dense: DenseState) -> dict[str, Stream]:
    """Rows that came from no model have no `state_dict`, so each column is `<table>.<column>`."""
    streams: list[tuple[str, Stream]] = []
    from_model = snapshot.has_dense_state
    for table, schema in snapshot.tables.items():
        for name in [WEIGHT] if from_model else schema.columns:
            streams.append((column_key(table, name), column_stream(snapshot, table, name)))
        if schema.keyed:
            shape = (snapshot.count(table), 1) if from_model else (snapshot.count(table),)
            key = column_key(table, "weight_id" if from_model else "ids")
            streams.append((key, Stream("int64", shape, partial(_ids, snapshot, table, shape[1:]))))
    for key in dense.keys(MODEL):
        stream = _dense_stream(snapshot, dense, key)
        if stream is not None:
            streams.append((key.removeprefix(MODEL), stream))
    if len(dict(streams)) < len(streams):
        raise UnsupportedError("Two columns would have the same key. Export with --format zarr.")
    return dict(streams)


def state_dict_keys(snapshot: Snapshot) -> set[str]:
    """Those of the plain tensors. It reads none."""
    return set(model_streams(snapshot, snapshot.dense()))


def other_values(dense: DenseState, streams: dict[str, Stream]) -> list[str]:
    """The `state_dict` keys whose values are not plain tensors."""
    return [
        key.removeprefix(MODEL)
        for key in dense.keys(MODEL)
        if key.removeprefix(MODEL) not in streams
    ]


def column_stream(snapshot: Snapshot, table: str, name: str) -> Stream:
    schema = snapshot.schema(table)
    column = schema.columns[name].logical

    def pieces(within: range | None = None) -> Iterator[Array]:
        size = max(1, PIECE_BYTES // max(32, column.row_bytes))
        for ids in snapshot.batches(table, size, within):
            yield snapshot.read(table, ids, [name]).columns[name]

    shape = (snapshot.count(table), *column.shape)
    return Stream(column.dtype, shape, pieces, None if schema.keyed else pieces)


def with_progress(streams: dict[str, Stream], progress: Progress | None) -> dict[str, Stream]:
    total, done = sum(stream.bytes for stream in streams.values()), 0

    def pieces(stream: Stream) -> Iterator[Array]:
        nonlocal done
        for piece in stream.pieces():
            yield piece
            done += piece.nbytes
            if progress:
                progress(done, total)

    return {key: Stream(s.dtype, s.shape, partial(pieces, s)) for key, s in streams.items()}


def _dense_stream(snapshot: Snapshot, dense: DenseState, key: str) -> Stream | None:
    kind = dense.tensor_type(key)
    if kind is not None:
        dtype, shape = kind

        def read(rows: range | None = None) -> Iterator[Array]:
            offsets, sizes = [0] * len(shape), list(shape)
            if rows is not None:
                offsets[0], sizes[0] = rows.start, len(rows)
            yield snapshot.retrying(lambda: snapshot.dense().region(key, offsets, sizes))

        return Stream(dtype, shape, read, read)
    value = dense.value(key)
    if not isinstance(value, Tagged) or value.tag not in (ALIAS, SORTED):
        return None
    table, name = value.value
    if value.tag == ALIAS:
        return column_stream(snapshot, table, name)
    return Stream("int64", (snapshot.count(table),), partial(_sorted, snapshot, table, name))


def _sorted(snapshot: Snapshot, table: str, name: str | None) -> Iterator[Array]:
    """One of MCH's buffers: a column, or else the slots, in each shard's order of raw ids."""
    slots = snapshot.schema(table).slots
    for start, stop in itertools.pairwise(slots.edges if slots else ()):
        rows = snapshot.read(table, range(start, stop), {IDENTITIES, name or IDENTITIES})
        order = np.argsort(rows.columns[IDENTITIES], kind="stable")
        yield (rows.columns[name] if name else rows.ids)[order]


def _ids(snapshot: Snapshot, table: str, shape: tuple[int, ...]) -> Iterator[Array]:
    return (np.reshape(ids, (-1, *shape)) for ids in snapshot.batches(table, PIECE_BYTES // 32))
