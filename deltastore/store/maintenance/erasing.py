"""Takes chosen rows out of every layer of a store, beside readers, compactions and copies.

The store's count of erasures rises at each step. A compaction or a merge that sees it rise gives
up, since it may hold the rows. The version that an erasure ends with tells followers to look again.
"""

import itertools
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from deltastore.errors import (
    DamagedStoreError,
    InvalidInputError,
    LostStoreError,
    StorageError,
    UnsupportedError,
)
from deltastore.storage import Ids
from deltastore.store.format import (
    FULL,
    LAYER_NAME,
    LAYERS,
    LOG_INDEX,
    MERGED,
    LayerRef,
    Record,
    number_of_layer,
)
from deltastore.store.maintenance.layer_copies import note_erasures
from deltastore.store.maintenance.pruning import prune_store, sweep_lost_saves
from deltastore.store.maintenance.retention import Retention, needed_numbers
from deltastore.store.maintenance.reverting import check_chosen
from deltastore.store.maintenance.rollback import as_the_writer, commit_no_rows
from deltastore.store.maintenance.scrubbing import DenseScrub, scrubbed_blocks, scrubbed_lookups
from deltastore.store.read import History, Layer, Snapshot, tables_of
from deltastore.store.selection import merge_sorted
from deltastore.store.write import Committer, Replacement, settle

log = logging.getLogger("deltastore")


@dataclass(frozen=True)
class Erased:
    """What an erasure did, or in a dry run would do.

    Attributes:
        rows: By table, how many ids or slots had something to erase.
        layers: How many layers held some of them.
        untouched: Dense entries that have as many rows as a table, and so may be copies of it.
    """

    rows: dict[str, int]
    layers: int
    untouched: list[str]


def erase_rows(
    history: History,
    rows: Mapping[str, Ids],
    *,
    raw: bool,
    dry_run: bool = False,
    committer: Committer | None = None,
) -> Erased:
    """With the `committer` of a running job, that job stays the store's writer."""
    history.check_identity()
    history.check_not_being_copied_to()
    erasure = _Erasure(history, rows, raw)
    erasure.check()
    if dry_run:
        for ref in erasure.layers():
            erasure.scrub(Layer.open(history.folder, ref), None)
        return erasure.result()
    if committer is None:
        as_the_writer(history, erasure.run)
    else:
        erasure.run(committer)
    sweep_lost_saves(history)
    prune_store(history, Retention())
    result = erasure.result()
    log.info("Erased %d rows from %d layers.", sum(result.rows.values()), result.layers)
    return result


def check_can_erase(history: History) -> None:
    if history.identity.format < 3:
        raise UnsupportedError(
            f"{history.folder} has format {history.identity.format}, whose readers would take an "
            f"erasure for damage. Update them, and run `{history.folder.command('upgrade')}`."
        )


