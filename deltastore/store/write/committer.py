"""Creates and upgrades a store, and appends its records. A `Transaction` calls it to commit."""

import logging
import secrets
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import replace

from deltastore.errors import ConflictError, DeltaStoreError, LostStoreError
from deltastore.storage import Folder
from deltastore.store.format import (
    FORMAT,
    HEAD,
    IDENTITY,
    VERSIONS,
    Head,
    Identity,
    Kind,
    LayerRef,
    Record,
    Table,
    new_layer_path,
    numbered,
    with_checksum,
)
from deltastore.store.read import History, tables_of
from deltastore.store.write.draft import Draft
from deltastore.store.write.mending import MendingHistory

log = logging.getLogger("deltastore")

_NOTES = {"published": "A published store is lossy, and has no optimizer state to resume from. "}


class Committer:
    """A store's one writer. Once it loses a commit to another, it is stopped for good.

    `parent` is the version that the next one will follow. A commit that ended in an error may
    have landed all the same. Its record is *in doubt* until the store has been asked again.
    """

    def __init__(self, folder: Folder, kind: Kind) -> None:
        self.folder, self._kind = folder, kind
        self._history: MendingHistory | None = None
        self._in_doubt: set[str] = set()
        self._stopped = False
        self.parent: Record | None = None
        self.has_begun = False
        """Whether it has named a layer. From then on, a new version may be its own."""

    @staticmethod
    def of_new_store(folder: Folder, kind: Kind) -> "Committer":
        committer = Committer(folder, kind)
        committer.sync()
        if committer.parent is not None:
            raise ConflictError(f"{folder} already has versions. Name a new store.")
        return committer

    def sync(self, view: Folder | None = None) -> History | None:
        """Makes the store's newest version the parent of the next. Returns None without a store.

        It looks through the `view` of its folder, if one is given.
        """
        self._check_running()
        found = History.find(view or self.folder)
        self._history = MendingHistory(self.folder, found.identity) if found else None
        if found is not None:
            self._check_kind(found)
        self.parent = found.newest() if found else None
        return found

    def next_layer_path(self) -> str:
        """Creates the store if need be. `parent` moves on if a record in doubt has landed."""
        self._check_running()
        if self._history is None:
            self._history = MendingHistory(self.folder, self._create().identity)
        if not self.has_begun:
            self._history.check_not_being_copied_to()
        landed = self._history.find_record(self._next) if self._in_doubt else None
        if landed is not None:
            if landed.id not in self._in_doubt:
                raise self._stop()
            self.parent, self._in_doubt = landed, set()
        self.has_begun = True
        return new_layer_path(self._next)

    @property
    def format(self) -> int:
        """The store's, as it was when this opened it. Ask after `next_layer_path`."""
        return self.history.identity.format

    @property
    def history(self) -> History:
        """Ask after `next_layer_path`."""
        assert self._history is not None
        return self._history

    def parent_tables(self) -> dict[str, Table]:
        if self._history is None or self.parent is None:
            return {}
        return tables_of(self._history, self.parent)

    def next_record(self, layer: LayerRef, draft: Draft, *, step: int, extra: Any) -> Record:
        """Makes the record for `append`, and writes nothing."""
        history, parent = self._history, self.parent
        assert history is not None
        # A delta on a store that has been emptied would be acknowledged and unreadable.
        if parent is None:
            history.check_identity()
        elif history.reread(parent, mend_if_missing=draft.full).id != parent.id:
            raise self._stop()
        base, rests_on = self._next, draft.rests_on
        if parent is not None and not draft.full and not rests_on:
            base, rests_on = parent.base, parent.rests_on
        return Record(
            store=history.identity.id,
            number=self._next,
            id=secrets.token_hex(16),
            parent=parent.id if parent else None,
            base=base,
            rests_on=rests_on,
            erasures=parent.erasures if parent else 0,
            restored_from=draft.restored_from,
            step=step,
            time=datetime.now(UTC),
            extra=extra,
            layer=layer,
        )

    def append(self, record: Record) -> None:
        """Commits. After a ConflictError the record is not in the store, and never will be."""
        assert self._history is not None
        self._in_doubt.add(record.id)
        if not self.folder.create(numbered(VERSIONS, record.number), with_checksum(record)):
            self._in_doubt.remove(record.id)
            if self._history.record(record.number).id in self._in_doubt:
                raise ConflictError(
                    f"An earlier save that seemed to fail became version {record.number} after "
                    "all. Save again."
                )
            raise self._stop()
        self.parent, self._in_doubt = record, set()
        try:
            self.folder.replace(HEAD, with_checksum(Head(record.store, record.number)))
        except DeltaStoreError as error:  # The version is durable, and readers look past the head.
            log.warning("Version %d is saved, but: %s", record.number, error)

    def was_overtaken(self) -> bool:
        """After a failure: whether another writer has taken the number that it was after."""
        taken = self.history.find_record(self._next)
        return taken is not None and taken.id not in self._in_doubt

    @property
    def _next(self) -> int:
        return self.parent.number + 1 if self.parent else 1

    def _create(self) -> History:
        history = History.find(self.folder)
        if history is None:
            self.folder.create(
                IDENTITY, with_checksum(Identity(FORMAT, secrets.token_hex(16), self._kind))
            )
            history = History.open(self.folder)
        self._check_kind(history)
        self.folder.create(HEAD, with_checksum(Head(history.identity.id, 0)))
        return history

    def _check_kind(self, history: History) -> None:
        if history.identity.kind != self._kind:
            raise ConflictError(
                f"{self.folder} is a store of kind {history.identity.kind!r}, and this needs one "
                f"of kind {self._kind!r}. {_NOTES.get(history.identity.kind, '')}"
                "A store keeps its kind for life, so use another URL."
            )

    def _check_running(self) -> None:
        if self._stopped:
            raise self._stop()

    def _stop(self) -> LostStoreError:
        self._stopped = True
        if self._kind == "published":
            return LostStoreError(
                f"Another writer committed to {self.folder} first, so this one is stopped. If the "
                "stream was rolled back, restore the trainer from before the fault, and make a new "
                "Publisher. Otherwise give each job its own URL."
            )
        return LostStoreError(
            f"Another writer committed to {self.folder} first, so this one is stopped. "
            "Give each job its own URL. After a rollback, or once the other job has ended, start "
            "this one again."
        )


def upgrade_store(history: History) -> bool:
    """One atomic write. A format only adds to the one before, so the layers stay as they are."""
    history.check_identity()
    if history.identity.format == FORMAT:
        return False
    upgraded = replace(history.identity, format=FORMAT)
    history.folder.replace(IDENTITY, with_checksum(upgraded))
    history.folder.sync([IDENTITY])  # Before any layer of the new format can be committed.
    history.identity = upgraded
    return True
