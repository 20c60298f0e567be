"""What trainers' checkpoints have in common: small files that point to versions of a store."""

import logging
import sys
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from torch import nn

from deltastore.errors import (
    ConflictError,
    DamagedStoreError,
    DeltaStoreError,
    NotFoundError,
    noting,
)
from deltastore.saving import Track
from deltastore.storage import Folder, Url
from deltastore.store import DeltaStore, Version
from deltastore.store.format import VERSIONS, Record
from deltastore.store.read import History, Snapshot
from deltastore.training.checkpointer import Checkpointer

log = logging.getLogger("deltastore")

_writers = weakref.WeakSet["PointerWriter"]()


class PointerWriter:
    """Writes and removes pointers in order, beside training, each once its version is durable.

    After a failure it does nothing more until `wait`, so no old pointer goes in place of a new one.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "deltastore-pointers")
        self._last: Future[bool] | None = None
        _writers.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return PointerWriter, ()

    def after(self, save: Future[Version], write: Callable[[Version], None]) -> None:
        self._submit(lambda: write(save.result()), save)

    def then(self, action: Callable[[], None]) -> None:
        self._submit(action, None)

    def wait(self) -> None:
        """Raises the error of a pointer. That of a save is for its Checkpointer to raise."""
        if self._last is not None:
            wait([self._last])
            last, self._last = self._last, None
            last.result()

    def _submit(self, action: Callable[[], None], save: Future[Version] | None) -> None:
        before = self._last

        def run() -> bool:
            may_run = (before is None or before.result()) and not (save and save.exception())
            if may_run:
                action()
            return may_run

        self._last = self._thread.submit(run)


def wait_for_all_pointers() -> None:
    """Of this process. Whatever reads one calls this first."""
    wait([last for writer in list(_writers) if (last := writer._last) is not None])


def trainers_checkpointer(
    model: nn.Module, store: str, optimizer: Any, track: Track, state: Any = None
) -> Checkpointer:
    """It compacts as a job that prunes does, but the trainer says what to drop."""
    return Checkpointer(
        model,
        store,
        optimizer=[] if optimizer is None else optimizer,
        state=state,
        keep_last=sys.maxsize,
        start_over=True,
        track=track,
    )


def open_version(store: str, version: int) -> Snapshot:
    history = History.open(Folder(store))
    return Snapshot.open(history, history.resolve(version))


def follow(pointer: Url, store: str, version: int, record_id: str) -> Snapshot:
    """A pointer stands for its version with the reverts that have been made to it."""
    hint = f"{Folder(pointer)} points to version {version} of {Folder(store)}."
    with noting(f"{hint} Keep the two together, and tag a version to keep it."):
        snapshot = open_version(store, version)
        if snapshot.record.id != record_id:
            raise NotFoundError("The version of that number is another run's.")
        history, own = History.open(Folder(store)), [version]
        kept = history.expiry().kept(max(history.numbers(VERSIONS), default=0))
        for number in (each for each in kept if each > version):
            try:
                if _edited(history, history.record(number)) in own:
                    own.append(number)
            except DamagedStoreError as error:
                if number - 1 in own:  # It may be a revert.
                    raise
                log.warning("%s", error)
        return snapshot if own[-1] == version else open_version(store, own[-1])


def check_undoes_no_edit(store: str, version: int) -> None:
    """For a job that resumes in its own store. Trainers go by their files, and miss the newest."""
    history = History.open(Folder(store))
    edit = history.resolve()
    while edit.number != version and edit.amends and not edit.layer.rows:
        edit = history.record(edit.number - 1)  # An erasure has reached every version.
    if edit.number != version and _edited(history, edit):
        name = edit.extra.get("checkpoint") if isinstance(edit.extra, dict) else None
        raise ConflictError(
            f"Version {edit.number} of {history.folder} is a revert or a rollback, at step "
            f"{edit.step}, and this checkpoint would undo it. Resume from "
            f"{name or 'the checkpoint of that step'}. Or run "
            f"`{history.folder.command('rollback')} --version {version}`, and any revert again."
        )


def drop_versions(store: str, is_stale: Callable[[Version], bool]) -> None:
    """But for the store's newest, and the tagged. A save and its edits stay or go together."""
    try:
        history = History.open(Folder(store))
        saves: dict[int, Record] = {}  # By number, the version that a pointer would name.
        for record in history.kept():
            saves[record.number] = saves.get(_edited(history, record), record)
        tagged = {saves[n].number for n in history.tags().names.values() if n in saves}
        stale = [
            number
            for number, save in list(saves.items())[:-1]
            if save.number not in tagged and is_stale(save.version())
        ]
        if stale:
            DeltaStore(store).drop(*stale)
    except DeltaStoreError as error:
        log.warning("The space of old checkpoints in %s was not freed: %s", Folder(store), error)


def _edited(history: History, record: Record) -> int:
    """The version that a revert, an erasure or a rollback has made it from, or else 0."""
    if record.amends:
        return record.number - 1
    origin = record.restored_from  # A job that has gone back has that too, but has trained since.
    is_rollback = origin and record.stall is None and history.record(origin).step == record.step
    return origin if origin and is_rollback else 0


def prefixed_stats(checkpointer: Checkpointer) -> dict[str, float]:
    return {f"deltastore/{name}": value for name, value in checkpointer.stats().items()}
