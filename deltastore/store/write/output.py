"""Sees a layer's objects onto the disk, without holding up the threads that encode them."""

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future

from deltastore.storage import Folder, ZarrArray, ceil_div, thread_pool

_MOST_UNSYNCED = 192  # Each is an open file.


class Output:
    """`put` and `put_chunk` may be called from any thread. `sizes` has each object's, by path."""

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
