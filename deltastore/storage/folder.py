"""The objects under one URL, with retries, clear errors and no credentials in them."""

import contextlib
import copy
import io
import logging
import os
import posixpath
import random
import re
import shlex
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, BinaryIO, Literal, TypeVar

from deltastore.errors import DamagedStoreError, DeltaStoreError, InvalidInputError, StorageError
from deltastore.storage.backend import Backend, UploadError
from deltastore.storage.failures import (
    BrokenUploadError,
    OutOfSpaceError,
    explain,
    is_out_of_space,
    is_transient,
    without_credentials,
)
from deltastore.storage.local import LocalBackend
from deltastore.storage.parallel import CONNECTIONS, in_order, thread_pool

log = logging.getLogger("deltastore")

T = TypeVar("T")
R = TypeVar("R")
Url = str | os.PathLike[str]

RETRY_DELAYS = (0.1, 0.4, 1.6, 4.0)
SLOW_SECONDS = 5.0
_READ_AHEAD = 4 << 20
_jitter = random.SystemRandom()  # The global generator is part of the state being saved.


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")


class Folder:
    """Thread-safe, picklable and usable after a fork. Raises only DeltaStoreErrors."""

    def __init__(self, url: Url, options: Mapping[str, Any] | None = None) -> None:
        text = os.fspath(url) if isinstance(url, str | os.PathLike) else None
        if not isinstance(text, str) or not text or "\0" in text:
            raise InvalidInputError(f"url must be a URL or a path, not {url!r}.")
        options = {} if options is None else options
        if not isinstance(options, Mapping) or not all(isinstance(key, str) for key in options):
            raise InvalidInputError("storage_options must be a dict of fsspec's options.")
        text = re.sub(r"^(file|local)://", "", text)
        self._remote = "://" in text
        protocol = re.match(r"([a-z][a-z0-9]+):/", text)
        if protocol and not self._remote:
            raise InvalidInputError(
                f"A URL starts with {protocol[1]}:// and this has one slash, as pathlib leaves it. "
                "Pass it as a string. For a local folder of that name, put ./ in front."
            )
        self._url = text if self._remote else os.path.abspath(os.path.expanduser(text))
        self._options = dict(options)
        self._rewriting = self._reached = False
        self._opened: tuple[int, Backend] | None = None

    def __str__(self) -> str:
        return without_credentials(self._url) if self._remote else self._url

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_opened": None}

    @property
    def is_local(self) -> bool:
        return not self._remote

    @property
    def local_path(self) -> str | None:
        return None if self._remote else self._url

    def at(self, url: Url) -> "Folder":
        """Another folder, with the same options."""
        return Folder(url, self._options)

    def split(self) -> tuple["Folder", str]:
        """Returns the folder above this one, and this one's name in it."""
        parent, name = posixpath.split(self._url.rstrip("/"))
        if not name or parent.endswith(":"):
            raise InvalidInputError(f"{self} is a root. Name a file or folder inside it.")
        return Folder(parent, self._options), name

    def locate(self, path: str) -> tuple[str, dict[str, Any] | None]:
        """A URL and options for another library. They may hold credentials."""
        return f"{self._url.rstrip('/')}/{path}", (self._options or None) if self._remote else None

    def holds(self, other: "Folder") -> bool:
        """Whether `other` is this folder or lies below it."""
        own, inner = (f._url if f._remote else os.path.realpath(f._url) for f in (self, other))
        return f"{inner.rstrip('/')}/".startswith(f"{own.rstrip('/')}/")

    def map(self, read: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """For reads of small objects. Threads would only slow those that the page cache answers."""
        items, results = list(items), list[R]()
        started, busy = time.perf_counter(), time.thread_time()
        while len(results) < len(items) and (not self._remote or len(items) == 1):
            results.append(read(items[len(results)]))
            if time.perf_counter() - started > 0.002 + 2 * (time.thread_time() - busy):
                break
        if len(results) < len(items):
            with thread_pool(threads=CONNECTIONS) as pool:
                results += in_order(pool, read, items[len(results) :], CONNECTIONS)
        return results

    def get(self, path: str, limit: int) -> bytes | None:
        """Returns an object, or None if it is absent. One above `limit` bytes is damage."""
        data = self._read(path, 0, limit + 1)
        if data is not None and len(data) > limit:
            raise self.damaged(path, f"is larger than {limit:,} bytes")
        return data

    def require(self, path: str, limit: int) -> bytes:
        data = self.get(path, limit)
        if data is None:
            raise self.damaged(path, "is missing")
        return data

    def require_range(self, path: str, start: int, size: int) -> bytes:
        """Returns fewer bytes where the object ends sooner."""
        data = self._read(path, start, size)
        if data is None:
            raise self.damaged(path, "is missing")
        return data

    def wait_if_listed(self, path: str) -> bool:
        """For an object that should be there, and was not found. Tells whether it can now be read.

        NFS remembers that a name was absent, if someone asked just before it appeared. Listing the
        folder usually makes it forget, and otherwise time does.
        """
        parent, name = posixpath.split(path)
        for delay in RETRY_DELAYS:
            if name not in self.names(parent):
                return False
            with contextlib.suppress(DamagedStoreError):  # Any content is above the limit of 0.
                if self.get(path, 0) is None:
                    time.sleep(delay)
                    continue
            return True
        raise StorageError(f"{path} in {self} is listed, but cannot be read yet. Try again.")

    def put(self, path: str, *pieces: bytes) -> None:
        self.start_put(path, pieces)()

    def start_put(self, path: str, pieces: Iterable[bytes]) -> Callable[[], None]:
        """Returns a function that waits until the data is durable. Call it once.

        A local disk gets each piece as it comes.
        """
        pieces = list(pieces) if self._remote else pieces  # It may be tried again.
        if self._rewriting:
            self.replace(path, b"".join(pieces))
            return lambda: None
        finish = self._call("write", path, lambda backend: backend.put(path, pieces))
        return lambda: self._call("write", path, lambda _: finish() if finish else None)

    def rewriting(self) -> "Folder":
        """The same folder, for a task that may run twice: each `put` replaces atomically."""
        twin = copy.copy(self)
        twin._rewriting = True
        return twin

    @contextlib.contextmanager
    def open(self, path: str, mode: Literal["rb", "wb"]) -> Iterator[BinaryIO]:
        """For objects too large to hold. Failures while it is open count as its own.

        Reads are retried. A write cannot be, and raises BrokenUploadError where that would help.
        """
        if self._remote and mode == "rb":
            size = self.sizes(path).get(path)
            if size is None:
                raise StorageError(f"Cannot read {path} in {self}: it does not exist.")
            yield io.BufferedReader(_Ranges(partial(self.require_range, path), size), _READ_AHEAD)
            return
        backend = self._call("open", path, lambda backend: backend)
        try:
            with backend.open(path, mode) as file:
                yield file
            return
        except (OSError, UploadError) as error:
            cause = error.cause if isinstance(error, UploadError) else error
            message = self._explain("read" if mode == "rb" else "write", path, cause)
            failure = BrokenUploadError if self._remote and is_transient(cause) else StorageError
        raise failure(message)

    def sync(self, paths: list[str]) -> None:
        self._call("sync", "", lambda backend: backend.sync(paths))

    def create(self, path: str, data: bytes) -> bool:
        """Creates an object unless it exists, and tells whether it now holds `data`."""

        def create(backend: Backend) -> bool:
            try:
                backend.create(path, data)
            except DeltaStoreError:
                raise
            except Exception as error:
                # The write may have landed although its reply was lost.
                try:
                    landed = backend.get(path, len(data) + 1) == data
                except FileNotFoundError:
                    raise error from None
                if landed:
                    backend.sync([path])
                return landed
            return True

        return self._call("write", path, create)

    def replace(self, path: str, data: bytes) -> None:
        self._call("write", path, lambda backend: backend.replace(path, data))

    def names(self, folder: str = "", *, may_be_file: bool = False) -> list[str]:
        """The root may always be a file, which then lists itself."""
        return self._call(
            "list", folder, lambda each: each.names(folder, may_be_file or not folder)
        )

    def sizes(self, folder: str = "") -> dict[str, int]:
        return self._call("list", folder, lambda backend: backend.sizes(folder))

    def remove(self, path: str) -> None:
        self._call("remove", path, lambda backend: backend.remove(path))

    def move(self, source: str, target: str) -> None:
        self._call("write", target, lambda backend: backend.move(source, target))

    def command(self, name: str) -> str:
        """A command on this folder, as it is typed into a shell."""
        return shlex.join(["deltastore", name, str(self)])

    def damaged(self, path: str, problem: str) -> DamagedStoreError:
        advice = (
            f"`{self.command('verify')}` lists what still restores, and `{self.command('repair')}` "
            "mends the store, or else rolls it back. Add --from MIRROR if you have one."
        )
        return DamagedStoreError(f"{path} in {self} {problem}. {advice}", path, problem)

    def _read(self, path: str, start: int, size: int) -> bytes | None:
        def read(backend: Backend) -> bytes | None:
            try:
                return backend.get(path, size, start)
            except FileNotFoundError:
                return None

        return self._call("read", path, read)

    def _backend(self) -> Backend:
        if self._opened is None or self._opened[0] != os.getpid():
            self._opened = (os.getpid(), self._open())
        return self._opened[1]

    def _open(self) -> Backend:
        if not self._remote:
            return LocalBackend(self._url)
        from deltastore.storage.remote import RemoteBackend  # fsspec is slow to import.

        return RemoteBackend(self._url, self._options)

    def _call(self, verb: str, path: str, action: Callable[[Backend], T]) -> T:
        # A local write is never retried: after a failed fsync, a second one succeeds falsely.
        delays = list(RETRY_DELAYS) if self._remote else []
        while True:
            started = time.monotonic()
            try:
                result = action(self._backend())
            except DeltaStoreError:
                raise
            except Exception as error:
                message = self._explain(verb, path, error)
                failure = OutOfSpaceError if is_out_of_space(error) else StorageError
                slow = time.monotonic() - started > SLOW_SECONDS
                # Its library has retried already, and with no answer yet the URL may be wrong.
                if not delays or not is_transient(error) or (slow and not self._reached):
                    break
                if slow:
                    log.warning("Retrying after this: %s", message)
            else:
                self._reached = True
                return result
            time.sleep(delays.pop(0) * _jitter.uniform(0.5, 1.5))
            with contextlib.suppress(Exception):  # The next attempt reports what is still wrong.
                self._backend().reconnect()  # type: ignore[attr-defined]
        raise failure(message)  # Outside the handler: the cause may quote credentials.

    def _explain(self, verb: str, path: str, error: Exception) -> str:
        where = f"{path} in {self}" if path else str(self)
        return f"Cannot {verb} {where} {explain(error, self._url, self._options)}"


class _Ranges(io.RawIOBase):
    """A file whose every read is a request for a range."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read, self._size, self._offset = read, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._size)[whence]
        return self._offset

    def readinto(self, buffer: Any) -> int:
        size = min(len(buffer), self._size - self._offset, 16 * _READ_AHEAD)
        data = self._read(self._offset, size) if size > 0 else b""
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)
