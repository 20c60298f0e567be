"""Makes an older version the newest, by committing a full copy of it."""

import contextlib

from deltastore.errors import ConflictError, NotFoundError, StorageError
from deltastore.store.format import Record
from deltastore.store.read import History, Snapshot
from deltastore.store.results import Progress
from deltastore.store.write import (
    Committer,
    Draft,
    LostStoreError,
    Transaction,
    commit_copy,
    copy_dense,
)

_TRIES = 3
_TRIES_TO_STOP = 50


def roll_back(history: History, record: Record, progress: Progress | None) -> Record:
    """A writer that is still running loses the store, and is told so at its next save."""
    snapshot = Snapshot.open(history, record)
    for _ in range(_TRIES):
        committer = _committer(history)
        try:
            return commit_copy(snapshot, committer, progress, restored_from=record.number)
        except (LostStoreError, StorageError):  # A prune sweeps the layer of one that has lost.
            if not committer.was_overtaken():
                raise
        _stop_writer(history)
    raise ConflictError(f"Some job keeps saving to {history.folder}. Stop it, and try again.")


def _stop_writer(history: History) -> None:
    """A full copy would never overtake a job that saves often. An empty delta does."""
    for _ in range(_TRIES_TO_STOP):
        committer = _committer(history)
        assert committer.parent is not None
        with contextlib.suppress(LostStoreError, StorageError, NotFoundError):
            newest, path = Snapshot.open(history, committer.parent), committer.next_layer_path()
            draft = Draft(
                path,
                committer.format,
                newest.encoding,
                newest.tables,
                frozenset(),
                False,
                newest.ranks,
            )
            with Transaction(history.folder, draft) as transaction:
                copy_dense(newest, transaction.writer)
                transaction.commit(committer, step=newest.record.step, extra=newest.record.extra)
                return


def _committer(history: History) -> Committer:
    history.check_identity()
    committer = Committer(history.folder, history.identity.kind)
    committer.sync()
    return committer
