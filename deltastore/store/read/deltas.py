"""Reads only the deltas between two versions, for someone who already has the older one."""

import itertools
from collections.abc import Iterable, Sequence
from functools import cache, cached_property, partial

import numpy as np

from deltastore.storage import Array, Ids, run_all
from deltastore.store.format import FULL, WEIGHT, Record
from deltastore.store.read.blocks import StoredBlock, fetched_together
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
        self._packs = Packs(layers[-1], cache(self._layer_with_dense_of))

    @staticmethod
    def between(history: History, old: Record, new: Record) -> "Deltas | None":
        """None if `new` is not reached from `old` by deltas alone."""
        if old.store != new.store or not new.base <= old.number < new.number:
            return None
        records = history.records(old.number + 1, new)
        history.check_link(old, records[0])
        layers = run_all(partial(Layer.open, history.folder), [each.layer for each in records])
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
        blocks = fetched_together([(block, ()) for _, block in jobs])
        fetched = run_all(
            partial(StoredBlock.ids, keep_cached=True), blocks, local=self._store.folder.is_local
        )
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
        history, compacted = self._store, self._last_compacted
        record = history.record(max(compacted, version))
        ref = history.layer_of(record) if compacted >= version else record.layer
        return Layer.open(history.folder, ref)

    @cached_property
    def _last_compacted(self) -> int:
        return max((n for n in self._store.numbers(FULL) if n <= self.record.number), default=0)

    def _without_whole_layer(self, table: str) -> Sequence[Layer]:
        return self.layers
