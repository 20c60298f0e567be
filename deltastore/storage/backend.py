"""What a store needs of a filesystem."""

import uuid
from typing import Protocol

TEMPORARY = ".tmp-"


def temporary_name() -> str:
    return TEMPORARY + uuid.uuid4().hex


class Backend(Protocol):
    """Objects under one root, by relative path. Thread-safe; raises the filesystem's errors."""

    def get(self, path: str, limit: int) -> bytes:
        """Returns at most `limit` bytes of an object, or raises FileNotFoundError."""

    def put(self, path: str, *pieces: bytes) -> None:
        """Writes a new object. It need be neither whole nor durable before `sync`."""

    def sync(self, paths: list[str]) -> None:
        """Makes objects that `put` wrote durable, with the folders that lead to them."""

    def create(self, path: str, data: bytes) -> None:
        """Writes an object atomically and durably, or raises if it exists."""

    def replace(self, path: str, data: bytes) -> None:
        """Writes an object atomically, over any that exists."""

    def names(self, folder: str) -> list[str]:
        """Lists a folder's children. A folder that does not exist has none."""

    def sizes(self, folder: str) -> dict[str, int]:
        """Maps the path of every object below a folder to its size."""

    def remove(self, path: str) -> None:
        """Deletes an object or a whole folder, if it exists."""

    def move(self, source: str, target: str) -> None:
        """Renames an object or a folder to a name that is free."""
