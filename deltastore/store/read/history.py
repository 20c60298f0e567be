"""Finds a store's versions, and the chain of layers that each is read from. Only reads."""

import itertools
import json
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

from deltastore.errors import (
    ConflictError,
    DamagedStoreError,
    NoStoreError,
    NotFoundError,
    UnsupportedError,
)
from deltastore.storage import TEMPORARY, Folder, run_all
from deltastore.store.arguments import to_version_or_step
from deltastore.store.format import (
    COPYING,
    EXPIRED,
    FORMAT,
    FULL,
    HEAD,
    IDENTITY,
    LAYERS,
    MAX_RECORD_BYTES,
    TAGS,
    TAGS_HEAD,
    VERSIONS,
    Compacted,
    Expiry,
    Head,
    Identity,
    LayerRef,
    Record,
    Tags,
    numbered,
    parse_checked,
)

log = logging.getLogger("deltastore")

_EXPIRY_NAME = re.compile(r"[0-9a-f]{32}\.json")
_IGNORED_NAMES = (TEMPORARY, "lost+found", ".DS_Store", ".lock")
_MOST_RECORDS_AHEAD = 64
_Document = TypeVar("_Document", Head, Record, Expiry, Compacted, Tags)


@dataclass(frozen=True)
class ExpiryFiles:
    """The union of the files in EXPIRED, their `paths`, and what is wrong with any of them."""

    expiry: Expiry
    paths: list[str]
    damage: list[DamagedStoreError]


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
            if set(names) <= {VERSIONS, FULL, EXPIRED, LAYERS, TAGS} and not folder.sizes():
                return None
            if IDENTITY not in names and not {HEAD, VERSIONS} <= set(names):
                raise NoStoreError(
                    f"{folder} holds something other than a store ({names[0]!r}). "
                    "Check the URL. A new store needs an empty or new folder."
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
        if record is None and self.folder.wait_if_listed(numbered(VERSIONS, number)):
            record = self.find_record(number)
        if record is None:
            self.check_identity()
            raise self.folder.damaged(numbered(VERSIONS, number), "is missing")
        if self.cache is not None:
            self.cache[number] = record
        return record

    def records(self, first: int, last: Record) -> list[Record]:
        """The records from number `first` to `last`, checked to be one line."""
        records = [*run_all(self.record, range(first, last.number)), last]
        for parent, child in itertools.pairwise(records):
            self.check_link(parent, child)
        return records

    def kept(self) -> list[Record]:
        """The versions that have not been pruned, oldest first."""
        expiry, newest = self.expiry(), self.newest()
        if newest is None:
            return []
        records = [*run_all(self.record, expiry.kept(newest.number - 1)), newest]
        for parent, child in itertools.pairwise(records):
            if child.number == parent.number + 1:
                self.check_link(parent, child)
        return records

    def resolve(self, version: int | str | None = None, step: int | None = None) -> Record:
        """The version that a user's `version=` or `step=` names, by default the newest."""
        version, step = to_version_or_step(version, step)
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

    def _tagged(self, name: str) -> int:
        names = self.tags().names
        if name not in names:
            raise NotFoundError(f"{self.folder} has no tag {name!r}. It has {sorted(names)[:20]}.")
        return names[name]

    def expiry(self) -> Expiry:
        """What all prunes so far have dropped."""
        return self.read_expiry().expiry

    def read_expiry(self) -> ExpiryFiles:
        """A prune writes two copies, so one that is damaged only draws a warning."""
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
        ranges = sorted({each for expiry in sound for each in expiry.ranges})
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
        anchor = max((n for n in expiry.anchors if record.base <= n <= record.number), default=0)
        if anchor and not any(anchor <= n <= record.number for n in self.numbers(FULL)):
            raise self.folder.damaged(numbered(FULL, anchor), "is missing") from None

    def pruned(self, record: Record) -> NotFoundError:
        return NotFoundError(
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
                f"{self.folder} has no version {version}. The newest is {newest.number}."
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

    def chain(self, record: Record) -> list[LayerRef]:
        """The nearest full layer at or before a version, and the deltas since."""
        for number in sorted(self.numbers(FULL), reverse=True):
            if record.base <= number <= record.number:
                start, *rest = self.records(number, record)
                compacted = self.compacted(start)
                if compacted is not None:
                    return [compacted.layer, *(later.layer for later in rest)]
        return [each.layer for each in self.records(record.base, record)]

    def numbers(self, folder: str) -> list[int]:
        """Those of the documents in VERSIONS, FULL or TAGS."""
        names = self.folder.names(folder)
        return sorted(int(name[:12]) for name in names if re.fullmatch(r"[0-9]{12}\.json", name))

    def maintenance_marks(self) -> list[set[str]]:
        """Changes with each prune and compaction, which may explain an object that is missing."""
        return [set(self.folder.names(folder)) for folder in (EXPIRED, FULL)]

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
