"""Mends a damaged store: from a mirror, from what the rest of it says, or by going back.

All is first tried on a view of the store that only pretends to change. So a dry run tells the
truth, and a copy from the mirror is taken only if it is sound.
"""

import contextlib
import hashlib
import operator
import re
import time
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import get_args

from msgspec import Struct
from msgspec.structs import replace

from deltastore.errors import ConflictError, DamagedStoreError, NotFoundError, UnsupportedError
from deltastore.storage import Folder, Overlay, is_within
from deltastore.store.format import (
    ERASURES,
    EXPIRED,
    FORMAT,
    FULL,
    HEAD,
    IDENTITY,
    LAYER_NAME,
    LAYERS,
    MAX_MANIFEST_BYTES,
    MAX_RECORD_BYTES,
    MERGED,
    RANDOM,
    TAGS,
    TAGS_HEAD,
    VERSIONS,
    Chain,
    Compacted,
    Expiry,
    Head,
    Identity,
    Kind,
    LayerRef,
    Merge,
    Record,
    Tags,
    number_of_layer,
    numbered,
    parse_checked,
    with_checksum,
)
from deltastore.store.maintenance.compaction import compact_version
from deltastore.store.maintenance.merging import stale_merges
from deltastore.store.maintenance.pruning import record_expiry
from deltastore.store.maintenance.rollback import roll_back
from deltastore.store.maintenance.tagging import untag_version
from deltastore.store.maintenance.verification import Report, Verifier, read_back
from deltastore.store.read import History, Snapshot, not_abandoned
from deltastore.store.results import Progress


@dataclass(frozen=True)
class Repaired:
    """What a repair did, or in a dry run would do.

    Attributes:
        copied: The paths of the objects that came from the mirror.
        rebuilt: For each other object that was mended, what was done.
        rolled_back_to: The version that became the newest, because that was damaged.
        broken: The versions that are still damaged. They are not dropped.
    """

    copied: list[str]
    rebuilt: dict[str, str]
    rolled_back_to: int | None
    broken: list[int]


def repair_store(
    folder: Folder, mirror: Folder | None, dry_run: bool, progress: Progress | None
) -> Repaired:
    repair = _Repair(folder, History.open(mirror) if mirror else None, progress)
    report = repair.mend()
    damage = _Damage(report)
    flawed = repair.plan_compactions(report, damage)
    target = repair.version_to_go_back_to(flawed)
    if not dry_run:
        repair.view.apply()
        history = History.open(folder)
        for record in reversed(repair.to_compact):  # One would make a later one's merge unusable.
            _compact_past(history, record, damage, progress)
        if target is not None and _has_healed(history, repair.newest):
            target = None
        if target is not None:
            _compact_past(history, roll_back(history, target, progress), damage, progress)
        for merge in damage.merges:
            folder.remove(merge.marker_path)
        for path in stale_merges(history) if damage.merges else ():
            folder.remove(path)
    number, broken = target.number if target else None, sorted({*report.broken, *flawed})
    return Repaired(sorted(repair.copied), repair.rebuilt, number, broken)


class _Damage:
    """The layers that are left with a damaged object.

    A version may restore all the same, if it needs nothing from that object, or has a merged layer.
    But it can be neither copied nor erased from.
    """

    def __init__(self, report: Report) -> None:
        self.saved, self.compacted = set[int](), set[int]()
        self.merges = set[Merge]()
        for problem in report.problems:
            place, name, *_ = (*problem.path.split("/"), "")
            if place in (LAYERS, VERSIONS, FULL) and (number := re.match(r"\d+", name)):
                is_compacted = place == FULL or "-full-" in name
                (self.compacted if is_compacted else self.saved).add(int(number[0]))
            elif place == MERGED and (merge := Merge.named(name)):
                self.merges.add(merge)

    def is_under(self, record: Record, compacted: Collection[int]) -> bool:
        chain = Chain(record.spans, sorted(compacted))
        own = self.saved - {chain.start} if chain.is_compacted else self.saved
        in_first = chain.is_compacted and chain.start in self.compacted
        return in_first or any(number in chain for number in own)


