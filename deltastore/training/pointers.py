"""What trainers' checkpoints have in common: small files that point to versions of a store."""

import logging
import sys
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from torch import nn

from deltastore.errors import ConflictError, DeltaStoreError, NotFoundError, noting
from deltastore.saving import Track
from deltastore.storage import Folder, Url
from deltastore.store import DeltaStore, Version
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
        history = History.open(Folder(store))
        later = [n for n in history.expiry().kept(history.resolve().number) if n >= version]
        saves = _saves(record.version() for record in history.folder.map(history.record, later))
        last = max(number for number, save in saves.items() if save.number == version)
        return snapshot if last == version else open_version(store, last)


def check_undoes_no_edit(store: str, version: int) -> None:
    """For a job that resumes in its own store. Trainers go by their files, and miss the newest."""
    history = History.open(Folder(store))
    edit = history.resolve()
    while edit.number != version and edit.amends:
        parent = history.record(edit.number - 1)
        if edit.erasures == parent.erasures:
            break
        edit = parent  # An erasure has reached every version.
    if edit.number != version and _edited(edit.version()):
        raise ConflictError(
            f"Version {edit.number} of {history.folder} is a revert or a rollback, at step "
            f"{edit.step}, and this checkpoint would undo it. Resume from the checkpoint of that "
            f"step. Or run `{history.folder.command('rollback')} --version {version}`, and then "
            "any revert again."
        )


def drop_versions(store: str, is_stale: Callable[[Version], bool]) -> None:
    """But for the store's newest, and the tagged. A save and its edits stay or go together."""
    try:
        opened = DeltaStore(store)
        versions = opened.versions()
        saves = _saves(versions)
        tagged = {saves[each.number].number for each in versions if each.tags}
        stale = [
            number
            for number, save in list(saves.items())[:-1]
            if save.number not in tagged and is_stale(save)
        ]
        if stale:
            opened.drop(*stale)
    except DeltaStoreError as error:
        log.warning("The space of old checkpoints in %s was not freed: %s", Folder(store), error)


def _saves(versions: Iterable[Version]) -> dict[int, Version]:
    """By number, the version that a pointer would name: the one that has the last training."""
    saves: dict[int, Version] = {}
    for each in versions:
        saves[each.number] = saves.get(_edited(each), each)
    return saves


def _edited(version: Version) -> int:
    """The version that a revert, an erasure or a rollback has made it from, or else 0."""
    if version.amends:
        return version.number - 1
    return (
        (version.restored_from or 0) if version.kind == "delta" else 0
    )  # A job goes back in full.


def prefixed_stats(checkpointer: Checkpointer) -> dict[str, float]:
    return {f"deltastore/{name}": value for name, value in checkpointer.stats().items()}
