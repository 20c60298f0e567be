"""Fetches and verifies what takes a serving model from one version to another."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from deltastore.errors import DamagedStoreError, UnsupportedError
from deltastore.loading import planner as matching
from deltastore.loading.options import Wishes
from deltastore.loading.planner import Matching, refusal
from deltastore.loading.rows import Binding, load_shards, stored_rows
from deltastore.model.live_model import LiveModel
from deltastore.storage.dtypes import Array, Ids
from deltastore.storage.parallel import run_all
from deltastore.store.format.records import Record
from deltastore.store.format.schema import WEIGHT
from deltastore.store.read.history import History
from deltastore.store.read.layer import Layer
from deltastore.store.read.snapshot import Snapshot
from deltastore.store.selection import Selection, match, shift
from deltastore.tables.tensors import Action

_Piece = tuple[Binding, Selection, dict[str, Array]]
_WORTH_A_THREAD = 1 << 20


@dataclass(frozen=True)
class Updater:
    """`budget` is the most memory that a full reload may take beside the model."""

    model: LiveModel
    wishes: Wishes
    budget: int | None

    def prepare(self, history: History, current: Record | None, target: Record) -> Action:
        """The action fails only if it streams, as a first load does and one past the budget."""
        if (
            current
            and current.store == target.store
            and target.base <= current.number < target.number
        ):
            try:
                if update := self._from_deltas(history, current, target):
                    return update
            except DamagedStoreError:  # Pruned, most likely. If not, the full chain says so too.
                pass
        snapshot = Snapshot.open(history, target)
        found = self._match(snapshot)
        if current is not None and self._fits(found.bindings):
            return self._staged(found, _whole(snapshot, found.bindings))
        for binding in found.bindings if current else ():  # A dry run, so that failure is unlikely.
            for ids in binding.windows(snapshot):
                stored_rows(snapshot, [(binding, ids)])

        def apply() -> None:
            load_shards(snapshot, found.bindings)
            for action in found.actions:
                action()

        return apply

    def _from_deltas(self, history: History, current: Record, target: Record) -> Action | None:
        records = history.records(current.number + 1, target)
        history.check_link(current, records[0])
        layers = run_all(lambda record: Layer.open(history.folder, record.layer), records)
        deltas = Snapshot(
            target, layers, None, functools.cache(lambda: Snapshot.open(history, target))
        )
        found, whole, changed = self._match(deltas), [], []
        for binding in found.bindings:
            if deltas.layers_of(binding.table)[0].manifest.tables[binding.table].whole:
                whole.append(binding)
            else:
                changed.append(binding)
        if not self._fits(whole):
            return None
        mentioned = deltas.mentioned([(b.table, b.shard.region.rows) for b in changed])
        complete, partial = [], []
        for binding, ids in zip(changed, mentioned, strict=True):
            covered, start = _covered(deltas, binding.table, ids), binding.shard.region.rows.start
            complete.append((binding, shift(ids if covered.all() else ids[covered], -start)))
            if not covered.all():
                partial.append((binding, shift(ids[~covered], -start)))
        pieces = _whole(deltas, whole, complete)
        if partial:
            pieces += _fetch(deltas.completed(), partial)
        return self._staged(found, pieces)

    def _fits(self, bindings: Sequence[Binding]) -> bool:
        size = sum(len(binding.shard.region.rows) * binding.row_bytes for binding in bindings)
        return self.budget is None or size <= self.budget

    def _match(self, snapshot: Snapshot) -> Matching:
        found = matching.match(snapshot, self.model, self.wishes)
        if found.unfit:
            raise refusal(found.unfit, "Pass tables=, rename= or dense=False.")
        for binding in found.bindings:
            if snapshot.schema(binding.table).keyed or binding.shard.region.keyed:
                raise UnsupportedError(
                    f"Table {binding.table!r} is keyed, and a model cannot follow its deletions. "
                    "Leave it out of tables=, and apply DeltaStore.changes() to its server."
                )
        return found

    def _staged(self, found: Matching, pieces: Sequence[_Piece]) -> Action:
        in_parallel, in_turn = list[_Piece](), list[_Piece]()
        for piece in pieces:
            binding, ids, _ = piece
            large = len(ids) * binding.row_bytes > _WORTH_A_THREAD
            in_memory = large and binding.shard.view(range(0)) is not None
            (in_parallel if in_memory else in_turn).append(piece)

        def apply() -> None:
            run_all(_write, in_parallel)  # Requests are waiting.
            for piece in in_turn:
                _write(piece)
            for shard in {binding.shard for binding, _, _ in pieces}:
                shard.written()
            for action in found.actions:
                action()

        for binding in found.bindings:
            binding.shard.flush()
        return apply


def _write(piece: _Piece) -> None:
    binding, ids, values = piece
    binding.shard.write(ids, values)


def _whole(
    snapshot: Snapshot, bindings: Sequence[Binding], more: Sequence[tuple[Binding, Selection]] = ()
) -> list[_Piece]:
    """Large tables go a window at a time, because their floats may dwarf their quantized form.

    `more` rows are fetched along with the small tables.
    """
    small = [b for b in bindings if len(b.shard.region.rows) * 16 <= b.window_rows]
    groups = [[(b, ids)] for b in bindings if b not in small for ids in b.windows(snapshot)]
    groups.append([*more, *((b, ids) for b in small for ids in b.windows(snapshot))])
    return [piece for group in groups for piece in _fetch(snapshot, group)]


def _fetch(snapshot: Snapshot, wanted: Sequence[tuple[Binding, Selection]]) -> list[_Piece]:
    wanted = [pair for pair in wanted if len(pair[1])]
    return [(*pair, rows) for pair, rows in zip(wanted, stored_rows(snapshot, wanted), strict=True)]


def _covered(deltas: Snapshot, table: str, ids: Ids) -> Array:
    """Which rows the deltas hold whole. Column shards need not have saved the same rows."""
    parts = [part for layer in deltas.layers for part in layer.manifest.tables[table].parts]
    if not len(ids) or not any(part.arrays[WEIGHT] for part in parts):
        return np.ones(len(ids), np.bool_)
    width = (0, deltas.schema(table).columns[WEIGHT].shape[0])
    edges = sorted({*width, *itertools.chain(*(part.arrays[WEIGHT] or () for part in parts))})
    held = np.zeros((len(ids), len(edges) - 1), np.bool_)
    for source in deltas.sources(table, ids):
        left, right = map(edges.index, source.part.arrays[WEIGHT] or width)
        held[match(source.ids(again=True), ids)[1], left:right] = True
    return np.asarray(held.all(1))