def _compact_past(
    history: History, record: Record, damage: _Damage, progress: Progress | None
) -> None:
    """A compacted version does without the layer of its save."""
    with contextlib.suppress(NotFoundError):  # It has just been pruned.
        if damage.is_under(record, history.numbers(FULL)):
            compact_version(history, record, progress, even_if_compact=True)
        if record.number in damage.saved and history.compacted(record):
            history.folder.remove(record.layer.path)


def _has_healed(history: History, broken: int) -> bool:
    """A job that is still running may have made a full save meanwhile."""
    newest = history.resolve()
    return newest.spans[0][0] > broken


def discard_if_derived(history: History, path: str) -> bool:
    """Deletes the merged or compacted layer of a damaged object, if its sources are still sound."""
    place, name, *_ = (*path.split("/"), "")
    merge = Merge.named(name) if place == MERGED else None
    try:
        if merge is not None and merge in history.merges():
            marker, chain = merge.marker_path, history.chain(history.record(merge.last + 1), ())
            sources = [ref for ref in chain[:-1] if number_of_layer(ref.name) >= merge.first]
        elif (place == FULL and name[:12].isdigit()) or (place == LAYERS and "-full-" in name):
            number = int(name[:12]) if place == FULL else number_of_layer(name)
            if number not in history.numbers(FULL) or number in history.expiry().anchors:
                return False
            marker = numbered(FULL, number)
            sources = history.chain(history.record(number), (), uncompacted=number)
        else:
            return False
        read_back(history.folder, sources)
    except DamagedStoreError:
        return False
    history.folder.remove(marker)
    history.folder.sync([marker])
    history.folder.remove(f"{place}/{name}")
    return True


