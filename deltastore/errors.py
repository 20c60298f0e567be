"""Every error that a user can cause or meet."""

import contextlib
from collections.abc import Iterator


class DeltaStoreError(Exception):
    """The base of all deltastore errors. The message names the cause and the next step."""


class InvalidInputError(DeltaStoreError, ValueError):
    """An argument cannot be used. Nothing was written."""


class NoStoreError(DeltaStoreError):
    """The URL holds no store, or holds something else."""


class NotFoundError(DeltaStoreError, LookupError):
    """The store has no such version, table or column."""


class DamagedStoreError(DeltaStoreError):
    """An object is missing, truncated, altered or swapped. `path` is its path in the store."""

    def __init__(self, message: str, path: str = "", reason: str = "") -> None:
        super().__init__(message)
        self.path, self.reason = path, reason


class StorageError(DeltaStoreError):
    """The filesystem failed: a full disk, a refused permission, a lost connection."""


class ConflictError(DeltaStoreError):
    """The write would bury or mix with someone else's data."""


class LostStoreError(ConflictError):
    """Another writer has committed. This one can never save to the store again."""


class MismatchError(DeltaStoreError):
    """The model differs from the stored one, or the ranks differ from each other."""


class UnsupportedError(DeltaStoreError):
    """A module, value or store format that this release cannot handle exactly."""


class CoordinationError(DeltaStoreError):
    """Another rank died, or did not answer in time."""


@contextlib.contextmanager
def noting(consequence: str) -> Iterator[None]:
    """Adds a sentence to the message of any of these errors that leaves the block."""
    try:
        yield
    except DeltaStoreError as error:
        error.args = (f"{error} {consequence}",)
        raise
