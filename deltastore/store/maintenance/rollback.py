"""Makes an older version the newest, by committing one that rests on its layers."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from deltastore.errors import (
    ConflictError,
    DamagedStoreError,
    LostStoreError,
    NotFoundError,
    StorageError,
)
from deltastore.store.format import Record
from deltastore.store.maintenance.tagging import tag_version, untag_version
from deltastore.store.maintenance.verification import read_back
from deltastore.store.read import History, Snapshot
from deltastore.store.results import Progress
from deltastore.store.write import Committer, Draft, Transaction, commit_copy, copy_dense

_TRIES = 3
_TRIES_TO_STOP = 50


def roll_back(history: History, record: Record, progress: Progress | None) -> Record:
    """A writer that is still running loses the store, and is told so at its next save."""
    history.check_identity()
    snapshot = Snapshot.open(history, record)
    refers = history.identity.format >= 3 and _can_rest_on(history, record, progress)

    def commit(committer: Committer) -> Record:
        if not refers:
            return commit_copy(snapshot, committer, progress, restored_from=record.number)
        with _kept_meanwhile(history, record):
            return commit_no_rows(snapshot, committer, is_rollback=True)

    return as_the_writer(history, commit)


def as_the_writer(history: History, commit: Callable[[Committer], Record]) -> Record:
    """Takes the store from a job that is still saving to it, if need be."""
    for _ in range(_TRIES):
        committer = _committer(history)
        try:
            return commit(committer)
        except (LostStoreError, StorageError):  # A prune sweeps the layer of one that has lost.
            if not committer.was_overtaken():
                raise
        _stop_writer(history)
    raise ConflictError(f"Some job keeps saving to {history.folder}. Stop it, and try again.")


def _can_rest_on(history: History, record: Record, progress: Progress | None) -> bool:
    """If not, a copy may still succeed: it reads only what the version needs, from merges too."""
    if history.tags().is_closed(record.number) or record.number in history.expiry():
        return False
    try:
        read_back(history.folder, history.chain(record, merges=()), progress)
    except DamagedStoreError:
        return False
    return True


@contextlib.contextmanager
def _kept_meanwhile(history: History, record: Record) -> Iterator[None]:
    name = f"rolling back to {record.number}"
    tag_version(history, name, record)
    try:
        yield
    finally:
        with contextlib.suppress(NotFoundError):
            untag_version(history, name)


def _stop_writer(history: History) -> None:
    """A rollback may never overtake a job that saves often. An empty delta on its newest does."""
    for _ in range(_TRIES_TO_STOP):
        committer = _committer(history)
        assert committer.parent is not None
        with contextlib.suppress(LostStoreError, StorageError, NotFoundError):
            commit_no_rows(Snapshot.open(history, committer.parent), committer)
            return


def commit_no_rows(
    snapshot: Snapshot, committer: Committer, *, is_rollback: bool = False, **notes: object
) -> Record:
    """Commits a version that equals the snapshot. Its layer has only the dense state.

    `notes` are more fields of its record.
    """
    record, path = snapshot.record, committer.next_layer_path()
    tables, ranks = snapshot.tables, snapshot.ranks
    draft = Draft(path, committer.format, snapshot.encoding, tables, frozenset(), False, ranks)
    if is_rollback:
        draft = replace(draft, restored_from=record.number, rests_on=record.spans)
    with Transaction(committer.folder, draft) as transaction:
        copy_dense(snapshot, transaction.writer)
        notes |= {"not_finite": record.not_finite, "amends": not is_rollback}
        return transaction.commit(
            committer, step=record.step, extra=record.extra, notes=lambda: notes
        )


def _committer(history: History) -> Committer:
    history.check_identity()
    committer = Committer(history.folder, history.identity.kind)
    committer.sync()
    return committer
