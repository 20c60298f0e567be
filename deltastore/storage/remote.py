"""Any fsspec filesystem, with the quirks of each kept out of sight."""

import contextlib
import os
import posixpath
import threading
from typing import Any

import fsspec

from deltastore.storage.backend import temporary_name

_OBJECT_STORES = {"s3", "gs", "gcs", "abfs", "az"}
# fsspec shares instances across the process, and most synchronous ones are not thread-safe.
_serial = threading.RLock()


def _unlock_in_child() -> None:
    global _serial
    _serial = threading.RLock()


os.register_at_fork(after_in_child=_unlock_in_child)


class RemoteBackend:
    def __init__(self, url: str, options: dict[str, Any]) -> None:
        # With its listings cache, s3fs misses new keys even when asked for them by name.
        self._fs, root = fsspec.core.url_to_fs(url, **{**options, "use_listings_cache": False})
        self._root = root.rstrip("/")
        protocol = self._fs.protocol
        protocols = {protocol} if isinstance(protocol, str) else set(protocol)
        self._flat = bool(protocols & _OBJECT_STORES)
        # Otherwise s3fs asks for the size before each read.
        self._get_options = {"max_concurrency": 1} if "s3" in protocols else {}

    def get(self, path: str, limit: int) -> bytes:
        with self._turn():
            try:
                return bytes(
                    self._fs.cat_file(self._full(path), start=0, end=limit, **self._get_options)
                )
            except (FileNotFoundError, PermissionError):
                raise
            except OSError:
                if self._flat and self._fs.size(self._full(path)) == 0:
                    return b""  # S3 refuses every range of an empty object.
                raise

    def put(self, path: str, *pieces: bytes) -> None:
        data = b"".join(pieces)
        with self._turn():
            if not self._flat:
                self._fs.makedirs(posixpath.dirname(self._full(path)), exist_ok=True)
            self._fs.pipe_file(self._full(path), data)

    def sync(self, paths: list[str]) -> None:
        """An object store's reply means durable, and fsspec offers others no way to ask."""

    def create(self, path: str, data: bytes) -> None:
        if self._flat:
            self._fs.pipe_file(self._full(path), data, mode="create")
            return
        with _serial:
            if self._fs.exists(self._full(path)):
                raise FileExistsError(path)
            self.replace(path, data)

    def replace(self, path: str, data: bytes) -> None:
        if self._flat:
            self.put(path, data)
            return
        temporary = posixpath.join(posixpath.dirname(path), temporary_name())
        self.put(temporary, data)
        self.move(temporary, path)

    def names(self, folder: str) -> list[str]:
        with self._turn():
            try:
                found = self._fs.ls(self._full(folder), detail=True)
            except FileNotFoundError:
                return []
        # Consoles mark an empty folder with an empty object of the folder's own name.
        return [
            posixpath.basename(item["name"].rstrip("/"))
            for item in found
            if item["name"].strip("/") != self._full(folder).strip("/") or item.get("size")
        ]

    def sizes(self, folder: str) -> dict[str, int]:
        with self._turn():
            found = self._fs.find(self._full(folder), detail=True)
        start = len(self._root.lstrip("/"))
        return {name.lstrip("/")[start:].lstrip("/"): item["size"] for name, item in found.items()}

    def remove(self, path: str) -> None:
        with self._turn(), contextlib.suppress(FileNotFoundError):
            self._fs.rm(self._full(path), recursive=True)

    def move(self, source: str, target: str) -> None:
        with self._turn():
            self._fs.mv(self._full(source), self._full(target), recursive=True)

    def _full(self, path: str) -> str:
        return f"{self._root}/{path}" if path else self._root

    def _turn(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self._fs.async_impl else _serial
