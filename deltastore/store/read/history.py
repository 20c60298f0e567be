"""Finds a store's versions, and the chain of layers that each is read from. Only reads."""

import bisect
import contextlib
import itertools
import json
import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import TypeVar

from deltastore.errors import (
    ConflictError,
    DamagedStoreError,
    NoStoreError,
    NotFoundError,
    UnsupportedError,
)
from deltastore.storage import TEMPORARY, Folder, ReadAhead, run_all
from deltastore.store.arguments import VersionName, to_version_or_step
from deltastore.store.format import (
    COPYING,
    ERASURES,
    EXPIRED,
    FORMAT,
    FULL,
    HEAD,
    IDENTITY,
    LAYERS,
    MAX_RECORD_BYTES,
    MERGED,
    TAGS,
    TAGS_HEAD,
    VERSIONS,
    Chain,
    Compacted,
    Expiry,
    Head,
    Identity,
    LayerRef,
    Merge,
    Record,
    Tags,
    numbered,
    parse_checked,
)

log = logging.getLogger("deltastore")

_EXPIRY_NAME = re.compile(r"[0-9a-f]{32}\.json")
_EXPIRY_NOTE = re.compile(rf"{EXPIRED}-([0-9]{{1,12}})-([0-9]{{1,12}})")
_IGNORED_NAMES = (TEMPORARY, "lost+found", ".DS_Store", ".lock")
_MOST_RECORDS_AHEAD = 64
_MOST_TRIES = 100
_LONGEST_CHAIN = 1 << 20
MOST_LAYERS = 32
"""In a chain that is maintained."""
T = TypeVar("T")
_Document = TypeVar("_Document", Head, Record, Expiry, Compacted, Tags)


class PrunedError(NotFoundError):
    """The version was there, and a prune has dropped it."""


def moving_on(action: Callable[[], T], *names: object) -> T:
    """Runs it again if a prune takes its version, unless one of the `names` has named that."""
    for _ in range(_MOST_TRIES if all(name is None for name in names) else 0):
        with contextlib.suppress(PrunedError):
            return action()
    return action()


@dataclass(frozen=True)
class ExpiryFiles:
    """The union of the files that prunes have left, their `paths`, and what is wrong with any."""

    expiry: Expiry
    paths: list[str]
    damage: list[DamagedStoreError]

    @property
    def needs_writing(self) -> bool:
        return bool(self.damage) or any(map(_EXPIRY_NOTE.fullmatch, self.paths))


