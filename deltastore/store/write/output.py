"""Sees a layer's objects onto the disk: a chunk alone, several together, or a bundle of arrays."""

import itertools
import threading
import zipfile
from collections.abc import Callable
from concurrent.futures import Future

from deltastore.storage import Folder, ZarrArray, ceil_div, group_metadata, thread_pool

_MOST_UNSYNCED = 192  # Each is an open file.


class Output:
    """Writes and syncs without holding up the threads that encode.

    `put` and `put_chunk` may be called from any thread. `sizes` has each object's, by path.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._waiters = thread_pool()  # They wait for the disk, or for a small object's request.
        self._documents: list[Future[None]] = []
        self._unsynced = threading.Semaphore(_MOST_UNSYNCED)
        self._sync_failure: BaseException | None = None
        self._unfilled: dict[str, tuple[ZarrArray, dict[int, list[bytes]]]] = {}
        self._lock = threading.Lock()  # For `_unfilled`.
        self.sizes: dict[str, int] = {}

    def put(self, path: str, *pieces: bytes) -> None:
        self._raise_sync_failure()
        wait_until_durable = self._folder.start_put(path, *pieces)
        self.sizes[path] = sum(map(len, pieces))
        self._unsynced.acquire()
        self._waiters.submit(self._sync, wait_until_durable)

    def put_document(self, path: str, document: bytes) -> None:
        if path not in self.sizes:  # Rows and tombstones share their shard's group.
            self.sizes[path] = len(document)
            self._documents.append(self._waiters.submit(self._folder.put, path, document))

    def put_chunk(self, array: ZarrArray, index: int, pieces: list[bytes]) -> None:
        """A chunk that shares its object waits in memory for the others."""
        path, per_object = array.chunk_path(index), array.chunks_per_object
        if not per_object:
            return self.put(path, *pieces)
        to_the_end = ceil_div(array.shape[0], array.chunk_rows) - index // per_object * per_object
        with self._lock:
            _, chunks = self._unfilled.setdefault(path, (array, {}))
            chunks[index] = pieces
            if len(chunks) < min(per_object, to_the_end):
                return
            del self._unfilled[path]
        self._put_together(path, array, chunks)

    def finish(self) -> None:
        """Waits until everything is durable. No other call may be running."""
        while self._unfilled:  # Their arrays have turned out shorter than planned.
            path, (array, chunks) = self._unfilled.popitem()
            self._put_together(path, array, chunks)
        for future in self._documents:
            future.result()
        self._waiters.shutdown()
        self._raise_sync_failure()
        self._folder.sync(list(self.sizes))

    def close(self) -> None:
        for future in self._documents:
            future.cancel()
        self._waiters.shutdown()  # The syncs run even after a failure, which closes their files.
        self._unfilled = {}

    def _put_together(self, path: str, array: ZarrArray, chunks: dict[int, list[bytes]]) -> None:
        in_order = [chunks[index] for index in sorted(chunks)]
        index = array.object_index([sum(map(len, pieces)) for pieces in in_order])
        self.put(path, *itertools.chain(*in_order), index)

    def _sync(self, wait_until_durable: Callable[[], None]) -> None:
        try:
            wait_until_durable()
        except BaseException as error:
            self._sync_failure = error
        finally:
            self._unsynced.release()

    def _raise_sync_failure(self) -> None:
        if self._sync_failure is not None:
            raise self._sync_failure


class Bundle:
    """Small arrays of one rank, gathered in memory into one uncompressed zip.

    Its root is a Zarr group, laid out as the layer's own. `add` may be called from any thread.
    `planned` counts the raw bytes that have been promised a place in it.
    """

    def __init__(self, layer: str, name: str) -> None:
        self.name, self.planned, self._prefix = name, 0, f"{layer}/"
        self._file, self._lock = _Pieces(), threading.Lock()
        self._archive = zipfile.ZipFile(self._file, "w")

    def add(self, path: str, *pieces: bytes) -> int:
        """Takes the path that an object of its own would have. Returns the offset of its bytes."""
        member = zipfile.ZipInfo(path.removeprefix(self._prefix))
        with self._lock, self._archive.open(member, "w") as file:
            offset = self._file.tell()
            for piece in pieces:
                file.write(piece)
        return offset

    def finish(self, documents: dict[str, bytes]) -> list[bytes]:
        for path, document in {**documents, f"{self._prefix}zarr.json": group_metadata()}.items():
            self.add(path, document)
        self._archive.close()
        return self._file.take()


class _Pieces:
    """A file for zipfile that copies nothing. It seeks only to write a member's header again."""

    def __init__(self) -> None:
        self._by_offset: dict[int, bytes] = {}
        self._offset = 0

    def write(self, piece: bytes) -> int:
        self._by_offset[self._offset] = piece
        self._offset += len(piece)
        return len(piece)

    def seek(self, offset: int) -> None:
        self._offset = offset

    def tell(self) -> int:
        return self._offset

    def flush(self) -> None: ...

    def close(self) -> None: ...

    def take(self) -> list[bytes]:
        """Joins the small pieces, which would cost a system call each."""
        pieces, self._by_offset, joined = self._by_offset.values(), {}, []
        for small, run in itertools.groupby(pieces, lambda piece: len(piece) < 1 << 16):
            some = list(run)
            joined += [b"".join(some)] if small else some
        return joined
