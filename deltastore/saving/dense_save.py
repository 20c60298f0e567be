"""One rank's dense state on its way through a save.

The leader writes every entry. Another rank writes only those in which it differs from the leader.
`dense_changes.py` finds what part of an entry has changed since the baseline.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import partial

from deltastore.ranks import Ranks
from deltastore.saving.copying import borrow
from deltastore.saving.decision import Baseline
from deltastore.saving.dense_changes import DenseScan, EntryToSave, SavedEntry, SettledEntry
from deltastore.saving.finiteness import Finiteness
from deltastore.saving.tracked_model import TrackedModel
from deltastore.storage import Array, Folder
from deltastore.store.format import (
    ABSENT,
    OPTIMIZER,
    RANDOM,
    SHARDED,
    STATE,
    Encoded,
    Patched,
    Tagged,
    encode_tagged,
    name_in_model,
    number_of_layer,
    tag_of,
    weight_key,
    with_large_value_as_array,
)
from deltastore.store.read import History, Snapshot
from deltastore.store.write import Draft, LayerWriter
from deltastore.trackers import Scan


class DenseSave:
    """A `SaveJob` calls the methods in the order that they have here.

    After `write`, `saved` is what the next save compares with.
    """

    def __init__(
        self,
        draft: Draft,
        baseline: Baseline | None,
        model: TrackedModel,
        ranks: Ranks,
        folder: Folder,
    ) -> None:
        self._baseline, self._model, self._ranks, self._folder = baseline, model, ranks, folder
        self._number, self._format = number_of_layer(draft.path), draft.format
        self._before = baseline.dense if baseline and not draft.full and draft.format > 1 else {}
        self._for_leader: set[str] = set()
        self._settled: dict[str, SettledEntry] = {}
        self.saved: dict[str, SavedEntry] = {}

    def start_scan(self, scan: Scan, entries: Mapping[str, Encoded]) -> DenseScan:
        if self._format >= 3:
            own = (key for key in entries if key.startswith(STATE) or key.endswith("_extra_state"))
            entries = {**entries, **{key: with_large_value_as_array(entries[key]) for key in own}}
        if not self._ranks.is_leader:
            self._for_leader = _keys_for_leader(self._model, entries)
        before = {key: entry for key, entry in self._before.items() if key not in self._for_leader}
        return DenseScan(scan, entries, before, self._format)

    def settle(self, copied: Mapping[str, EntryToSave]) -> dict[str, Encoded]:
        """Finishes comparing, in the background. Returns the entries that the leader may lack."""
        for key, entry in copied.items():
            self._settled[key] = SettledEntry.of(entry, self._number)
        return {key: Encoded(copied[key].node, copied[key].arrays) for key in self._for_leader}

    def complete_leader(self, sent: Sequence[Mapping[str, Encoded]]) -> dict[str, bytes]:
        """Takes what `settle` returned on each rank. Returns a digest of each of its entries."""
        if len(sent) == 1:
            return {}  # Nobody would compare them.
        scan, entries = Scan(), {key: entry for each in sent for key, entry in each.items()}
        dense_scan = DenseScan(scan, entries, self._before, self._format)
        scan.run()
        for key, entry in dense_scan.changes().items():
            self._settled[key] = SettledEntry.of(entry.copied(borrow), self._number)
        return {key: entry.digest for key, entry in self._settled.items()}

    def write(
        self, writer: LayerWriter, leader_has: Mapping[str, bytes], finiteness: Finiteness
    ) -> set[str]:
        """Returns the keys of the entries that have turned NaN or infinite."""
        entries: dict[str, Encoded | Patched] = {}
        for key, entry in self._settled.items():
            if not self._ranks.is_leader and entry.digest == leader_has.get(key):
                saved = entry.left_to_rank_0()
            else:
                stored = partial(self._stored_arrays, key)
                entries[key], saved = entry.to_write(self._number, self._format, stored)
            if saved is not None:
                self.saved[key] = saved
        before, trained = (
            self._baseline.record.not_finite if self._baseline else (),
            self._model.live.requires_grad,
        )
        turned = finiteness.turned_dense(entries, trained, before, self._ranks.rank)
        if not self._ranks.is_leader:
            for key in sorted(leader_has.keys() - self._settled.keys()):
                if not self._model.live.entry_is_elsewhere(key):
                    entries[key] = encode_tagged(Tagged(ABSENT, None), key)
            # A restore on another world size warns of these. The others differ by design.
            unsharded = (key for key, entry in entries.items() if tag_of(entry.node) != SHARDED)
            writer.varying += [key for key in unsharded if key != RANDOM]
        if entries:
            writer.add_dense(self._ranks.rank, entries)
        return turned

    def drop_copies(self) -> None:
        self._settled.clear()

    def _stored_arrays(self, key: str, own: bool) -> Sequence[Array]:
        assert self._baseline is not None
        del self._baseline.dense[key]  # If the store cannot be read, the next save copies it whole.
        snapshot = Snapshot.open(History.open(self._folder), self._baseline.record)
        rank = self._ranks.rank if own else 0
        return snapshot.retrying(lambda: snapshot.pack(rank).entry_arrays(key))


def _keys_for_leader(model: TrackedModel, keys: Collection[str]) -> set[str]:
    """Those that go with a table or a module that the leader may not hold."""
    tables = [s.region.table for s, _ in model.shards if s.region.is_first and model.writes(s)]
    of_tables = {OPTIMIZER + weight_key(table) for table in tables}
    modules = map(model.live.local_module_of, tables)
    prefixes = tuple({prefix for prefix in modules if prefix is not None})
    return {k for k in keys if k in of_tables or (name_in_model(k) or "").startswith(prefixes)}
