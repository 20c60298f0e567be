"""What a saver checks: its store, and the ranks' steps."""

import contextlib
from collections.abc import Sequence

from deltastore.errors import ConflictError, InvalidInputError, MismatchError, StorageError
from deltastore.ranks import Ranks
from deltastore.storage import Folder, temporary_name
from deltastore.store.format import HEAD
from deltastore.store.read import History
from deltastore.store.write import Committer


def check_same_url(folder: Folder, urls: Sequence[str]) -> None:
    """Runs on the leader. `urls` are those of all ranks."""
    if len(set(urls)) > 1:
        raise InvalidInputError(f"The ranks name different stores: {sorted(set(urls))[:4]}.")
    History.find(folder)  # Raises if something other than a store is there.


def check_store_is_shared(folder: Folder, ranks: Ranks) -> None:
    """The same path may be a disk of its own on each host. All ranks call this together."""

    def write_probe() -> str:
        name = temporary_name(HEAD)  # If we crash, a prune takes it for debris.
        folder.create(name, b"probe")
        return name

    def check_seen(seen: list[bool]) -> None:
        with contextlib.suppress(StorageError):
            folder.remove(name)
        if not all(seen):
            raise MismatchError(
                f"Rank {seen.index(False)} does not see what rank 0 writes to {folder}. All ranks "
                "must share the store: use a network filesystem or an object store."
            )

    name = ranks.on_leader(write_probe)
    ranks.agree(lambda: folder.get(name, 64) is not None, check_seen)


def check_same_step(steps: Sequence[int]) -> None:
    for rank, step in enumerate(steps):
        if step != steps[0]:
            raise MismatchError(
                f"Rank 0 is saving step {steps[0]}, and rank {rank} step {step}. "
                "Save at the same step on every rank."
            )


def check_first_save(committer: Committer, may_append: bool) -> None:
    """A saver with no baseline must not bury the versions of a run that it forgot to resume."""
    committer.sync()
    if committer.parent is not None and not may_append:
        raise ConflictError(
            f"{committer.folder} already has versions, up to step {committer.parent.step}. "
            "Call restore() first to go on from them, or use another URL. With start_over=True "
            "they count as old versions, which keep_last and its kin will prune."
        )