class History:
    """The versions of one store. If another store takes its place, every method raises."""

    def __init__(self, folder: Folder, identity: Identity) -> None:
        self.folder, self.identity = folder, identity
        self.cache: dict[int, Record] | None = None
        """Set it to a dict to remember records, for one who reads the same ones again and again."""

    @staticmethod
    def find(folder: Folder) -> "History | None":
        """Returns None where there is nothing at all, and raises where there is something else."""
        data = folder.get(IDENTITY, MAX_RECORD_BYTES)
        if data is None:
            names = sorted(name for name in folder.names() if not name.startswith(_IGNORED_NAMES))
            if not names:
                return None
            # Some S3 servers go on listing the folders of a store that was deleted.
            if set(names) <= {VERSIONS, FULL, EXPIRED, LAYERS, MERGED, TAGS} and not folder.sizes():
                return None
            if IDENTITY not in names and not {HEAD, VERSIONS} <= set(names):
                raise NoStoreError(
                    f"{folder} holds something other than a store ({names[0]!r}). "
                    "Check the URL: it must name the store's own folder. A new store needs an "
                    "empty or new folder, and `deltastore import` makes one from a checkpoint."
                )
            folder.wait_if_listed(IDENTITY)
            data = folder.require(IDENTITY, MAX_RECORD_BYTES)
        _check_format(folder, data)
        return History(folder, parse_checked(folder, IDENTITY, data, Identity))

    @staticmethod
    def open(folder: Folder) -> "History":
        history = History.find(folder)
        if history is None:
            raise NoStoreError(f"There is no store at {folder}. Check the URL, or save one first.")
        return history

    def document(self, path: str, kind: type[_Document]) -> _Document | None:
        """None if it is absent."""
        data = self.folder.get(path, MAX_RECORD_BYTES)
        if data is None:
            return None
        document = parse_checked(self.folder, path, data, kind)
        if document.store != self.identity.id:
            self.check_identity()
            raise self.folder.damaged(path, f"belongs to another store than {IDENTITY} does")
        return document

    def head(self, path: str = HEAD) -> int | None:
        """A lower bound on the newest number."""
        head = self.document(path, Head)
        return head.number if head else None

    def newest(self, known: Record | None = None) -> Record | None:
        """`known` is a record that the caller has read before, and saves a request."""
        try:
            number, problem = self.head(), "is missing"
        except DamagedStoreError as error:
            number, problem = None, error.reason
        if number is None:
            number = max(self.numbers(VERSIONS), default=0)
            if number and (known is None or known.number != number):
                log.warning(
                    "%s in %s %s, so a lost record of a version after %d would go unnoticed. "
                    "The next save writes it again.",
                    *(HEAD, self.folder, problem, number),
                )
        if known is not None and known.number == number:
            record: Record | None = known
        else:
            record = self.record(number) if number else None
        while (following := self.find_record(number + 1)) is not None:
            self.check_link(record, following)
            record, number = following, following.number
        return record

    def find_record(self, number: int) -> Record | None:
        """Like `record`, for one that need not exist."""
        path = numbered(VERSIONS, number)
        record = self.document(path, Record)
        if record is not None and record.number != number:
            raise self.folder.damaged(path, f"holds the record of version {record.number}")
        return record

    def record(self, number: int) -> Record:
        record = (self.cache or {}).get(number) or self.find_record(number)
        record = record or self._required_record(number)
        if self.cache is not None:
            self.cache[number] = record
        return record

    def _required_record(self, number: int) -> Record:
        """For one that should exist, and was not found."""
        path = numbered(VERSIONS, number)
        record = self.find_record(number) if self.folder.wait_if_listed(path) else None
        if record is None:
            self.check_identity()
            raise self.folder.damaged(path, "is missing")
        return record

    def records(self, first: int, last: Record) -> list[Record]:
        """The records from number `first` to `last`, checked to be one line."""
        records = [*self._read_records(range(first, last.number)), last]
        for parent, child in itertools.pairwise(records):
            self.check_link(parent, child)
        return records

    def _read_records(self, numbers: Iterable[int]) -> list[Record]:
        """It stops at the first that is missing, however many a damaged store may claim."""
        numbers, records = iter(numbers), list[Record]()
        while some := list(itertools.islice(numbers, 1024)):
            cached = {n: self.cache[n] for n in some if n in self.cache} if self.cache else {}
            unread = [number for number in some if number not in cached]
            cached.update(zip(unread, self.folder.map(self.record, unread), strict=True))
            records += map(cached.__getitem__, some)
        return records

    def kept(self) -> list[Record]:
        """The versions that have not been pruned, oldest first."""
        expiry, newest = self.expiry(), self.newest()
        if newest is None:
            return []
        records = [*self._read_records(expiry.kept(newest.number - 1)), newest]
        for parent, child in itertools.pairwise(records):
            if child.number == parent.number + 1:
                self.check_link(parent, child)
        return records

    def resolve(self, version: VersionName | None = None, step: int | None = None) -> Record:
        """The version that a user's `version=` or `step=` names, by default the newest."""
        version, step = to_version_or_step(version, step)
        if isinstance(version, datetime):
            return self._at(version)
        record = self._find(self._tagged(version) if isinstance(version, str) else version, step)
        if (version, step) != (None, None) and record.number in self.expiry():
            if isinstance(version, str) and self._tagged(version) != record.number:
                return self.resolve(version)  # The tag has moved on, and a prune has followed.
            raise self.pruned(record)
        return record

    def tags(self) -> Tags:
        """The tags as they are now. They are found as the newest record is."""
        try:
            number = self.head(TAGS_HEAD)
        except DamagedStoreError:
            number = None
        if number is None:
            number = max(self.numbers(TAGS), default=0)
        tags = None
        while (following := self.find_tags(number + 1)) is not None:
            tags, number = following, following.number
        if tags is None and number:
            tags = self.find_tags(number)
            if tags is None and self.folder.wait_if_listed(numbered(TAGS, number)):
                tags = self.find_tags(number)
            if tags is None:
                raise self.folder.damaged(numbered(TAGS, number), "is missing")
        return tags or Tags(self.identity.id, 0, {}, [])

    def find_tags(self, number: int) -> Tags | None:
        tags = self.document(numbered(TAGS, number), Tags)
        if tags is not None and tags.number != number:
            raise self.folder.damaged(numbered(TAGS, number), f"holds change {tags.number}")
        return tags

    def first_from(self, since: VersionName) -> int:
        """The number at which a range starts. That version need not be kept."""
        if not isinstance(since, datetime):
            return self._tagged(since) if isinstance(since, str) else since
        try:
            return self._at(since).number
        except NotFoundError:
            return 1

    def _at(self, time: datetime) -> Record:
        """The last kept version that was saved by then."""
        newest = self._find(None, None).number
        kept = [*self.expiry().kept(newest - 1), newest]
        count = bisect.bisect_right(kept, time, key=lambda number: self.record(number).time)
        if not count:
            first = self.record(kept[0]).time
            raise NotFoundError(
                f"{self.folder} keeps no version from {time:%Y-%m-%d %H:%M:%S} UTC or before. "
                f"Its oldest is from {first:%Y-%m-%d %H:%M:%S} UTC."
            )
        return self.record(kept[count - 1])

    def erasures(self) -> int:
        """A count that rises at each step of an erasure."""
        count, newest = self.head(ERASURES), None
        if count is None:
            with contextlib.suppress(DamagedStoreError):
                newest = self.newest()
        if newest and newest.erasures:  # Unless a first erasure has just ended, it is lost.
            count = self.head(ERASURES)
            if count is None:
                raise self.folder.damaged(ERASURES, "is missing")
        return count or 0

    def _tagged(self, name: str) -> int:
        tags = self.tags()
        number = tags.find(name)
        if number is None:
            raise NotFoundError(
                f"{self.folder} has no tag {name!r}. It has {sorted(tags.names)[:20]}."
                + " To restore from another store, pass its URL as source=." * ("/" in name)
            )
        return number

    def expiry(self) -> Expiry:
        """What all prunes so far have dropped."""
        return self.read_expiry().expiry

    def read_expiry(self) -> ExpiryFiles:
        """A prune writes two copies, so one that is damaged only draws a warning."""
        notes = list(filter(None, map(_EXPIRY_NOTE.fullmatch, self.folder.names())))
        while True:
            paths = self._expiry_paths()
            found = dict(zip(paths, run_all(self._read_expiry_file, paths), strict=True))
            gone = {path for path, each in found.items() if each is None}
            if not gone or gone.intersection(self._expiry_paths()):
                break  # Otherwise a prune has just merged them into a new one.
        sound = [each for each in found.values() if isinstance(each, Expiry)]
        damage = [each for each in found.values() if isinstance(each, DamagedStoreError)]
        damage += [self.folder.damaged(path, "is missing") for path in gone]
        if damage and not sound:
            raise damage[0]
        for error in damage:
            log.warning(
                "%s in %s %s. The next prune mends it.", error.path, self.folder, error.reason
            )
        noted = [(int(note[1]), int(note[2])) for note in notes]
        ranges = sorted({*noted, *(each for expiry in sound for each in expiry.ranges)})
        paths += [note[0] for note in notes]
        anchors = sorted({each for expiry in sound for each in expiry.anchors})
        return ExpiryFiles(Expiry(self.identity.id, ranges, anchors), paths, damage)

    def _read_expiry_file(self, path: str) -> Expiry | DamagedStoreError | None:
        try:
            return self.document(path, Expiry)
        except DamagedStoreError as error:
            return error

    def _expiry_paths(self) -> list[str]:
        names = self.folder.names(EXPIRED)
        return [f"{EXPIRED}/{name}" for name in names if _EXPIRY_NAME.fullmatch(name)]

    def check_kept(self, record: Record) -> None:
        """For a reader that misses an object: raises the deeper cause, if there is one."""
        self.check_identity()
        expiry = self.expiry()
        if record.number in expiry:
            raise self.pruned(record) from None
        chain = Chain(record.spans, expiry.anchors)
        if chain.is_compacted and Chain(record.spans, self.numbers(FULL)).start <= chain.start:
            self.require_compacted(self.record(chain.start))

    def pruned(self, record: Record) -> NotFoundError:
        return PrunedError(
            f"Version {record.number} (step {record.step}) of {self.folder} was pruned. "
            "`deltastore log` lists those that are kept."
        )

    def _find(self, version: int | None, step: int | None) -> Record:
        if version is not None:
            found = self.find_record(version) if 0 < version < 10**12 else None
            if found is not None:
                return found
        newest = self.newest()
        if newest is None:
            raise NotFoundError(f"{self.folder} has no versions yet. Save one first.")
        if version is not None:
            if 0 < version <= newest.number:
                return self.record(version)
            raise NotFoundError(
                f"{self.folder} has no version {version}. The newest is {newest.number}. "
                "To name a training step, use step= or --step."
            )
        if step is None:
            return newest
        for record in self._lineage(newest):
            if record.step == step:
                return record
        raise NotFoundError(
            f"{self.folder} has no version at step {step}, unless a rollback abandoned it. "
            "`deltastore log` lists the versions, and each restores by its number."
        )

    def _lineage(self, record: Record) -> Iterator[Record]:
        """Walks back from `record`, passing over the versions that rollbacks abandoned."""
        ahead: dict[int, Record] = {}
        while True:
            yield record
            before = record.number - 1 if record.restored_from is None else record.restored_from
            if not before:
                return
            if before not in ahead:  # Twice as many each time, in parallel.
                count = min(max(1, 2 * len(ahead)), _MOST_RECORDS_AHEAD, before)
                numbers = range(before, before - count, -1)
                ahead = dict(zip(numbers, run_all(self.record, numbers), strict=True))
            record = ahead[before]

    def compacted(self, record: Record) -> Compacted | None:
        """The marker of the version's compacted layer, if it has one."""
        path = numbered(FULL, record.number)
        compacted = self.document(path, Compacted)
        if compacted is not None and compacted.version != record.id:
            raise self.folder.damaged(path, "belongs to another version")
        return compacted

    def layer_of(self, record: Record) -> LayerRef:
        """The last layer of a version's chain."""
        compacted = self.compacted(record)
        return compacted.layer if compacted else record.layer

    def has_own_layer(self, record: Record) -> bool:
        """Of a compacted version, a repair may have deleted the layer that its save wrote."""
        return bool(self.folder.sizes(record.layer.path))

    def require_compacted(self, record: Record) -> Compacted:
        compacted = self.compacted(record)
        if compacted is None:
            raise self.folder.damaged(numbered(FULL, record.number), "is missing") from None
        return compacted

    def chain(
        self, record: Record, merges: Collection[Merge] | None = None, *, uncompacted: int = 0
    ) -> list[LayerRef]:
        """The layers that a version is read from: a full one, and the deltas since.

        Those of `merges` that fit, by default of all, take the place of the layers that they hold.
        The compacted layer of version `uncompacted` is passed over.
        """
        compacted = [number for number in self.numbers(FULL) if number != uncompacted]
        usable = set(self.merges() if merges is None else merges)
        while True:
            chain = Chain(record.spans, compacted)
            steps = list(itertools.islice(_walk_back(chain, record.number, usable), _LONGEST_CHAIN))
            numbers = [step for step in steps[:0:-1] if isinstance(step, int)]
            records = {each.number: each for each in [*self._read_records(numbers), record]}
            for number in records.keys() & {number + 1 for number in records}:
                self.check_link(records[number - 1], records[number])
            refs: dict[int | Merge, LayerRef] = {n: each.layer for n, each in records.items()}
            used = [step for step in steps if isinstance(step, Merge)]
            for merge, ref in zip(
                used, self.folder.map(partial(self._merged, records), used), strict=True
            ):
                if ref is None:
                    usable.remove(merge)
                else:
                    refs[merge] = ref
            if chain.is_compacted and chain.start in records:
                marker = self.compacted(records[chain.start])
                if marker is None:
                    compacted.remove(chain.start)
                    continue
                refs[chain.start] = marker.layer
            if len(refs) == len(steps):
                return [refs[step] for step in reversed(steps)]

    def merges(self) -> list[Merge]:
        """Those that have a marker."""
        markers = (name for name in self.folder.names(MERGED) if name.endswith(".json"))
        return sorted(filter(None, map(Merge.named, markers)))

    def merged(self, merge: Merge, following: Record | None) -> LayerRef | None:
        """None if it is gone. `following` is the record that it was made for, if at hand."""
        marker = self.document(merge.marker_path, Compacted)
        if marker and (
            marker.layer.merge != merge or (following and following.id != marker.version)
        ):
            raise self.folder.damaged(merge.marker_path, "belongs to another version")
        return marker.layer if marker else None

    def _merged(self, records: Mapping[int, Record], merge: Merge) -> LayerRef | None:
        try:
            return self.merged(merge, records.get(merge.last + 1))
        except DamagedStoreError as error:
            warn_of_damaged_merge(error)
            return None

    def numbers(self, folder: str) -> list[int]:
        """Those of the documents in VERSIONS, FULL or TAGS."""
        names = self.folder.names(folder)
        return sorted(int(name[:12]) for name in names if re.fullmatch(r"[0-9]{12}\.json", name))

    def maintenance_marks(self) -> list[set[str]]:
        """Changes with each prune, compaction and erasure, which may explain a missing object."""
        erasures = self.folder.get(ERASURES, MAX_RECORD_BYTES) or b""
        return [{erasures.hex()}, *(set(self.folder.names(folder)) for folder in (EXPIRED, FULL))]

    def check_link(self, parent: Record | None, child: Record) -> None:
        if child.parent != (parent.id if parent else None):
            path = numbered(VERSIONS, child.number)
            raise self.folder.damaged(
                path, f"does not follow {numbered(VERSIONS, child.number - 1)}"
            )

    def check_identity(self) -> None:
        now, own = History.find(self.folder), self.identity
        if now is None or (now.identity.id, now.identity.kind) != (own.id, own.kind):
            raise ConflictError(
                f"The store at {self.folder} was deleted or replaced while in use. Open it again."
            )
        self.identity = now.identity  # It may have been upgraded.

    def check_not_being_copied_to(self) -> None:
        """Such a store may have documents past its newest version, which a write would mix with."""
        if self.folder.get(COPYING, MAX_RECORD_BYTES) is not None:
            raise ConflictError(
                f"{self.folder} is a mirror whose last copy has not finished. Run that copy again. "
                "If its source is lost, fork this one with `deltastore copy --version`."
            )


