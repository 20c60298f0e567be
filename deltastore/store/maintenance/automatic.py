"""The routine that keeps a growing store cheap to read and to hold."""

from concurrent.futures import Executor

from deltastore.errors import NotFoundError
from deltastore.store.format import Record
from deltastore.store.maintenance.compaction import compact_version, compaction_is_due
from deltastore.store.maintenance.pruning import prune_store
from deltastore.store.maintenance.retention import Retention
from deltastore.store.progress import Progress
from deltastore.store.read import History


def compact_if_due(
    history: History, progress: Progress | None = None, executor: Executor | None = None
) -> Record | None:
    """Returns the version that it compacted, if any."""
    newest = history.newest()
    if newest is None or not compaction_is_due(history.chain(newest)):
        return None
    try:
        compact_version(history, newest, progress, executor)
    except NotFoundError:  # Someone else compacted a later version, and pruned this one.
        return None
    return newest


def compact_and_prune(
    history: History, retention: Retention, progress: Progress | None = None
) -> None:
    try:
        compact_if_due(history, progress)
    finally:  # If the disk is full, this is what may help.
        prune_store(history, retention, thorough=False)
