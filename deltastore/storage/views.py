"""Two views of a folder: one that holds changes back, and one that has read ahead."""

import operator
import posixpath
from collections.abc import Iterable
from functools import partial

from deltastore.storage.arrays import MAX_CHUNK_BYTES
from deltastore.storage.folder import Folder

_MOST_BYTES = 2 * MAX_CHUNK_BYTES


class Overlay(Folder):
    """Only `replace`, `create`, `remove` and `take_from` may be used to change it."""

    def __init__(self, below: Folder) -> None:
        self.__dict__.update(below.__dict__)
        self._below = below
        self._changes: dict[str, bytes | Folder | None] = {}  # None if removed.

    def take_from(self, other: Folder, path: str) -> None:
        self._changes[path] = other

    def replace(self, path: str, data: bytes) -> None:
        self._changes[path] = data

    def create(self, path: str, data: bytes) -> bool:
        return self._changes.setdefault(path, data) == data

    def remove(self, path: str) -> None:
        self._changes[path] = None

    def sync(self, paths: list[str]) -> None:
        """`apply` does."""

    def undo(self, path: str) -> None:
        del self._changes[path]

    def names(self, folder: str = "", *, may_be_file: bool = False) -> list[str]:
        names = set(super().names(folder, may_be_file=may_be_file))
        for path, change in self._changes.items():
            parent, name = posixpath.split(path)
            if parent == folder:
                names = names - {name} if change is None else names | {name}
        return sorted(names)

    def apply(self) -> None:
        """In the order of the changes, each durable before the next."""
        for path, change in self._changes.items():
            if change is None:
                self._below.remove(path)
            else:
                self._below.replace(
                    path,
                    change.require(path, _MOST_BYTES) if isinstance(change, Folder) else change,
                )
            self._below.sync([path])

    def _read(self, path: str, start: int, size: int) -> bytes | None:
        change = self._changes.get(path, self._below)
        if isinstance(change, Folder):
            return change._read(path, start, size)
        return None if change is None else change[start : start + size]


class ReadAhead(Folder):
    """Answers from what `fetch` has read, until it is told to `forget` that."""

    def __init__(self, below: Folder) -> None:
        below._call("open", "", lambda backend: backend)  # Once, for both and for all threads.
        self.__dict__.update(below.__dict__)
        self.forget()

    def fetch(self, paths: Iterable[str], limit: int, folders: Iterable[str] = ()) -> None:
        """All in one round trip. Those objects may then be read with up to that `limit`."""

        def read(path: str) -> None:
            self._objects[path] = self._read(path, 0, limit + 1)

        def list_names(folder: str) -> None:
            self._listings[folder] = self.names(folder)

        requests = [*(partial(read, p) for p in paths), *(partial(list_names, f) for f in folders)]
        self.map(operator.call, requests)

    def forget(self) -> None:
        self._objects: dict[str, bytes | None] = {}
        self._listings: dict[str, list[str]] = {}

    def names(self, folder: str = "", *, may_be_file: bool = False) -> list[str]:
        return (
            list(self._listings[folder])
            if folder in self._listings
            else super().names(folder, may_be_file=may_be_file)
        )

    def _read(self, path: str, start: int, size: int) -> bytes | None:
        if path not in self._objects:
            return super()._read(path, start, size)
        data = self._objects[path]
        return None if data is None else data[start : start + size]