class _Erasure:
    def __init__(self, history: History, rows: Mapping[str, Ids], raw: bool) -> None:
        self._history, self._folder, self._rows, self._raw = history, history.folder, rows, raw
        self._is_log = history.identity.kind == "tracker"
        self._found: dict[str, list[Ids]] = {table: [] for table in rows}
        self._done, self._changed = set[LayerRef](), set[LayerRef]()
        self._untouched: set[str] = set()

    def check(self) -> None:
        """A table or an id that the newest version lacks may still be in an older one."""
        history = self._history
        check_can_erase(history)
        newest = Snapshot.open(history, history.resolve())
        for table, ids in self._rows.items():
            name = table + LOG_INDEX if self._is_log else table
            older = (tables_of(history, record) for record in _lazily_reversed(history.kept))
            errors = []
            for tables in itertools.chain([newest.tables], older):
                try:
                    if name in tables:
                        check_chosen(tables[name], table, ids, raw=self._raw)
                        break
                except InvalidInputError as error:
                    errors.append(error)
            else:
                newest.schema(name)
                raise errors[0]

    def run(self, committer: Committer) -> Record:
        history, folder = self._history, self._folder
        while True:
            layers = self.layers()
            for ref in layers:
                self._erase_from(ref)
            # Whoever is writing one of these has begun before the count rises, and will give up.
            unmarked = self._unmarked(layers)
            if unmarked or self._changed:
                self._note_step()
            for path in set(unmarked) & set(self._unmarked(self.layers())):
                folder.remove(path)
            if self._done.issuperset(self.layers()):
                break
            if committer.was_overtaken():
                raise LostStoreError(f"Another writer has committed to {folder}. Erase again.")
        parent, count = committer.parent, history.erasures()
        assert parent is not None
        in_flight = any(
            number_of_layer(n) > parent.number
            for n in folder.names(LAYERS)
            if re.match(LAYER_NAME, n)
        )
        if parent.erasures == count and not in_flight:
            return parent
        return commit_no_rows(Snapshot.open(history, parent), committer, erasures=count)

    def layers(self) -> list[LayerRef]:
        """All that are there, and that a record or a marker points to."""
        history, newest = self._history, self._history.resolve().number
        names = {name for name in self._folder.names(LAYERS) if re.match(LAYER_NAME, name)}
        compacted, kept = history.numbers(FULL), history.kept()
        needed = needed_numbers(kept, compacted) | {record.number for record in kept}
        numbers = sorted(n for n in set(map(number_of_layer, names)) & needed if n <= newest)
        records = self._folder.map(history.record, numbers)
        markers = (history.compacted(each) for each in records if each.number in compacted)
        refs = [*(each.layer for each in records), *(each.layer for each in markers if each)]
        merged = (history.merged(merge, None) for merge in history.merges())
        return [*(ref for ref in refs if ref.name in names), *filter(None, merged)]

    def scrub(self, layer: Layer, replacement: Replacement | None) -> None:
        find = scrubbed_lookups if self._is_log else scrubbed_blocks
        for new in find(layer, self._rows, raw=self._raw):
            block = new.block
            table = block.table.rpartition("/")[0] if self._is_log else block.table
            if not self._is_log or block.table.startswith(
                f"{table}/{'raw_ids' if self._raw else 'states'}"
            ):
                self._found[table].append(new.erased)
            self._changed.add(layer.ref)
            if replacement is not None:
                replacement.replace_block(block.table, block.part, block.index, new.arrays, new.ids)
        for rank in layer.pack_ranks:
            dense = DenseScrub(layer, rank, self._rows, raw=self._raw)
            self._untouched |= dense.untouched
            for index, values in dense.chunks():
                self._changed.add(layer.ref)
                if replacement is not None:
                    replacement.replace_dense_chunk(layer.pack(rank), index, values)

    def result(self) -> Erased:
        untouched = sorted(self._untouched)
        if untouched:
            log.warning(
                "The dense state %s is shaped like a table. It is not erased.", untouched[:5]
            )
        counts = {table: len(merge_sorted(ids)) for table, ids in self._found.items()}
        return Erased(counts, len(self._changed), untouched)

    def _erase_from(self, ref: LayerRef) -> None:
        if ref in self._done:
            return
        try:
            layer = Layer.open(self._folder, ref)
            if layer.manifest.moved:  # An erasure before this one was killed.
                settle(layer, self._note_step)
                layer = Layer.open(self._folder, ref)
            self.scrub(layer, replacement := Replacement(layer))
            if ref in self._changed:
                self._note_step()  # So that a kill after the next line is not forgotten.
            if replacement.commit() is not None:
                self._note_step()
                layer = Layer.open(self._folder, ref)
            settle(layer, self._note_step)
        except (DamagedStoreError, StorageError) as error:
            if isinstance(error, DamagedStoreError) and self._is_replaced(ref):
                self._folder.remove(ref.path)
            elif ref in self.layers():  # Or else a prune has taken it.
                raise
        self._done.add(ref)

    def _is_replaced(self, ref: LayerRef) -> bool:
        """Whether it is the layer of a save, whose version has since been compacted."""
        record = self._history.record(number_of_layer(ref.name))
        return record.layer == ref and self._history.layer_of(record) != ref

    def _unmarked(self, marked: list[LayerRef]) -> list[str]:
        """The compactions and merges that are under way, or were killed."""
        compactions = [f"{LAYERS}/{n}" for n in self._folder.names(LAYERS) if "-full-" in n]
        merges = [f"{MERGED}/{n}" for n in self._folder.names(MERGED) if not n.endswith(".json")]
        return sorted({*compactions, *merges} - {ref.path for ref in marked})

    def _note_step(self) -> None:
        note_erasures(self._history, self._history.erasures() + 1)


def _lazily_reversed(records: Callable[[], list[Record]]) -> Iterator[Record]:
    yield from reversed(records())
