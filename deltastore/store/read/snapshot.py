"""One version's tables and dense state, read by laying its deltas over its full layer."""

import bisect
import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from deltastore.errors import DamagedStoreError, InvalidInputError, NotFoundError
from deltastore.storage import Encoding, Folder, Ids, is_within
from deltastore.store.arguments import to_names
from deltastore.store.format import (
    LayerRef,
    Merge,
    PackedEntry,
    Record,
    Table,
    dequantize,
    written_rows,
)
from deltastore.store.read.blocks import (
    RowRequest,
    StoredBlock,
    for_each_block,
    load_block,
    overlapping_spans,
)
from deltastore.store.read.dense import DenseState
from deltastore.store.read.fetching import ChunkCache
from deltastore.store.read.history import History, warn_of_damaged_merge
from deltastore.store.read.keys import id_ranges, last_events
from deltastore.store.read.layer import Layer
from deltastore.store.read.pack import PackReader, Packs
from deltastore.store.rows import Rows
from deltastore.store.selection import Selection, as_ids, in_batches, overlaps

T = TypeVar("T")


class Snapshot:
    """Reads one version. Thread-safe and picklable.

    `layers` is the version's chain, oldest first. A prune may remove those layers once a
    compaction has replaced them, and a merged one may go or be damaged at any time. With a
    `history`, the snapshot then moves to another chain.
    """

    def __init__(
        self, record: Record, layers: Sequence[Layer], history: History | None = None
    ) -> None:
        self.record, self.layers, self.history = record, layers, history
        self._cache, self._damaged_merges = ChunkCache(), set[Merge]()
        self._dense: dict[int, DenseState] = {}  # By rank.
        self._packs = _packs_of(layers) if layers else None

    @staticmethod
    def open(history: History, record: Record, chain: list[LayerRef] | None = None) -> "Snapshot":
        """`chain` is one that the caller has looked up before."""
        snapshot = Snapshot(record, [], history)
        snapshot._open_chain(history, chain or history.chain(record))
        return snapshot

    @staticmethod
    def of_chain(folder: Folder, record: Record, chain: Sequence[LayerRef]) -> "Snapshot":
        """Reads just those layers, and fails if one of them goes."""
        return Snapshot(record, folder.map(partial(Layer.open, folder), chain))

    @staticmethod
    def of_export(folder: Folder, path: str, record: Record) -> "Snapshot":
        """Reads a full layer that lies at `path`, outside any store."""
        return Snapshot(record, [Layer.open(folder, record.layer, path)])

    @property
    def tables(self) -> dict[str, Table]:
        return self.layers[-1].tables

    @property
    def ranks(self) -> int:
        """How many ranks saved the version."""
        return self.layers[-1].manifest.ranks

    @property
    def varying(self) -> list[str]:
        """The dense entries that differed between those ranks."""
        return self.layers[-1].manifest.varying

    @property
    def has_dense_state(self) -> bool:
        return bool(self.layers[-1].pack_ranks)

    @property
    def encoding(self) -> Encoding:
        """The codec and chunk size that the version was written with."""
        newest, oldest = self.layers[-1].manifest, self.layers[0].manifest
        if newest.chunk_bytes is not None:
            return newest.encoding
        # A small delta does not show the chunk size, and the full layer most likely does.
        return Encoding(newest.codec, oldest.encoding.chunk_bytes)

    @property
    def is_compact(self) -> bool:
        """Whether it is one layer with one array per column, as a compaction would leave it."""
        manifest = self.layers[0].manifest
        sharded = any(part.group for entry in manifest.tables.values() for part in entry.parts)
        return len(self.layers) == 1 and not sharded and not manifest.indexes

    def schema(self, table: str) -> Table:
        if not isinstance(table, str):
            raise InvalidInputError(f"table must be a table's name, not {table!r}.")
        entry = self.layers[-1].manifest.tables.get(table)
        if entry is None:
            raise NotFoundError(
                f"Version {self.record.number} has no table {table!r}. It has {list(self.tables)}."
            )
        return entry.schema

    def dense(self, rank: int = 0, *, prefetch: str | None = None) -> DenseState:
        """The dense state as `rank` sees it. Keys that start with `prefetch` are fetched now."""

        def fetch() -> DenseState:
            dense = self._dense.get(rank) or self._open_dense(rank)
            self._dense[rank] = dense
            if prefetch is not None:
                dense.prefetch(dense.keys(prefetch))
            return dense

        return self.retrying(fetch)

    def _open_dense(self, rank: int) -> DenseState:
        """Opens the packs that it inherits from in the same round trip as its own."""
        last, packs = self.layers[-1], self._packs
        assert packs is not None

        def open_earlier(rank_and_version: tuple[int, int | None]) -> None:
            with contextlib.suppress(DamagedStoreError):  # It may not be needed.
                packs.open(*rank_and_version)

        if not last.folder.is_local:
            ranks = {0, rank}.intersection(last.pack_ranks)
            own = last.folder.map(last.pack, ranks)
            last.folder.map(open_earlier, [(p.rank, n) for p in own for n in (None, *p.inherits)])
        return DenseState(last.pack_ranks, self.pack, rank)

    def pack(self, rank: int) -> PackReader:
        """A rank's dense entries."""
        assert self._packs is not None
        return self._packs.open(rank)

    def entries_as_saved(self, rank: int) -> Mapping[str, PackedEntry]:
        """A compacted layer may be deleted again, so no later version may refer to it alone."""
        last = self.layers[-1]
        if rank not in last.pack_ranks:
            return {}
        if last.ref == self.record.layer:
            return self.pack(rank).entries
        try:
            return PackReader(Layer.open(last.folder, self.record.layer), rank).entries
        except DamagedStoreError:
            return {}

    def read(self, table: str, ids: Selection, columns: Iterable[str] | None = None) -> Rows:
        """`ids` must all exist: see `existing` and `batches`. Quantized columns come as floats."""
        schema, out = self.schema(table), {}
        for name in schema.columns if columns is None else to_names(columns, "columns"):
            if name not in schema.columns:
                raise NotFoundError(
                    f"Table {table!r} has no column {name!r}. It has {list(schema.columns)}."
                )
            try:
                out[name] = schema.columns[name].empty(len(ids))
            except (MemoryError, ValueError):
                raise InvalidInputError(
                    f"{len(ids):,} rows of {table!r} do not fit in memory. Use read_batches."
                ) from None
        self.fill([RowRequest(table, ids, out)])
        return Rows(as_ids(ids), {n: dequantize(a, schema.columns[n]) for n, a in out.items()})

    def fill(self, requests: Iterable[RowRequest]) -> None:
        """Reads into the requests' arrays. Rows that no layer holds are left as they are."""
        self.retrying(partial(self._fill, list(requests)))

    def existing(self, table: str, ids: Ids | None = None) -> Selection:
        """Those of the sorted `ids` that the table has, or all that it has."""
        rows = self.schema(table).rows
        if rows is None:
            if ids is None:
                return np.concatenate([np.empty(0, np.int64), *self._keys(table)])
            return self._undeleted(table, ids)
        if ids is None:
            return range(rows)
        if len(ids) and not 0 <= ids[0] <= ids[-1] < rows:
            outside = ids[0] if ids[0] < 0 else ids[-1]
            raise InvalidInputError(f"Table {table!r} has ids 0 to {rows - 1}, and no {outside}.")
        return ids

    def present(self, table: str, ids: Ids) -> Ids:
        """Like `existing`, but an id outside the table, or of no table, is simply not there."""
        if table not in self.tables:
            return ids[:0]
        rows = self.schema(table).rows
        if rows is None:
            return self._undeleted(table, ids, keep_cached=True)  # Their rows are read next.
        return ids[(ids >= 0) & (ids < rows)]

    def count(self, table: str) -> int:
        rows = self.schema(table).rows
        return sum(map(len, self._keys(table))) if rows is None else rows

    def most_rows(self, table: str) -> int:
        """An upper bound on `count` that needs no reading."""
        rows = self.schema(table).rows
        if rows is not None:
            return rows
        return self.retrying(
            lambda: sum(written_rows(layer.parts(table)) for layer in self.layers_of(table))
        )

    def batches(self, table: str, size: int, within: range | None = None) -> Iterator[Selection]:
        """A table's ids in order, `size` at a time, in bounded memory."""
        rows = self.schema(table).rows
        if rows is not None:
            ids = range(rows)
            if within is not None:
                ids = range(max(within.start, 0), min(within.stop, rows))
            return in_batches(ids, size)
        return self._held_batches(table, size, within)

    def _held_batches(self, table: str, size: int, within: range | None) -> Iterator[Ids]:
        """The ids that the layers have written, and not deleted."""
        held = np.empty(0, np.int64)
        for keys in self._keys(table, within):
            held = np.concatenate([held, keys])
            while len(held) >= size:
                yield held[:size].copy()
                held = held[size:]
        if len(held):
            yield held

    def retrying(self, action: Callable[[], T]) -> T:
        """Runs an action that reads `layers`, and starts it over if a prune has taken one."""
        while True:
            layers = self.layers
            try:
                return action()
            except DamagedStoreError as error:
                if self.history is None:
                    raise
                chain = [layer.ref for layer in layers]
                if not _was_rewritten(layers, error):
                    chain = self._other_chain(self.history, chain, error)
                self._open_chain(self.history, chain)

    def layers_of(self, table: str) -> Sequence[Layer]:
        """The layers that matter to a table: those from the last one that holds it whole."""
        schema = self.schema(table)
        for start in reversed(range(len(self.layers))):
            layer = self.layers[start]
            entry = layer.manifest.tables.get(table)
            if entry is None or entry.schema != schema:
                raise layer.folder.damaged(layer.path, f"lacks the earlier rows of {table!r}")
            if entry.whole:
                return self.layers[start:]
        return self._without_whole_layer(table)

    def blocks(self, table: str, within: Selection | None) -> Iterator[StoredBlock]:
        """The blocks that may hold one of those ids, oldest first."""
        for layer in self.layers_of(table):
            for part in layer.parts(table, within):
                for index, block in enumerate(part.blocks):
                    is_near = within is None or overlaps(within, block.first, block.last)
                    if is_near and (not part.erased or part.rows_in(index)):
                        yield StoredBlock(layer, table, part, index, self._cache)

    def _without_whole_layer(self, table: str) -> Sequence[Layer]:
        first = self.layers[0]
        raise first.folder.damaged(first.path, f"should hold all of {table!r}, and does not")

    def _open_chain(self, history: History, chain: list[LayerRef]) -> None:
        while True:
            try:
                layers = history.folder.map(partial(Layer.open, history.folder), chain)
                break
            except DamagedStoreError as error:
                chain = self._other_chain(history, chain, error)
        self.layers, self._packs, self._dense = layers, _packs_of(layers), {}

    def _other_chain(
        self, history: History, failed: list[LayerRef], error: DamagedStoreError
    ) -> list[LayerRef]:
        """Raises the error, or its deeper cause, if there is none."""
        merges = set(history.merges())
        for ref in failed:
            if ref.merge in merges and is_within(error.path, ref.path):
                warn_of_damaged_merge(error)
                self._damaged_merges.add(ref.merge)
        chain = history.chain(self.record, merges - self._damaged_merges)
        if chain == failed:
            history.check_kept(self.record)
            raise error
        return chain

    def _fill(self, requests: Sequence[RowRequest]) -> None:
        def open_indexes(layer: Layer) -> None:
            layer.indexes([ref for r in requests for ref in layer.refs_of(r.table, r.ids)])

        requests = [request for request in requests if len(request.ids) and request.out]
        self.layers[0].folder.map(
            open_indexes, [each for each in self.layers if each.manifest.indexes]
        )
        wanted = (
            # A request for a few ids may well need no chunk of a block but that of its ids.
            (block, request.out if len(request.ids) >= block.rows else (), request)
            for request in requests
            for block in self.blocks(request.table, request.ids)
            if not block.holds_tombstones
            and (not request.spans or overlapping_spans(request, block))
        )
        for_each_block(wanted, partial(load_block, only_layer=len(self.layers) == 1))

    def _undeleted(self, table: str, within: Selection, *, keep_cached: bool = False) -> Ids:
        ids, deleted = self.retrying(
            lambda: last_events(self.blocks(table, within), within, keep_cached=keep_cached)
        )
        return ids[~deleted]

    def _keys(self, table: str, within: range | None = None) -> Iterator[Ids]:
        """A keyed table's ids in order, a bounded number at a time."""
        for ids in id_ranges(self.retrying(lambda: list(self.blocks(table, within))), within):
            yield self._undeleted(table, ids)


def _was_rewritten(layers: Sequence[Layer], error: DamagedStoreError) -> bool:
    """Whether an erasure has changed the object's layer since that was opened."""
    with contextlib.suppress(DamagedStoreError):
        found = (layer for layer in layers if is_within(error.path, layer.path))
        return any(Layer.open(each.folder, each.ref).root != each.root for each in found)
    return False


def first_layer_from(layers: Sequence[Layer], version: int) -> Layer:
    """A compacted layer has taken over the dense arrays of all versions before it."""
    return layers[bisect.bisect_left(layers, version, key=lambda layer: layer.number)]


def _packs_of(layers: Sequence[Layer]) -> Packs:
    return Packs(layers[-1], partial(first_layer_from, layers))
