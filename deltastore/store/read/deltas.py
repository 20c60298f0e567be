"""Reads only the deltas between two versions, for someone who already has the older one."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial

import numpy as np

from deltastore.storage import Array, Ids
from deltastore.store.format import DELETED, FULL, WEIGHT, Record, Table
from deltastore.store.read.blocks import RowRequest, ids_of
from deltastore.store.read.history import History
from deltastore.store.read.layer import Layer
from deltastore.store.read.pack import Packs
from deltastore.store.read.snapshot import Snapshot, first_layer_from
from deltastore.store.rows import Rows
from deltastore.store.selection import Selection, as_ids, common_ids, merge_sorted


class Deltas(Snapshot):
    """A snapshot whose `layers` start after some earlier version, not at a full layer.

    `fill` gives only what those layers hold. Ask `changed_ids` and `complete_rows` what that is.
    """

    def __init__(self, history: History, record: Record, layers: Sequence[Layer]) -> None:
        super().__init__(record, layers)
        self._store = history
        self._packs = Packs(layers[-1], self._layer_with_dense_of)
        self._earlier_layers: dict[int, Layer] = {}

    @staticmethod
    def between(history: History, old: Record, new: Record) -> "Deltas | None":
        """None if `new` is not reached from `old` by deltas alone."""
        if old.store != new.store or not new.base <= old.number < new.number:
            return None
        records = history.records(old.number + 1, new)
        history.check_link(old, records[0])
        layers = history.folder.map(
            partial(Layer.open, history.folder), [each.layer for each in records]
        )
        return Deltas(history, new, layers)

    @cached_property
    def whole_version(self) -> Snapshot:
        """The newer version, with its whole chain."""
        return Snapshot.open(self._store, self.record)

    def holds_whole(self, table: str) -> bool:
        return self.layers_of(table)[0].manifest.tables[table].whole

    def read(self, table: str, ids: Selection, columns: Iterable[str] | None = None) -> Rows:
        """Unlike `fill`, it goes to the whole chain for rows that the deltas may lack."""
        if self.holds_whole(table):
            return super().read(table, ids, columns)
        return self.whole_version.read(table, ids, columns)

    def changed_ids(self, wanted: Sequence[tuple[str, range]]) -> list[Ids]:
        """For each table and range of its ids, the sorted ones that the deltas hold."""
        jobs = [(at, block) for at, pair in enumerate(wanted) for block in self.blocks(*pair)]
        fetched = ids_of([block for _, block in jobs], keep_cached=True)
        found: list[list[Ids]] = [[] for _ in wanted]
        for (at, _), ids in zip(jobs, fetched, strict=True):
            inside, _, _ = common_ids(ids, wanted[at][1])
            found[at].append(as_ids(ids)[inside])
        return [merge_sorted(arrays) for arrays in found]

    def complete_rows(self, table: str, ids: Ids) -> Array:
        """For each changed id, whether the deltas hold all of the row's weights.

        They may not, because a table's column shards need not have saved the same rows.
        """
        parts = [part for layer in self.layers for part in layer.parts(table, ids)]
        spans = [span for part in parts if (span := part.arrays.get(WEIGHT)) is not None]
        if not len(ids) or not spans:
            return np.ones(len(ids), np.bool_)
        everything = (0, self.schema(table).columns[WEIGHT].width)
        edges = sorted({*everything, *itertools.chain(*spans)})
        held = np.zeros((len(ids), len(edges) - 1), np.bool_)
        for block in self.blocks(table, ids):
            left, right = block.part.arrays[WEIGHT] or everything
            _, rows, _ = common_ids(block.ids(keep_cached=True), ids)
            held[rows, edges.index(left) : edges.index(right)] = True
        return np.asarray(held.all(1))

    def _layer_with_dense_of(self, version: int) -> Layer:
        if version >= self.layers[0].number:
            return first_layer_from(self.layers, version)
        # A prune may have taken that version's layer, but only once a later one was compacted.
        if version not in self._earlier_layers:
            history, compacted = self._store, self._last_compacted
            record = history.record(max(compacted, version))
            ref = history.layer_of(record) if compacted >= version else record.layer
            self._earlier_layers.setdefault(version, Layer.open(history.folder, ref))
        return self._earlier_layers[version]

    @cached_property
    def _last_compacted(self) -> int:
        return max((n for n in self._store.numbers(FULL) if n <= self.record.number), default=0)

    def _without_whole_layer(self, table: str) -> Sequence[Layer]:
        return self.layers


class Tail(Deltas):
    """What a merged layer holds: a chain's layers from position `start` on, but for the last.

    Its tables are those that the last layer does not hold whole, and its rows those in its layers.
    """

    def __init__(self, history: History, snapshot: Snapshot, start: int) -> None:
        *layers, last = snapshot.layers
        super().__init__(history, snapshot.record, layers[start:])
        self._from_the_start = Snapshot(snapshot.record, layers)
        entries = last.manifest.tables.items()
        self._tables = {name: entry.schema for name, entry in entries if not entry.whole}

    @property
    def tables(self) -> dict[str, Table]:
        return self._tables

    def most_rows(self, table: str) -> int:
        """Column shards need not have saved the same rows, so each one's count."""
        parts = (part for layer in self.layers_of(table) for part in layer.parts(table))
        rows = sum(part.rows for part in parts if DELETED not in part.arrays)
        return min(rows, self.schema(table).rows or rows)

    def batches(self, table: str, size: int, within: range | None = None) -> Iterator[Selection]:
        if self.holds_whole(table):
            return super().batches(table, size, within)
        return self._held_batches(table, size, within)

    def deleted(self, table: str) -> Ids:
        blocks = self.blocks(table, None)
        ids = merge_sorted([as_ids(block.ids()) for block in blocks if block.holds_tombstones])
        return (
            np.setdiff1d(ids, self._undeleted(table, ids), assume_unique=True) if len(ids) else ids
        )

    def fill(self, requests: Iterable[RowRequest]) -> None:
        for request in requests:
            ids, table = request.ids, request.table
            complete = self.holds_whole(table) or self.complete_rows(table, as_ids(ids)).all()
            Snapshot.fill(self if complete else self._from_the_start, [request])
