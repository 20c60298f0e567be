"""The routine that keeps a growing store sound, quick to read and cheap to hold."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from deltastore.errors import DamagedStoreError, DeltaStoreError, NotFoundError, StorageError
from deltastore.storage import Folder, Spread, is_within, run_all
from deltastore.store.format import (
    ERASURES,
    FULL,
    MAX_RECORD_BYTES,
    MERGED,
    VERSIONS,
    Chain,
    Identity,
    LayerRef,
    Record,
    numbered,
)
from deltastore.store.maintenance.compaction import compact_version, compaction_is_due
from deltastore.store.maintenance.merging import Weight, merge_layers, stale_merges, start_of_merge
from deltastore.store.maintenance.pruning import Pruner, sweep_lost_saves
from deltastore.store.maintenance.repair import discard_if_derived
from deltastore.store.maintenance.retention import Retention, chain_starts
from deltastore.store.read import Layer, list_layer
from deltastore.store.results import Progress
from deltastore.store.write import MendingHistory, OutdatedError

log = logging.getLogger("deltastore")

_WORTH_REWRITING = 0.1  # The share of a full layer that a compaction must free.
_MOST_CACHED_RECORDS = 4096
_SWEEP_EVERY = 256
_LEAST_CHECKED, _MOST_CHECKED = 4 << 20, 64 << 20  # In a round.
_REQUEST_BYTES = 256 << 10


class Maintainer:
    """Makes a round of upkeep after each save, or at intervals. One thread uses it at a time.

    Without `shortens` it only prunes. `progress` hears from all long work, and may raise to end it.

    Attributes:
        broken: The `base` of the versions that it has found to rest on damage.
        length: A recent version's number, and how many layers a restore of it reads.
    """

    def __init__(
        self,
        folder: Folder,
        identity: Identity,
        retention: Retention,
        *,
        shortens: bool = True,
        progress: Progress | None = None,
        spread: Spread | None = None,
    ) -> None:
        self._history = MendingHistory(folder, identity)
        self._retention, self._shortens = retention, shortens
        self.progress, self._spread = progress, spread
        self._weights: dict[LayerRef, Weight] = {}
        self._unchecked: Iterator[int] = iter(())
        self._credit = self._rounds = 0
        self._erasures: bytes | None = None
        self._damaged_path, self._left_as_they_are = "", set[int]()
        self.broken: int | None = None
        self.length: tuple[int, int] | None = None
        self.damage_found = 0

    def note(self, record: Record) -> None:
        """Tells it of a record that it need not read before it can mend it."""
        self._history.remember(numbered(VERSIONS, record.number), record)

    def make_round(self) -> Record | None:
        """Returns the version whose chain it has shortened, if any.

        Each step runs whatever the others have met: on a full disk, the last is what may help.
        """
        history, failures, shortened = self._history, [], []
        if history.cache is None or len(history.cache) > _MOST_CACHED_RECORDS:
            history.cache = {}
        history.check_identity()
        self._has_seen_an_erasure()
        steps: list[Callable[[], object]] = [self._see_if_repaired]
        if self._shortens:
            steps += [self._sweep, lambda: shortened.append(self._shorten()), self._check_some]
        if self._retention.has_rules:
            steps += [self._prune, self._compact_old_versions]
        for step in steps:
            try:
                try:
                    step()
                except (DamagedStoreError, OutdatedError, StorageError) as error:
                    if self._has_seen_an_erasure():
                        continue  # That explains it.
                    if not isinstance(error, DamagedStoreError):
                        raise
                    self._meet(error)
            except DeltaStoreError as error:
                failures.append(error)
        self._rounds += 1
        if failures:
            raise failures[0]
        return shortened[0] if shortened else None

    def _has_seen_an_erasure(self) -> bool:
        """Since it was last asked. If so, it forgets the layers that it had open."""
        before, self._erasures = (
            self._erasures,
            self._history.folder.get(ERASURES, MAX_RECORD_BYTES),
        )
        if before != self._erasures:
            self._unchecked = iter(())
        return before != self._erasures

    def sweep_merges(self, *, unfinished_too: bool = False) -> None:
        """Those that a round has replaced stay until the next, for whoever is reading them."""
        for path in stale_merges(self._history, unfinished_too=unfinished_too):
            self._history.folder.remove(path)

    def _sweep(self) -> None:
        """What is unfinished at the start was most likely left by the process before this one."""
        self._history.check_not_being_copied_to()
        if self._rounds % _SWEEP_EVERY == 0:
            sweep_lost_saves(self._history)
        self.sweep_merges(unfinished_too=self._rounds == 0)

    def _check_some(self) -> None:
        """Reads on through the newest version, about as many bytes as its save has written."""
        newest = self._history.newest()
        if newest is None or newest.base == self.broken:
            return
        allowance = min(max(newest.layer.bytes, _LEAST_CHECKED), _MOST_CHECKED)
        self._credit = min(self._credit, 0) + allowance
        for restart in (False, True):
            if restart:
                self._unchecked = self._checks(newest)
            while self._credit > 0 and (size := next(self._unchecked, None)) is not None:
                self._credit -= size + _REQUEST_BYTES
            if self._credit <= 0:
                return

    def _checks(self, record: Record) -> Iterator[int]:
        """Checks one object at each step, and passes over a layer once it has been merged."""
        history = self._history
        for ref in history.chain(record):
            if ref in self._weights:
                history.check_documents_of(ref)
                objects = list_layer(history.folder, ref).objects
                yield ref.manifest_bytes + _REQUEST_BYTES
                for item in (each for each in objects if each.is_needed):
                    if ref not in self._weights:
                        break
                    item.check()
                    yield item.size

    def _shorten(self) -> Record | None:
        history = self._history
        newest = history.newest()
        if newest is None or newest.base == self.broken:
            return None
        chain = history.chain(newest)
        start = start_of_merge(self._weigh(newest, chain))
        if self._is_worth_compacting(newest, whole_merge_is_due=start == 0):
            try:
                compact_version(history, newest, self.progress, self._spread)
            except NotFoundError:  # Someone else compacted a later version, and pruned this one.
                return None
        elif start is not None:
            merge_layers(history, newest, chain, start, self.progress, self._spread)
        else:
            return None
        self._weigh(newest, history.chain(newest))
        return newest

    def _weigh(self, newest: Record, chain: list[LayerRef]) -> list[Weight]:
        def weigh(ref: LayerRef) -> Weight:
            return Weight.of(Layer.open(self._history.folder, ref), is_first=ref == chain[0])

        new = [ref for ref in chain if ref not in self._weights]
        known = self._weights | dict(zip(new, run_all(weigh, new), strict=True))
        self._weights, self.length = {ref: known[ref] for ref in chain}, (newest.number, len(chain))
        return list(self._weights.values())

    def _is_worth_compacting(self, newest: Record, *, whole_merge_is_due: bool) -> bool:
        """A compacted layer stays for as long as its version. It pays where a prune can follow."""
        history = self._history
        chain = Chain(newest.spans, history.numbers(FULL))
        pruned = history.expiry().ranges
        if not any(
            first < each.stop and last >= each.start
            for first, last in pruned
            for each in chain.ranges
        ):
            return False
        return whole_merge_is_due or compaction_is_due(history.chain(newest, merges=()))

    def _prune(self) -> None:
        pruner = Pruner(self._history, self._retention, self.progress, self._spread)
        try:
            pruner.run()
        finally:
            for error in pruner.damage:
                self._meet(error)

    def _compact_old_versions(self) -> None:
        """Old versions, such as the best, whose full layer could take the place of a long chain."""
        history = self._history
        kept = history.kept() if self._shortens else []
        starts = chain_starts(kept, history.numbers(FULL))
        # The chains of the last few go by themselves.
        seen = {starts[record.number] for record in kept[-(self._retention.keep_last or 1) :]}
        for record in kept:
            start, number = starts[record.number], record.number
            if start not in seen and number - start > 1 and number not in self._left_as_they_are:
                try:
                    self._compact_if_it_frees_much(record)
                except DamagedStoreError as error:
                    self._left_as_they_are.add(number)
                    self.damage_found += 1
                    log.warning("Version %d is damaged: %s", number, error)
            seen.add(start)

    def _compact_if_it_frees_much(self, record: Record) -> None:
        full, *deltas = self._history.chain(record, merges=())
        if sum(ref.bytes for ref in deltas[:-1]) > _WORTH_REWRITING * full.bytes:
            with contextlib.suppress(NotFoundError):  # Another prune has dropped it.
                compact_version(self._history, record, self.progress, self._spread)
            self._prune()

    def _meet(self, error: DamagedStoreError) -> None:
        """Raises the error, unless it can be mended or a full save would leave it behind."""
        history = self._history
        if discard_if_derived(history, error.path):
            self.damage_found += 1
            log.warning(
                "%s in %s %s. It will be made again.", error.path, history.folder, error.reason
            )
            return
        newest = history.newest()
        if newest is None or newest.base == self.broken:
            return
        try:
            rests_on_it = self._layer_with(error.path, newest) is not None
        except DamagedStoreError:
            rests_on_it = True
        if not rests_on_it:
            if is_within(error.path, MERGED):
                return  # Someone else has replaced it.
            raise error
        self.damage_found += 1
        self.broken, self._damaged_path = newest.base, error.path
        log.error(
            "Version %d rests on damage, and the next save must be full: %s", newest.number, error
        )

    def _layer_with(self, path: str, record: Record) -> LayerRef | None:
        layers = {*self._history.chain(record), *self._history.chain(record, merges=())}
        return next((ref for ref in layers if is_within(path, ref.path)), None)

    def _see_if_repaired(self) -> None:
        newest = self._history.newest() if self.broken is not None else None
        if newest is not None and newest.base == self.broken:
            with contextlib.suppress(DamagedStoreError):
                ref = self._layer_with(self._damaged_path, newest)
                for item in list_layer(self._history.folder, ref).objects if ref else ():
                    if item.path == self._damaged_path:
                        item.check()
                self.broken = None
