"""One version's tables, read by laying its deltas over its full layer."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from deltastore.errors import DamagedStoreError, InvalidInputError, NotFoundError
from deltastore.storage.dtypes import Ids, numpy_dtype
from deltastore.storage.parallel import run_all, stream
from deltastore.store.format.manifest import DELETED
from deltastore.store.format.quantization import dequantize
from deltastore.store.format.records import LayerRef, Record
from deltastore.store.format.schema import Table
from deltastore.store.read.blocks import Source, Target, load_block
from deltastore.store.read.chunk_cache import ChunkCache
from deltastore.store.read.dense import DenseState
from deltastore.store.read.history import History
from deltastore.store.read.keys import last_events, stretches
from deltastore.store.read.layer import Layer
from deltastore.store.rows import Rows
from deltastore.store.selection import Selection, as_ids, assign, between, match, merged

T = TypeVar("T")


def _never() -> "Snapshot":
    raise AssertionError("These deltas were not meant to be read as a version.")


@dataclass
class Snapshot:
    """`layers` run from the oldest to the version's own. Thread-safe and picklable.

    With a `history`, it plans again if a prune takes one of its layers.
    """

    record: Record
    layers: Sequence[Layer]
    history: History | None = None
    completed: Callable[[], "Snapshot"] = _never
    """For one whose layers are only some deltas: opens the version with all of its layers."""
    _cache: ChunkCache = field(default_factory=ChunkCache, init=False)

    @staticmethod
    def open(history: History, record: Record) -> "Snapshot":
        snapshot = Snapshot(record, [], history)
        while not snapshot.layers:
            snapshot._plan(history, history.chain(record))
        return snapshot

    def retrying(self, action: Callable[[], T]) -> T:
        """Runs an action that reads `layers`, and that can safely start over."""
        while True:
            refs = [layer.ref for layer in self.layers]
            try:
                return action()
            except DamagedStoreError:
                if self.history is None:
                    raise
                if (chain := self.history.chain(self.record)) == refs:
                    self.history.check_kept(self.record)
                    raise
                self._plan(self.history, chain)

    def dense(self, prefix: str = "", rank: int = 0) -> DenseState:
        """The dense state, with the entries under `prefix` already fetched."""

        def fetch() -> DenseState:
            dense = DenseState(self.layers[-1], rank)
            dense.prefetch(dense.keys(prefix))
            return dense

        return self.retrying(fetch)

    def _plan(self, history: History, chain: list[LayerRef]) -> None:
        try:
            self.layers = run_all(lambda ref: Layer.open(history.folder, ref), chain)
        except DamagedStoreError:
            if history.chain(self.record) == chain:
                history.check_kept(self.record)
                raise

    @property
    def tables(self) -> dict[str, Table]:
        return self.layers[-1].tables

    def schema(self, table: str) -> Table:
        entry = self.layers[-1].manifest.tables.get(table)
        if entry is None:
            raise NotFoundError(
                f"Version {self.record.number} has no table {table!r}. It has {list(self.tables)}."
            )
        return entry.schema

    def layers_of(self, table: str) -> Sequence[Layer]:
        """The layers from the last that holds the table whole, or all if they are only deltas."""
        schema = self.schema(table)
        for start in reversed(range(len(self.layers))):
            layer = self.layers[start]
            entry = layer.manifest.tables.get(table)
            if entry is None or entry.schema != schema:
                raise layer.folder.damaged(layer.path, f"lacks the earlier rows of {table!r}")
            if entry.whole:
                return self.layers[start:]
        if self.history is not None:
            raise layer.folder.damaged(layer.path, f"should hold all of {table!r}, and does not")
        return self.layers

    def fill(self, targets: Iterable[Target]) -> None:
        """Reads into the targets. Rows that no layer holds are left as they are."""
        targets = list(targets)
        self.retrying(lambda: self._fill(targets))

    def _fill(self, targets: Sequence[Target]) -> None:
        jobs = (
            (target, source, len(self.layers) == 1)
            for target in targets
            if len(target.ids) and target.out
            for source in self.sources(target.table, target.ids)
            if DELETED not in source.part.arrays
        )
        with contextlib.closing(stream(lambda job: load_block(*job), jobs)) as results:
            for writes in results:  # In order, so that newer layers overwrite older ones.
                for out, at, values in writes:
                    assign(out, at, values)

    def read(self, table: str, ids: Selection, columns: Iterable[str] | None = None) -> Rows:
        """`ids` must all exist: see `existing` and `batches`. Quantized columns come as floats."""
        if not self.layers_of(table)[0].manifest.tables[table].whole:
            return self.completed().read(table, ids, columns)
        schema, out = self.schema(table), {}
        if isinstance(columns, str):
            raise InvalidInputError(f"columns must be a list of names, such as [{columns!r}].")
        for name in schema.columns if columns is None else columns:
            if (column := schema.columns.get(name)) is None:
                raise NotFoundError(
                    f"Table {table!r} has no column {name!r}. It has {list(schema.columns)}."
                )
            try:
                out[name] = np.empty((len(ids), *column.shape), numpy_dtype(column.dtype))
            except (MemoryError, ValueError):
                raise InvalidInputError(
                    f"{len(ids):,} rows of {table!r} do not fit in memory. Use read_batches."
                ) from None
        self.fill([Target(table, ids, out)])
        return Rows(as_ids(ids), {n: dequantize(a, schema.columns[n]) for n, a in out.items()})

    def existing(self, table: str, ids: Ids | None = None) -> Selection:
        """Those of the sorted `ids` that the table has, or all that it has."""
        rows = self.schema(table).rows
        if ids is None:
            found = [np.empty(0, np.int64), *self._keys(table)] if rows is None else None
            return np.concatenate(found) if found else range(rows or 0)
        if rows is None:
            return self._survivors(table, ids)
        if len(ids) and not 0 <= ids[0] <= ids[-1] < rows:
            outside = ids[0] if ids[0] < 0 else ids[-1]
            raise InvalidInputError(f"Table {table!r} has ids 0 to {rows - 1}, and no {outside}.")
        return ids

    def count(self, table: str) -> int:
        rows = self.schema(table).rows
        return sum(map(len, self._keys(table))) if rows is None else rows

    def batches(self, table: str, size: int, within: range | None = None) -> Iterator[Selection]:
        """A table's ids in order, `size` at a time, in bounded memory."""
        if (rows := self.schema(table).rows) is not None:
            ids = (
                range(rows)
                if within is None
                else range(max(within.start, 0), min(within.stop, rows))
            )
            yield from (ids[start : start + size] for start in range(0, len(ids), size))
            return
        held = np.empty(0, np.int64)
        for keys in self._keys(table, within):
            held = np.concatenate([held, keys])
            while len(held) >= size:
                yield held[:size].copy()
                held = held[size:]
        if len(held):
            yield held

    def mentioned(self, wanted: Sequence[tuple[str, range]]) -> list[Ids]:
        """For each fixed table and range, the sorted ids in it that the layers hold."""
        jobs = [(at, source) for at, pair in enumerate(wanted) for source in self.sources(*pair)]
        found: list[list[Ids]] = [[] for _ in wanted]
        for (at, _), ids in zip(
            jobs, run_all(lambda job: job[1].ids(again=True), jobs), strict=True
        ):
            found[at].append(as_ids(ids)[match(ids, wanted[at][1])[0]])
        return [merged(arrays) for arrays in found]

    def _survivors(self, table: str, within: Selection) -> Ids:
        ids, deleted = self.retrying(lambda: last_events(self.sources(table, within), within))
        return ids[~deleted]

    def _keys(self, table: str, within: range | None = None) -> Iterator[Ids]:
        """A keyed table's ids in order, a bounded number at a time."""
        for stretch in stretches(self.sources(table, within), within):
            yield self._survivors(table, stretch)

    def sources(self, table: str, within: Selection | None) -> Iterator[Source]:
        for layer in self.layers_of(table):
            for part in layer.manifest.tables[table].parts:
                for index, block in enumerate(part.blocks):
                    if within is not None:
                        overlap = between(within, block.first, block.last)
                        if overlap.start == overlap.stop:
                            continue
                    yield Source(layer, table, part, index, self._cache)
