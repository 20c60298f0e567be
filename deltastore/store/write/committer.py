"""Appends versions to a store, one at a time."""

import contextlib
import logging
import secrets
from datetime import UTC, datetime
from typing import Any

from deltastore.errors import ConflictError, DeltaStoreError
from deltastore.storage.folder import Folder
from deltastore.store.format.records import FORMAT, Head, Identity, Kind, LayerRef, Record, seal
from deltastore.store.format.schema import Table
from deltastore.store.read.history import HEAD, IDENTITY, VERSIONS, History, numbered
from deltastore.store.read.layer import Layer, new_layer_path

log = logging.getLogger("deltastore")

_NOTES = {"published": "A published store is lossy, and has no optimizer state to resume from. "}


class Committer:
    """A store's one writer. Once it loses a commit to another, it is stopped for good.

    `begin` names a layer. Once that is durable `commit` records it, or else `abandon` drops it.
    """

    def __init__(self, folder: Folder, kind: Kind) -> None:
        self._folder, self._kind = folder, kind
        self._history: History | None = None
        self._in_doubt: dict[str, Record] = {}
        self._stopped = False
        self.parent: Record | None = None

    def sync(self) -> History | None:
        """Makes the store's newest version the parent of the next. Returns None without a store."""
        self._check_running()
        self._history = History.find(self._folder)
        if self._history is not None:
            self._check_kind(self._history)
        self.parent = self._history.newest() if self._history else None
        return self._history

    def successor(self) -> "Committer":
        """A committer to take over from this one, if what it is meant for succeeds."""
        self._check_running()
        return Committer(self._folder, self._kind)

    def begin(self) -> str:
        """Returns the path for the next layer. `parent` moves on if a failed commit has landed."""
        self._check_running()
        if self._history is None:
            self._history = self._create()
        if self._in_doubt and (landed := self._history.find_record(self._next)) is not None:
            if landed.id not in self._in_doubt:
                raise self._stop()
            self.parent, self._in_doubt = landed, {}
        return new_layer_path(self._next)

    def parent_tables(self) -> dict[str, Table]:
        if self._history is None or self.parent is None:
            return {}
        return Layer.last_of(self._history, self.parent).tables

    def commit(
        self,
        layer: LayerRef,
        *,
        full: bool,
        step: int,
        extra: Any,
        restored_from: int | None = None,
    ) -> Record:
        history, parent = self._history, self.parent
        assert history is not None
        # A delta on a store that has been emptied would be acknowledged and unreadable.
        if parent is None:
            history.check_identity()
        elif history.record(parent.number).id != parent.id:
            raise self._stop()
        record = Record(
            store=history.identity.id,
            number=self._next,
            id=secrets.token_hex(16),
            parent=parent.id if parent else None,
            base=self._next if full or parent is None else parent.base,
            restored_from=restored_from,
            step=step,
            time=datetime.now(UTC),
            extra=extra,
            layer=layer,
        )
        self._in_doubt[record.id] = record
        if not self._folder.create(numbered(VERSIONS, record.number), seal(record)):
            del self._in_doubt[record.id]
            if history.record(record.number).id in self._in_doubt:
                raise ConflictError(
                    f"An earlier save that seemed to fail became version {record.number} after "
                    "all. Save again."
                )
            raise self._stop()
        self.parent, self._in_doubt = record, {}
        try:
            self._folder.replace(HEAD, seal(Head(record.store, record.number)))
        except DeltaStoreError as error:  # The version is durable, and readers look past the head.
            log.warning("Version %d is saved, but: %s", record.number, error)
        return record

    def abandon(self, path: str) -> None:
        """Frees the space of a layer that no record can ever name, if it can."""
        if not any(path.endswith(record.layer.name) for record in self._in_doubt.values()):
            with contextlib.suppress(DeltaStoreError):
                self._folder.remove(path)

    @property
    def _next(self) -> int:
        return self.parent.number + 1 if self.parent else 1

    def _create(self) -> History:
        if (history := History.find(self._folder)) is None:
            self._folder.create(IDENTITY, seal(Identity(FORMAT, secrets.token_hex(16), self._kind)))
            history = History.open(self._folder)
        self._check_kind(history)
        self._folder.create(HEAD, seal(Head(history.identity.id, 0)))
        return history

    def _check_kind(self, history: History) -> None:
        if history.identity.kind != self._kind:
            raise ConflictError(
                f"{self._folder} is a store of kind {history.identity.kind!r}, and this needs one "
                f"of kind {self._kind!r}. {_NOTES.get(history.identity.kind, '')}"
                "A store keeps its kind for life, so use another URL."
            )

    def _check_running(self) -> None:
        if self._stopped:
            raise self._stop()

    def _stop(self) -> ConflictError:
        self._stopped = True
        return ConflictError(
            f"Another writer committed to {self._folder} first, so this one is stopped. "
            "Give each job its own URL, or end the other job and start this one again."
        )
