"""Any fsspec filesystem, with the quirks of each kept out of sight."""

import base64
import contextlib
import hashlib
import inspect
import os
import posixpath
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, BinaryIO, cast

import fsspec
from fsspec.asyn import sync

from deltastore.errors import UnsupportedError
from deltastore.storage.backend import UploadError, temporary_name
from deltastore.storage.drivers import check_release, protocol_of
from deltastore.storage.failures import status_of
from deltastore.storage.parallel import CONNECTIONS, is_exiting, run_all, thread_pool

_AZURE = {"abfs", "abfss", "az"}
_OBJECT_STORES = {"s3", "gs", "gcs", *_AZURE}
_CHECKSUMS = {"ContentMD5": "md5", "ChecksumSHA256": "sha256"}
_COPY_SECONDS = 3600
_MOST_PARTS, _PART_BYTES = 9000, 50 << 20  # S3 allows 10,000. That is the size in s3fs.
_MOST_BYTES_IN_ONE_PUT = 64 << 20
# fsspec shares instances across the process, and most synchronous ones are not thread-safe.
_serial = threading.RLock()


def _unlock_in_child() -> None:
    global _serial
    _serial = threading.RLock()


os.register_at_fork(after_in_child=_unlock_in_child)


class RemoteBackend:
    def __init__(self, url: str, options: dict[str, Any]) -> None:
        # With its listings cache, s3fs misses new keys even when asked for them by name.
        self._url, self._options = url, {**options, "use_listings_cache": False}
        if url.startswith(("sftp://", "ssh://")):  # They pass all options on to paramiko.
            del self._options["use_listings_cache"]
        if url.startswith(("s3://", "s3a://")):  # botocore would allow only 10.
            given = (fsspec.config.conf.get("s3", {}) | options).get("config_kwargs") or {}
            self._options["config_kwargs"] = {"max_pool_connections": CONNECTIONS, **given}
        check_release(fsspec.get_filesystem_class(protocol_of(url)))
        self._fs, root = fsspec.core.url_to_fs(url, **self._options)
        self._root = root.rstrip("/")
        protocol = self._fs.protocol
        protocols = {protocol} if isinstance(protocol, str) else set(protocol)
        self._flat = bool(protocols & _OBJECT_STORES)
        self._sftp, self._s3 = "sftp" in protocols, "s3" in protocols
        self._azure, self._checksum_header = bool(protocols & _AZURE), "ContentMD5"
        # An s3fs that can split a read would first ask for the size. Earlier ones lack the option.
        splits = self._s3 and "max_concurrency" in inspect.signature(self._fs._cat_file).parameters
        self._get_options = {"max_concurrency": 1} if splits else {}

    def reconnect(self) -> None:
        """Asynchronous filesystems do this by themselves."""
        if not self._fs.async_impl:
            with _serial:
                options = {**self._options, "skip_instance_cache": True}
                self._fs, _ = fsspec.core.url_to_fs(self._url, **options)

    def get(self, path: str, limit: int, start: int = 0) -> bytes:
        full = self._full(path)
        with self._turn():
            try:
                data = self._fs.cat_file(full, start=start, end=start + limit, **self._get_options)
                return bytes(data)
            except (FileNotFoundError, PermissionError):
                raise
            except Exception:
                if self._flat and self._fs.size(full) <= start:
                    return b""  # Object stores refuse a range that starts at the end, or past it.
                raise

    def put(self, path: str, pieces: Iterable[bytes]) -> None:
        self._check_writable()
        data = b"".join(pieces)
        with self._turn():
            self._make_parent(path)
            self._fs.pipe_file(self._full(path), data)

    @contextlib.contextmanager
    def open(self, path: str, mode: str) -> Iterator[BinaryIO]:
        """Only for writing: `Folder` reads by ranges."""
        self._check_writable()
        upload = _Upload(self._turn)
        try:
            upload.attempt(self._make_parent, path)
            upload.file = upload.attempt(self._fs.open, self._full(path), mode)
            try:
                yield cast(BinaryIO, upload)
            finally:
                upload.attempt(upload.file.close)
        except Exception:
            if upload.failure is None:
                raise
        if upload.failure is not None:
            raise UploadError(upload.failure)

    def sync(self, paths: list[str]) -> None:
        """An object store's reply means durable, and fsspec offers others no way to ask."""

    def create(self, path: str, data: bytes) -> None:
        if self._flat:
            self._put_whole(path, data, mode="create")
            return
        with _serial:  # Only SFTP has a way to keep other processes out: its plain rename.
            if self._fs.exists(self._full(path)):
                raise FileExistsError(path)
            self._stage(path, data, self._fs.ftp.rename if self._sftp else self._rename)

    def replace(self, path: str, data: bytes) -> None:
        if self._flat:
            self._put_whole(path, data)
            return
        with _serial:
            self._stage(path, data, self._rename)

    def names(self, folder: str, may_be_file: bool) -> list[str]:
        with self._turn():
            try:
                if self._s3 and not may_be_file:  # Where `ls` finds nothing, it asks once more.
                    found = sync(self._fs.loop, self._fs._lsdir, self._full(folder))
                else:
                    found = self._fs.ls(self._full(folder), detail=True)
            except (FileNotFoundError, NotADirectoryError):
                found = []
            if not found and not self._flat and self._fs.isfile(self._full(folder)):
                return [posixpath.basename(self._full(folder))]
        # Consoles mark an empty folder with an empty object of the folder's own name.
        return [
            posixpath.basename(item["name"].rstrip("/"))
            for item in found
            if item["name"].strip("/") != self._full(folder).strip("/") or item.get("size")
        ]

    def sizes(self, folder: str) -> dict[str, int]:
        with self._turn():
            found = self._find(folder)
            found = {name: item or self._fs.info(name) for name, item in found.items()}
        found = {n: item for n, item in found.items() if item["type"] == "file" and n[-1] != "/"}
        start = len(self._root.lstrip("/"))
        return {name.lstrip("/")[start:].lstrip("/"): item["size"] for name, item in found.items()}

    def remove(self, path: str) -> None:
        # fsspec's own `rm` and `mv` would take brackets and stars in the URL for patterns.
        has_folders = not self._flat or self._gcs_bucket_is("bucket_hns_enabled")
        found = self._find(path, withdirs=self._azure or has_folders)
        folders = [name for name, item in found.items() if item.get("type") == "directory"]
        run_all(lambda name: self._drop(self._fs.rm_file, name), found.keys() - set(folders))
        if self._azure:
            # With a hierarchical namespace, folders are objects too. adlfs makes up the others.
            folders = [name for name in folders if "metadata" in found[name]] + [self._full(path)]
        elif not has_folders:
            folders = []  # s3fs reports a prefix that is being written as one.
        for folder in sorted(folders, reverse=True):
            self._drop(self._fs.rm_file if self._azure else self._fs.rmdir, folder)

    def move(self, source: str, target: str) -> None:
        if self._sftp:
            with _serial:
                self._fs.mv(self._full(source), self._full(target))
            return

        def copy(path: str) -> None:
            new = target + path.removeprefix(source)
            part = paths[path] // _MOST_PARTS
            options = {"block": part} if self._s3 and part > _PART_BYTES else {}
            with self._turn():
                self._make_parent(new)
                self._fs.cp_file(self._full(path), self._full(new), **options)
            if self._azure:
                self._wait_for_copy(new, paths[path])

        # A folder cannot appear at once, but readers start from its root document. That goes last.
        paths = self.sizes(source)
        roots = [path for path in paths if path in (f"{source}/zarr.json", f"{source}/.metadata")]
        try:
            run_all(copy, set(paths) - set(roots))
            run_all(copy, roots)
        except BaseException:
            self.remove(target)
            raise
        with contextlib.suppress(Exception):  # A retry would start from half a source.
            self.remove(source)

    def _put_whole(self, path: str, data: bytes, **options: str) -> None:
        """A checksum makes an S3 server reject an upload that was cut. Some would keep it."""
        self._check_writable()
        header, checksum = self._checksum_header, {}
        if self._s3 and len(data) <= _MOST_BYTES_IN_ONE_PUT:
            digest = hashlib.new(_CHECKSUMS[header], data, usedforsecurity=False).digest()
            checksum = {header: base64.b64encode(digest).decode()}
        try:
            with self._turn():
                self._fs.pipe_file(self._full(path), data, **options, **checksum)
        except Exception as error:
            if status_of(error) != 501 or "ContentMD5" not in checksum:
                raise
            self._checksum_header = "ChecksumSHA256"  # What a directory bucket takes instead.
            self._put_whole(path, data, **options)

    def _check_writable(self) -> None:
        if self._gcs_bucket_is("zonal_bucket"):
            raise UnsupportedError(
                "A zonal GCS bucket shows an object before all of it is written, and cannot copy "
                "one. Write to a regional bucket."
            )

    def _gcs_bucket_is(self, what: str) -> bool:
        """gcsfs asks once, and remembers. Its earlier releases know only one kind of bucket."""
        ask = getattr(self._fs, f"_is_{what}", None)
        return bool(ask and sync(self._fs.loop, ask, self._root.partition("/")[0]))

    def _wait_for_copy(self, path: str, size: int) -> None:
        """adlfs only starts a copy. Until Azure has finished it, the new blob is empty."""
        deadline = time.monotonic() + _COPY_SECONDS
        while self._fs.info(self._full(path), refresh=True)["size"] != size:
            if time.monotonic() > deadline:
                raise RuntimeError(f"Azure has not finished copying it in {_COPY_SECONDS} s")
            time.sleep(0.2)

    def _find(self, path: str, withdirs: bool = False) -> dict[str, dict[str, Any]]:
        with self._turn():
            found = self._fs.find(self._full(path), withdirs=withdirs, detail=True)
            if isinstance(found, list):  # What adlfs gives for a file, whatever `detail` says.
                found = {name: self._fs.info(name) for name in found}
            if not self._flat:  # `find` takes a lost connection for an empty folder. This raises.
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    self._fs.info(self._full(path))
        return dict(found)

    def _stage(self, path: str, data: bytes, rename: Callable[[str, str], None]) -> None:
        folder, name = posixpath.split(path)
        temporary = posixpath.join(folder, temporary_name(name))
        try:
            self.put(temporary, [data])
            rename(self._full(temporary), self._full(path))
        except Exception:
            self._drop(self._fs.rm_file, self._full(temporary))
            raise

    def _rename(self, source: str, target: str) -> None:
        if type(self._fs).mv is not fsspec.AbstractFileSystem.mv:
            self._fs.mv(source, target)
        else:  # It would do just this, after taking the names for patterns.
            self._fs.cp_file(source, target)
            self._fs.rm_file(source)

    def _drop(self, remove: Callable[[str], None], full: str) -> None:
        with self._turn(), contextlib.suppress(FileNotFoundError):
            remove(full)

    def _make_parent(self, path: str) -> None:
        parent = posixpath.dirname(self._full(path))
        if not self._flat and not self._fs.exists(parent):
            self._fs.makedirs(parent, exist_ok=True)

    def _full(self, path: str) -> str:
        return f"{self._root}/{path}" if path else self._root

    def _turn(self) -> contextlib.AbstractContextManager[Any]:
        if not self._fs.async_impl:
            return _serial
        if is_exiting() and hasattr(self._fs, "loop"):
            # The loop looks host names up on a thread pool, and its own has stopped.
            self._fs.loop.set_default_executor(thread_pool())
        return contextlib.nullcontext()


class _Upload:
    """A file whose every call waits for its turn on the connection. It keeps its first failure."""

    def __init__(self, turn: Callable[[], Any]) -> None:
        self._turn = turn
        self.file: Any = None
        self.failure: Exception | None = None

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self.file, name)
        return partial(self.attempt, attribute) if callable(attribute) else attribute

    def write(self, data: bytes) -> Any:
        if isinstance(self.file, fsspec.spec.AbstractBufferedFile):
            # Parts grow with the file, so that S3's 10,000 are enough for its largest object.
            self.file.blocksize = max(self.file.blocksize, self.file.tell() // 2000)
        return self.attempt(self.file.write, data)

    def attempt(self, action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            with self._turn():
                return action(*arguments)
        except Exception as error:
            self.failure = self.failure or error
            raise