@contextlib.contextmanager
def reading_ahead(folder: Folder) -> Iterator[Folder]:
    """The same folder, in which the newest version and its chain are found in two round trips.

    It fetches what they will most likely take. A wrong guess only costs the usual requests.
    """
    if folder.is_local:
        yield folder
        return
    view = ReadAhead(folder)
    view.fetch([IDENTITY, HEAD, TAGS_HEAD], MAX_RECORD_BYTES, [FULL, MERGED])
    with contextlib.suppress(DamagedStoreError):
        history = History.find(view)
        newest = history.head() if history else None
        if history and newest:
            tags, chain = history.head(TAGS_HEAD), Chain([(1, newest)], history.numbers(FULL))
            paths = [numbered(VERSIONS, newest + 1), numbered(TAGS, (tags or 0) + 1)]
            paths += [numbered(TAGS, tags)] if tags else []
            paths += [numbered(FULL, chain.start)] if chain.is_compacted else []
            for step in itertools.islice(_walk_back(chain, newest, history.merges()), MOST_LAYERS):
                paths.append(
                    step.marker_path if isinstance(step, Merge) else numbered(VERSIONS, step)
                )
            view.fetch(paths, MAX_RECORD_BYTES, [] if tags else [TAGS])
    try:
        yield view
    finally:
        view.forget()


def warn_of_damaged_merge(error: DamagedStoreError) -> None:
    log.warning("A merged layer is passed over, so reading is slower: %s", error)


def _walk_back(chain: Chain, number: int, merges: Collection[Merge]) -> Iterator[int | Merge]:
    """A chain's layers from that version's own to the first, by the widest merges."""
    widest = {each.last + 1: each for each in sorted(merges, reverse=True) if chain.can_use(each)}
    yield number
    while number > chain.start:
        merge = widest.get(number)
        number = merge.first if merge else chain.before(number)
        yield merge or number


def _check_format(folder: Folder, data: bytes) -> None:
    """Comes before the checksum, which a newer format may compute in another way."""
    try:
        number = json.loads(data)["format"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return
    if isinstance(number, int) and number > FORMAT:
        raise UnsupportedError(
            f"{IDENTITY} in {folder} says format {number}, and this release reads up to format "
            f"{FORMAT}. Upgrade deltastore."
        )
