"""What a store needs of a filesystem."""

import uuid
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import BinaryIO, Protocol

TEMPORARY = ".tmp-"


def temporary_name(target: str = "") -> str:
    """Once its `target` exists, a temporary object is known to be debris."""
    return f"{TEMPORARY}{uuid.uuid4().hex}{target}"


def target_of(name: str) -> str | None:
    return name[len(TEMPORARY) + 32 :] if name.startswith(TEMPORARY) else None


class UploadError(Exception):
    """Carries a filesystem's error, which a library that wrote to the file may have hidden."""

    def __init__(self, cause: Exception) -> None:
        self.cause = cause


class Backend(Protocol):
    """Objects under one root, by relative path. Thread-safe; raises the filesystem's errors."""

    def get(self, path: str, limit: int, start: int = 0) -> bytes:
        """Returns at most `limit` bytes of an object from `start`, or raises FileNotFoundError."""

    def put(self, path: str, pieces: Iterable[bytes]) -> Callable[[], None] | None:
        """Writes a new object. If it returns a function, the data is durable only after that."""

    def open(self, path: str, mode: str) -> AbstractContextManager[BinaryIO]:
        """Opens a large object, with mode "rb" or "wb". A written one is synced when closed."""

    def sync(self, paths: list[str]) -> None:
        """Makes the names of objects that `put` wrote durable, and those of their folders."""

    def create(self, path: str, data: bytes) -> None:
        """Writes an object atomically and durably, or raises if it exists."""

    def replace(self, path: str, data: bytes) -> None:
        """Writes an object atomically, over any that exists."""

    def names(self, folder: str, may_be_file: bool) -> list[str]:
        """Lists a folder's children. One that does not exist has none, and a file has itself."""

    def sizes(self, folder: str) -> dict[str, int]:
        """Maps the path of every object below a folder to its size."""

    def remove(self, path: str) -> None:
        """Deletes an object or a whole folder, if it exists."""

    def move(self, source: str, target: str) -> None:
        """Renames an object or a folder to a name that is free."""