class _Repair:
    def __init__(self, folder: Folder, mirror: History | None, progress: Progress | None) -> None:
        self.view, self._mirror = Overlay(folder), mirror
        self.copied: set[str] = set()
        self.rebuilt: dict[str, str] = {}
        self.to_compact: list[Record] = []
        self._history = self._open()
        self._history.check_not_being_copied_to()
        self._verifier = Verifier(self._history, progress=progress)
        if mirror is not None:
            self._check_is_mirror(mirror)

    @property
    def newest(self) -> int:
        return self._verifier.newest

    def mend(self) -> Report:
        """Verifies again after each round, since a mended object may lead to more damage."""
        tried: set[str] = set()
        while True:
            report = self._verifier.run()
            damaged = [problem.path for problem in report.problems]
            bad_copies = self.copied.intersection(damaged)
            for path in bad_copies:
                self.copied.remove(path)
                self.view.undo(path)
            copies = [path for path in damaged if path not in tried and self._copy(path)]
            tried.update(damaged)
            if not bad_copies and not copies and not any(map(self._rebuild, damaged)):
                return report

    def plan_compactions(self, report: Report, damage: _Damage) -> list[int]:
        """So that versions which restore rest on no damage. Returns those that it cannot help."""
        compacted, flawed = set(self._history.numbers(FULL)), []
        for number in report.restorable if report.problems else ():
            record = self._verifier.sound[number]
            if number in compacted and number in damage.compacted:
                flawed.append(number)
            elif number in damage.saved or damage.is_under(record, compacted):
                compacted.add(number)
                self.to_compact.append(record)
                self.rebuilt[numbered(FULL, number)] = f"takes version {number} past the damage"
        self.rebuilt |= {each.marker_path: "was deleted with its layer" for each in damage.merges}
        return flawed

    def version_to_go_back_to(self, flawed: Collection[int]) -> Record | None:
        """It may have been pruned. One that a rollback has abandoned is the last resort."""
        sound, newest = self._verifier.sound, self.newest
        if not newest or (newest in sound and newest not in flawed):
            return None
        if not sound:
            first = self._verifier.problems[0]
            raise DamagedStoreError(
                f"No version of {self.view} restores: {first.path} {first.reason}. Nothing was "
                "changed. Only a mirror that has that object can mend it.",
                *(first.path, first.reason),
            )
        live = not_abandoned(self._history, [*sound.values(), self._history.record(newest)])
        return sound[max(sound, key=lambda number: (number in live, number))]

    def _open(self) -> History:
        try:
            return History.open(self.view)
        except (DamagedStoreError, UnsupportedError):
            identity = self._lost_identity()
            if identity is None:
                raise
        self._write(IDENTITY, identity, "was written again")
        return History.open(self.view)

    def _lost_identity(self) -> Identity | None:
        """From what is left of it, or from the mirror, or from the newest version."""
        left, store = self.view.get(IDENTITY, MAX_RECORD_BYTES) or b"", self._store_id()
        candidates = [
            Identity(n + 1, store, kind) for n in range(FORMAT) for kind in get_args(Kind)
        ]
        for part in (slice(-64, None), slice(None, -80)):  # Its checksum, and its fields.
            for identity in candidates:
                if with_checksum(identity)[part] in left:
                    return identity
        for identity in candidates:  # Both are hit. Another document's checksum differs all over.
            data = with_checksum(identity)
            if len(data) == len(left) and sum(map(operator.ne, data, left)) <= 16:
                return identity
        if re.match(rb'\{"format":\d+', left) and left.endswith(b'"}\n'):
            return None  # A later release has written it.
        if self._mirror is not None and self._mirror.identity.id == store:
            return self._mirror.identity
        history = History(self.view, Identity(FORMAT, store, "checkpoints"))
        is_trained = RANDOM in Snapshot.open(history, history.resolve()).dense()
        return history.identity if is_trained else None

    def _store_id(self) -> str:
        """The head has it, and so has every record."""
        for name in sorted(self.view.names(VERSIONS), reverse=True):
            with contextlib.suppress(DamagedStoreError):
                data = self.view.require(path := f"{VERSIONS}/{name}", MAX_RECORD_BYTES)
                return parse_checked(self.view, path, data, Record).store
        return parse_checked(self.view, HEAD, self.view.require(HEAD, MAX_RECORD_BYTES), Head).store

    def _check_is_mirror(self, mirror: History) -> None:
        """Each record has the id of the one before, so the last that both have speaks for all."""
        agrees = mirror.identity.id == self._history.identity.id
        for number in reversed(mirror.numbers(VERSIONS)) if agrees else ():
            with contextlib.suppress(DamagedStoreError):
                agrees = mirror.record(number).id == self._history.record(number).id
                break
        if not agrees:
            raise ConflictError(
                f"{mirror.folder} is no mirror of {self.view}, or has been saved to since."
            )

    def _copy(self, path: str) -> bool:
        if self._mirror is None or path in (HEAD, TAGS_HEAD, ERASURES) or is_within(path, EXPIRED):
            return False  # The mirror's may be behind.
        vouches = is_within(path, FULL) or re.fullmatch(r"[^/]+/[^/]+/zarr\.json", path)
        if vouches and not self._has_all_erasures(self._mirror):
            return False  # A marker or a root would vouch for objects with the erased rows.
        if path not in self._mirror.folder.sizes(path):
            return False
        self.view.take_from(self._mirror.folder, path)
        self.copied.add(path)
        return True

    def _has_all_erasures(self, mirror: History) -> bool:
        try:
            return self._history.erasures() == mirror.erasures()
        except DamagedStoreError:
            return False

    def _rebuild(self, path: str) -> bool:
        """Returns whether it has changed anything."""
        history, (place, _, name) = self._history, path.partition("/")
        store = history.identity.id
        if path in self.rebuilt:
            return False
        if path == HEAD:
            self._write(path, Head(store, self.newest), "was written again")
        elif path == ERASURES:  # Any count will do that no reader has seen.
            self._write(path, Head(store, int(time.time())), "was written again")
        elif path == TAGS_HEAD:
            self._write(path, Head(store, max([0, *history.numbers(TAGS)])), "was written again")
        elif place == TAGS:
            self._undo_tag_change(int(name[:12]))
        elif place == EXPIRED:
            self._rebuild_expiry(path)
        elif place == VERSIONS:
            return self._stand_in(int(name[:12]))
        elif discard_if_derived(history, path):
            self.rebuilt[path] = "was deleted with its layer, which was made from others"
        elif place == FULL:
            with contextlib.suppress(DamagedStoreError):
                record = history.record(int(name[:12]))
                layer = self._only_layer_of(record.number, compacted=True)
                self._write(path, Compacted(store, record.id, layer), "was written again")
        return path in self.rebuilt

    def _undo_tag_change(self, number: int) -> None:
        tags = Tags(self._history.identity.id, number, {}, [])
        for earlier in (n for n in reversed(self._history.numbers(TAGS)) if n < number):
            with contextlib.suppress(DamagedStoreError):
                tags = self._history.find_tags(earlier) or tags
                break
        with contextlib.suppress(DamagedStoreError):
            expiry = self._history.expiry()
            names = {name: at for name, at in tags.names.items() if at not in expiry}
            tags = replace(tags, names=names, closed=sorted({*tags.closed, *expiry.ranges}))
        note = "now has the last tags that could be read: check them"
        self._write(numbered(TAGS, number), replace(tags, number=number), note)

    def _rebuild_expiry(self, path: str) -> None:
        history = self._history
        try:
            expiry = history.expiry()
        except DamagedStoreError:  # Both copies. Any compacted layer may be one that must stay.
            expiry = Expiry(history.identity.id, history.tags().closed, history.numbers(FULL))
        record_expiry(self.view, expiry, [f"{EXPIRED}/{name}" for name in self.view.names(EXPIRED)])
        self.rebuilt[path] = "was written again"

    def _stand_in(self, number: int) -> bool:
        """The version is lost with its step and its extra. Later ones can still use its layer."""
        history, near = self._history, dict[int, Record]()
        if number > self.newest:
            self.view.remove(numbered(VERSIONS, number))
            self.rebuilt[numbered(VERSIONS, number)] = "was deleted"
            return True
        for each in (number - 1, number, number + 1):
            with contextlib.suppress(DamagedStoreError):
                near[each] = history.record(each)
        if number in near:
            return False  # It is whole, and only does not follow the one before.
        parent, child = near.get(number - 1), near.get(number + 1)
        parent_id = parent.id if parent else None if number == 1 else self._stand_in_id(number - 1)
        record = Record(
            store=history.identity.id,
            number=number,
            id=(child and child.parent) or self._stand_in_id(number),
            parent=parent_id,
            base=parent.base if parent else number,
            rests_on=parent.rests_on if parent else (),
            restored_from=None,
            step=parent.step if parent else 0,
            time=parent.time if parent else datetime.now(UTC),
            extra=None,
            layer=self._only_layer_of(number) if number < self.newest else _no_layer(number),
            lost=True,
            erasures=parent.erasures if parent else 0,
        )
        if child is not None and child.base <= number:
            record = replace(record, base=child.base, rests_on=child.rests_on)
        if number < self.newest:
            record_expiry(self.view, Expiry(record.store, [(number, number)], []), [])
        self._write(numbered(VERSIONS, number), record, "has a stand-in, and its version is lost")
        with contextlib.suppress(DamagedStoreError):
            for name in history.tags().of(number):
                untag_version(history, name)
                self.rebuilt[numbered(VERSIONS, number)] += f", as is its tag {name!r}"
        return True

    def _stand_in_id(self, number: int) -> str:
        return hashlib.sha256(f"{self._history.identity.id}/{number}".encode()).hexdigest()[:32]

    def _only_layer_of(self, number: int, *, compacted: bool = False) -> LayerRef:
        names = [name for name in self.view.names(LAYERS) if re.match(LAYER_NAME, name)]
        own = [
            name
            for name in names
            if (number_of_layer(name), "-full-" in name) == (number, compacted)
        ]
        root = self.view.get(f"{LAYERS}/{own[0]}/zarr.json", MAX_MANIFEST_BYTES) if own else None
        if root is None or len(own) > 1:  # One may be of a save that was killed.
            return _no_layer(number)
        sizes = self.view.sizes(f"{LAYERS}/{own[0]}").values()
        digest = hashlib.sha256(root).hexdigest()
        return LayerRef(own[0], digest, len(root), 0, sum(sizes), len(sizes), 0)

    def _write(self, path: str, document: Struct, note: str) -> None:
        self.view.replace(path, with_checksum(document))
        self.rebuilt[path] = note


def _no_layer(number: int) -> LayerRef:
    return LayerRef(f"{number}-{'0' * 16}", "", 0, 0, 0, 0, 0)
