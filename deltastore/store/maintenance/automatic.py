"""The policy that keeps a growing store cheap to read and to hold."""

from concurrent.futures import Executor

from deltastore.errors import NotFoundError
from deltastore.storage.arrays import Encoding
from deltastore.store.format.records import Record
from deltastore.store.maintenance import compaction
from deltastore.store.maintenance.pruning import prune
from deltastore.store.maintenance.retention import Policy
from deltastore.store.progress import Progress
from deltastore.store.read.history import History


def compact_if_due(
    history: History,
    encoding: Encoding,
    progress: Progress | None = None,
    executor: Executor | None = None,
) -> Record | None:
    """Returns the version that it compacted, if any."""
    newest = history.newest()
    if newest is None or not compaction.is_due(history.chain(newest)):
        return None
    try:
        compaction.compact(history, newest, encoding, progress, executor)
    except NotFoundError:  # Someone else compacted a later version, and pruned this one.
        return None
    return newest


def maintain(
    history: History, encoding: Encoding, policy: Policy, progress: Progress | None = None
) -> None:
    try:
        compact_if_due(history, encoding, progress)
    finally:  # If the disk is full, this is what may help.
        prune(history, policy, thorough=False)
