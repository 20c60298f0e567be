"""A store, as users see it."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from datetime import timedelta
from functools import partial
from typing import Any, Literal, TypeVar

from numpy.typing import ArrayLike

from deltastore.errors import InvalidInputError
from deltastore.storage import Codec, Encoding, Folder, Url, on_executor, run_all
from deltastore.store.arguments import (
    VersionName,
    check_callable,
    to_chosen_rows,
    to_count,
    to_flag,
    to_ids,
    to_integer,
    to_names,
    to_tag,
    to_version,
)
from deltastore.store.maintenance import (
    Erased,
    Pruned,
    Repaired,
    Report,
    Retention,
    compact_version,
    erase_rows,
    mirror_store,
    prune_store,
    repair_store,
    revert_rows,
    roll_back,
    tag_if_it_opens,
    untag_version,
    verify_store,
)
from deltastore.store.read import (
    History,
    RowHistory,
    Snapshot,
    describe,
    describe_table,
    moving_on,
    net_changes,
    read_raw,
    tables_of,
    turnover,
)
from deltastore.store.results import Progress, TableInfo, Turnover, Version
from deltastore.store.rows import Rows
from deltastore.store.selection import distinct
from deltastore.store.write import Committer, commit_copy, commit_rows, upgrade_store

T = TypeVar("T")

_BATCH_BYTES = 64 << 20


class DeltaStore:
    """The versions under one URL. Thread-safe, and needs no torch.

    Making one touches nothing: the first `commit` creates the store. `codec` and `chunk_bytes`
    apply to what this object writes. If they are left out, `compact` keeps those of the version.
    A `version` is a number, a tag or a time. With neither it nor `step`, the newest is meant.
    """

    def __init__(
        self,
        url: Url,
        *,
        storage_options: Mapping[str, Any] | None = None,
        codec: Codec | None = None,
        chunk_bytes: int | None = None,
    ) -> None:
        self._folder = Folder(url, storage_options)
        self._codec, self._chunk_bytes = codec, chunk_bytes
        self._encoding = Encoding(
            Encoding.codec if codec is None else codec,
            Encoding.chunk_bytes if chunk_bytes is None else chunk_bytes,
        )
        self._history: History | None = None
        self._committer: Committer | None = None
        self._commit_lock = threading.Lock()

    def __repr__(self) -> str:
        return f"DeltaStore({str(self._folder)!r})"

    def versions(self) -> list[Version]:
        """Every version that has not been pruned, oldest first."""
        history = self._open()
        return describe(history, history.kept())

    def tables(
        self, *, version: VersionName | None = None, step: int | None = None
    ) -> dict[str, TableInfo]:
        """Each table's size and columns, by name."""
        history = self._open()
        tables = moving_on(
            lambda: tables_of(history, history.resolve(version, step)), version, step
        )
        return {name: describe_table(table) for name, table in tables.items()}

    def read(
        self,
        table: str,
        ids: ArrayLike | None = None,
        *,
        columns: Iterable[str] | None = None,
        version: VersionName | None = None,
        step: int | None = None,
    ) -> Rows:
        """Returns rows sorted by id, and fetches only the chunks that may hold them.

        Ids that a keyed table lacks are left out. Ids outside a fixed table are refused.
        """
        wanted = None if ids is None else distinct(to_ids(ids, "ids"))
        names = None if columns is None else to_names(columns, "columns")
        return self._with(version, step, lambda s: s.read(table, s.existing(table, wanted), names))

    def read_batches(
        self,
        table: str,
        *,
        batch_rows: int | None = None,
        columns: Iterable[str] | None = None,
        version: VersionName | None = None,
        step: int | None = None,
    ) -> Iterator[Rows]:
        """Streams one version of a table in id order, by default about 64 MiB at a time."""
        snapshot = self._snapshot(version, step)
        if batch_rows is None:
            batch_rows = max(1, _BATCH_BYTES // (8 + snapshot.schema(table).row_bytes))
        if to_integer(batch_rows, "batch_rows") < 1:
            raise InvalidInputError(f"batch_rows must be at least 1, not {batch_rows}.")
        names = list(snapshot.read(table, range(0), columns).columns)
        return (snapshot.read(table, ids, names) for ids in snapshot.batches(table, batch_rows))

    def read_raw(
        self,
        table: str,
        raw_ids: ArrayLike,
        *,
        columns: Iterable[str] | None = None,
        version: VersionName | None = None,
        step: int | None = None,
    ) -> Rows:
        """Reads a table behind managed collisions by raw id. It scans the table's identities.

        The result's ids are raw ids, less those with no slot, and a column `slot` is added.
        """
        wanted = distinct(to_ids(raw_ids, "raw_ids"))
        names = None if columns is None else to_names(columns, "columns")
        return self._with(version, step, lambda each: read_raw(each, table, wanted, names))

    def turnover(
        self, table: str, since: VersionName, until: VersionName | None = None
    ) -> Turnover:
        """The raw ids that a ZCH or keyed table admitted and evicted between two versions."""
        return self._between(since, until, partial(turnover, table=table))

    def changes(
        self,
        since: VersionName,
        until: VersionName | None = None,
        *,
        top: int | None = None,
        tables: Iterable[str] | None = None,
        columns: Iterable[str] | None = None,
        old: bool = False,
    ) -> dict[str, Rows]:
        """The rows that differ between two versions, as they are in `until`, and those deleted.

        With `top`, only that many rows per table: those whose weights moved furthest. With
        `tables` or `columns`, it reads, compares and returns only those. With `top` or `old`, each
        result has its `distances`, and with `old` the rows as they were in `since`.
        """
        top = None if top is None else to_count(top, "top")
        tables = None if tables is None else to_names(tables, "tables")
        columns = None if columns is None else to_names(columns, "columns")
        return self._between(
            since,
            until,
            partial(
                net_changes, top=top, tables=tables, columns=columns, with_old=to_flag(old, "old")
            ),
        )

    def history(
        self,
        table: str,
        ids: ArrayLike,
        *,
        since: VersionName | None = None,
        until: VersionName | None = None,
        columns: Iterable[str] | None = None,
        raw: bool = False,
    ) -> Iterator[tuple[Version, Rows]]:
        """The rows in the first kept version from `since` on, and in each in which one has changed.

        Abandoned versions are among them. `deleted` has the ids that have just lost their row.
        """
        history, wanted = self._open(), distinct(to_ids(ids, "ids"))
        names = None if columns is None else to_names(columns, "columns")
        last = self._snapshot(None if until is None else to_version(until, "until"), None)
        rows = RowHistory(history, last, table, wanted, names, to_flag(raw, "raw"))
        first = 1 if since is None else history.first_from(to_version(since, "since"))
        kept = history.kept()
        versions = {version.number: version for version in describe(history, kept)}
        records = [record for record in kept if first <= record.number <= last.record.number]
        return ((versions[record.number], found) for record, found in rows.through(records))

    def revert(
        self,
        rows: Mapping[str, ArrayLike],
        version: VersionName | None = None,
        *,
        step: int | None = None,
        raw: bool = False,
        dry_run: bool = False,
    ) -> Version:
        """Commits a version that equals the newest, but has those rows as they were in that one.

        Their optimizer state goes back with them. A job that is still saving gets a ConflictError.
        A dry run describes the version, with the number of `rows` that would change.
        """
        chosen, raw, dry_run = (
            to_chosen_rows(rows),
            to_flag(raw, "raw"),
            to_flag(dry_run, "dry_run"),
        )
        if version is None and step is None:
            raise InvalidInputError("Name the version or the step to take the rows from.")
        history = self._open()
        with self._commit_lock:
            self._committer = self._committer if dry_run else None
            return revert_rows(
                history, history.resolve(version, step), chosen, raw=raw, dry_run=dry_run
            )

    def erase(
        self, rows: Mapping[str, ArrayLike], *, raw: bool = False, dry_run: bool = False
    ) -> Erased:
        """Takes those rows out of every version. They then read as zeros, or if keyed are absent.

        It ends by adding a version, so a job that is still saving gets a ConflictError. It is safe
        to kill, and running it again finishes the work.
        """
        chosen, raw, dry_run = (
            to_chosen_rows(rows),
            to_flag(raw, "raw"),
            to_flag(dry_run, "dry_run"),
        )
        with self._commit_lock:
            self._committer = self._committer if dry_run else None
            return erase_rows(self._open(), chosen, raw=raw, dry_run=dry_run)

    def commit(self, tables: Mapping[str, Rows], *, step: int, extra: Any = None) -> Version:
        """Writes and deletes rows of keyed tables, as one durable version.

        Ids may come in any order, and of a repeated id the last row wins.
        """
        with self._commit_lock:
            if self._committer is None:
                committer = Committer(self._folder, "rows")
                committer.sync()
                self._committer = committer
            return commit_rows(
                self._folder, self._committer, self._encoding, tables, step, extra
            ).version()

    def compact(
        self,
        *,
        version: VersionName | None = None,
        step: int | None = None,
        executor: Executor | None = None,
        progress: Progress | None = None,
    ) -> Version:
        """Gives a version a full layer of its own, unless it has one. Deletes nothing.

        An `executor` gets one task per window of rows. Its workers must reach the store's URL.
        """
        check_callable(progress, "progress")
        if executor is not None and not hasattr(executor, "submit"):
            raise InvalidInputError(f"executor must be an Executor, not {executor!r}.")
        history = self._open()
        record = history.resolve(version, step)
        spread = on_executor(executor) if executor else None
        compact_version(
            history, record, progress, spread, codec=self._codec, chunk_bytes=self._chunk_bytes
        )
        return describe(history, [record])[0]

    def prune(
        self,
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_within: timedelta | None = None,
        keep_best: int | None = None,
        best_by: str | None = None,
        best_mode: Literal["min", "max"] = "min",
        dry_run: bool = False,
    ) -> Pruned:
        """Drops the versions that no option keeps, and the objects that nothing needs.

        The newest version always stays. So do the tagged, the newest that restores, and the last
        before values turned NaN. With no option, all do, and only debris goes. `keep_best` ranks
        by `extra[best_by]`.
        """
        retention = Retention(keep_last, keep_every, keep_within, keep_best, best_by, best_mode)
        if best_by is not None:
            retention.check_scores(self._open().kept())
        return prune_store(self._open(), retention, to_flag(dry_run, "dry_run"))

    def drop(self, *versions: VersionName, dry_run: bool = False) -> Pruned:
        """Prunes just those versions. The newest and the tagged are refused."""
        history = self._open()
        named = [to_version(version, "versions") for version in versions]
        expiry = history.expiry()  # So that a drop that was killed can be run again.
        left = [each for each in named if not isinstance(each, int) or each not in expiry]
        retention = Retention(drop=frozenset(history.resolve(each).number for each in left))
        return prune_store(history, retention, to_flag(dry_run, "dry_run"))

    def tag(
        self, name: str, version: VersionName | None = None, *, step: int | None = None
    ) -> Version:
        """Names a version, or moves the name to it. No prune drops a version that has a tag."""
        name, history = to_tag(name, "name"), self._open()
        record = history.resolve(version, step)
        tag_if_it_opens(history, name, record)
        return describe(history, [record])[0]

    def untag(self, name: str) -> None:
        """The version stays, until a prune drops it."""
        untag_version(self._open(), to_tag(name, "name"))

    def tags(self) -> dict[str, Version]:
        """Each tag's version, sorted by name."""
        history = self._open()
        names = history.tags().names
        records = run_all(history.record, sorted(set(names.values())))
        versions = {version.number: version for version in describe(history, records)}
        return {name: versions[names[name]] for name in sorted(names)}

    def rollback(
        self,
        version: VersionName | None = None,
        *,
        step: int | None = None,
        progress: Progress | None = None,
    ) -> Version:
        """Commits a new newest version that equals that one, and refers to its layers.

        Restarts resume from it, and followers move to it. A job that is still saving to the store
        gets a ConflictError. The versions in between are abandoned, and still restore by number.
        """
        check_callable(progress, "progress")
        if version is None and step is None:
            raise InvalidInputError("Name the version or the step to roll back to.")
        history = self._open()
        with self._commit_lock:
            record = history.resolve(version, step)
            self._committer = None  # Its next commit goes on from the rollback.
            return roll_back(history, record, progress).version()

    def copy(
        self,
        destination: "Url | DeltaStore",
        *,
        version: VersionName | None = None,
        step: int | None = None,
        progress: Progress | None = None,
    ) -> Version:
        """Makes or updates a mirror, and returns its newest version. It is safe to kill.

        With `version` or `step`, it forks: `destination` becomes a new store with only that one.
        A URL gets this store's `storage_options`. For others, pass a DeltaStore.
        """
        check_callable(progress, "progress")
        history, folder = self._open(), folder_of(destination, self._folder, "destination")
        if folder.holds(self._folder) or self._folder.holds(folder):
            raise InvalidInputError(f"The destination {folder} overlaps the store. Name another.")
        if version is None and step is None:
            record = mirror_store(history, folder, progress)
            return describe(History.open(folder), [record])[0]
        snapshot = self._snapshot(version, step)
        committer = Committer.of_new_store(folder, history.identity.kind)
        return commit_copy(snapshot, committer, progress).version()

    def verify(self, *, quick: bool = False, progress: Progress | None = None) -> Report:
        """Checks every byte, or if `quick` only sizes. Damage is reported, and not raised."""
        check_callable(progress, "progress")
        return verify_store(self._open(), to_flag(quick, "quick"), progress)

    def repair(
        self,
        *,
        source: "Url | DeltaStore | None" = None,
        dry_run: bool = False,
        progress: Progress | None = None,
    ) -> Repaired:
        """Mends damaged objects, from the mirror `source` if there is one. It drops no version.

        If the newest version still does not restore, it rolls back to the newest that does.
        """
        check_callable(progress, "progress")
        mirror = None if source is None else folder_of(source, self._folder, "source")
        with self._commit_lock:
            self._history = self._committer = None
            return repair_store(self._folder, mirror, to_flag(dry_run, "dry_run"), progress)

    def upgrade(self) -> bool:
        """Lets writers that start from now on use the newest format. False if they already do.

        It rewrites no data. Older releases can no longer open the store, so update readers first.
        """
        return upgrade_store(self._open())

    def _open(self) -> History:
        if self._history is None:
            self._history = History.open(self._folder)
        return self._history

    def _between(
        self,
        since: VersionName,
        until: VersionName | None,
        action: Callable[[Snapshot, Snapshot], T],
    ) -> T:
        for what, version in (("since", since), ("until", until)):
            if version is not None:
                to_version(version, what)
        old = self._snapshot(since, None)
        return self._with(until, None, partial(action, old))

    def _with(
        self, version: VersionName | None, step: int | None, action: Callable[[Snapshot], T]
    ) -> T:
        return moving_on(lambda: action(self._snapshot(version, step)), version, step)

    def _snapshot(self, version: VersionName | None, step: int | None) -> Snapshot:
        history = self._open()
        return Snapshot.open(history, history.resolve(version, step))


def folder_of(store: Url | DeltaStore, beside: Folder, what: str) -> Folder:
    """A second store that a call names. A URL takes the options of the folder `beside`."""
    if isinstance(store, DeltaStore):
        return store._folder
    try:
        return beside.at(store)
    except InvalidInputError as error:
        raise InvalidInputError(f"{what}: {error}") from None
