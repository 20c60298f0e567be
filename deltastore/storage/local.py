"""A local folder. fsspec's own local filesystem never syncs, and its exclusive create races."""

import contextlib
import ctypes
import errno
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO, cast

from deltastore.storage.backend import temporary_name
from deltastore.storage.parallel import run_all

_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK)
_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None)  # Only Linux has it.
_START_WRITING = 2
_BYTES_AT_ONCE = 2 << 20


class LocalBackend:
    def __init__(self, root: str) -> None:
        self._root = root

    def get(self, path: str, limit: int, start: int = 0) -> bytes:
        try:
            descriptor = os.open(self._full(path), os.O_RDONLY)
            try:
                size = min(limit, max(0, os.fstat(descriptor).st_size - start))
                data = os.pread(descriptor, size, start)
                while len(data) < size and (
                    more := os.pread(descriptor, size - len(data), start + len(data))
                ):
                    data += more
                return data
            finally:
                os.close(descriptor)
        except (NotADirectoryError, IsADirectoryError):
            raise FileNotFoundError(path) from None

    def put(self, path: str, pieces: Iterable[bytes]) -> Callable[[], None]:
        full = self._full(path)
        try:
            return _write(full, pieces)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(full), exist_ok=True)
            return _write(full, pieces)

    @contextlib.contextmanager
    def open(self, path: str, mode: str) -> Iterator[BinaryIO]:
        if mode == "wb":
            _make_folder(os.path.dirname(self._full(path)))
        with open(self._full(path), mode) as file:
            yield cast(BinaryIO, file)
            if mode == "wb":
                file.flush()
                os.fsync(file.fileno())

    def sync(self, paths: list[str]) -> None:
        folders = {""}
        for path in paths:
            while path := os.path.dirname(path):
                folders.add(path)
        run_all(_sync_folder, [self._full(folder) for folder in folders])

    def create(self, path: str, data: bytes) -> None:
        full = self._full(path)
        with _staged(full, data) as temporary:
            try:
                os.link(temporary, full)
            except OSError as error:
                if error.errno not in _NO_HARD_LINKS:
                    raise
                _rename_if_absent(temporary, full)
        _sync_folder(os.path.dirname(full))

    def replace(self, path: str, data: bytes) -> None:
        while True:
            with (
                _staged(self._full(path), data) as temporary,
                contextlib.suppress(FileNotFoundError),
            ):
                return os.replace(temporary, self._full(path))  # Or a prune took it for debris.

    def names(self, folder: str, may_be_file: bool) -> list[str]:
        try:
            return os.listdir(self._full(folder))
        except (FileNotFoundError, NotADirectoryError):
            # An object store shows a plain file as a folder that holds itself. Do the same.
            return (
                [os.path.basename(self._full(folder))] if os.path.isfile(self._full(folder)) else []
            )

    def sizes(self, folder: str) -> dict[str, int]:
        """`os.walk` would take a folder that it cannot read for an empty one."""
        try:
            entries = list(os.scandir(self._full(folder)))
        except FileNotFoundError:
            return {}
        except NotADirectoryError:
            is_file = os.path.isfile(self._full(folder))
            return {folder: os.path.getsize(self._full(folder))} if is_file else {}
        found = {}
        for entry in entries:
            path = f"{folder}/{entry.name}".lstrip("/")
            with contextlib.suppress(FileNotFoundError):
                if not entry.is_dir():
                    found[path] = entry.stat().st_size
                elif not entry.is_symlink():
                    found |= self.sizes(path)
        return found

    def remove(self, path: str) -> None:
        full = self._full(path)
        while True:
            try:
                mode = os.lstat(full).st_mode  # `lexists` would take any error for absence.
            except (FileNotFoundError, NotADirectoryError):
                return
            try:
                shutil.rmtree(full) if stat.S_ISDIR(mode) else os.unlink(full)
            except OSError as error:
                # Someone else may be removing it too, or a compaction that lost may still fill it.
                if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST):
                    raise

    def move(self, source: str, target: str) -> None:
        os.rename(self._full(source), self._full(target))
        _sync_folder(os.path.dirname(self._full(target)))

    def _full(self, path: str) -> str:
        return f"{self._root}/{path}" if path else self._root


def _write(full: str, pieces: Iterable[bytes]) -> Callable[[], None]:
    """Sends a file on its way to the disk, and returns the way to wait for it.

    One fsync right after each write leaves the disk idle, and commits its journal every time.
    """
    # Exclusive, so that names which differ only in case collide loudly where case is ignored.
    # Only a file that stays open is sure to hear of errors. Many do, so they have no buffers.
    file = open(full, "xb", buffering=0)  # noqa: SIM115
    try:
        sent = written = 0
        for rest in (memoryview(piece) for piece in pieces):
            written += len(rest)
            while rest:
                rest = rest[file.write(rest) :]
            if written - sent >= _BYTES_AT_ONCE:
                # Whole pages only: one that is on its way may have to be waited for.
                _start_writing(file, sent, written // _BYTES_AT_ONCE * _BYTES_AT_ONCE - sent)
                sent = written // _BYTES_AT_ONCE * _BYTES_AT_ONCE
        _start_writing(file, sent, 0)
    except BaseException:
        file.close()
        raise

    def finish() -> None:
        with file:
            os.fsync(file.fileno())

    return finish


def _start_writing(file: BinaryIO, start: int, size: int) -> None:
    """A size of 0 means up to the end."""
    if _sync_file_range is not None:
        _sync_file_range(file.fileno(), ctypes.c_int64(start), ctypes.c_int64(size), _START_WRITING)


@contextlib.contextmanager
def _staged(full: str, data: bytes) -> Iterator[str]:
    """Yields a synced temporary file beside `full`."""
    folder = os.path.dirname(full)
    _make_folder(folder)
    temporary = os.path.join(folder, temporary_name(os.path.basename(full)))
    try:
        _write(temporary, [data])()
        yield temporary
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary)


def _rename_if_absent(temporary: str, full: str) -> None:
    """Stands in for a hard link. The kernel drops the lock if its holder is killed."""
    import fcntl

    with open(os.path.join(os.path.dirname(full), ".lock"), "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if os.path.exists(full):
            raise FileExistsError(full)
        os.rename(temporary, full)


def _make_folder(folder: str) -> None:
    if not os.path.isdir(folder):
        _make_folder(os.path.dirname(folder))
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder)
        _sync_folder(os.path.dirname(folder))


def _sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some mounts cannot sync folders.
            raise
    finally:
        os.close(descriptor)
