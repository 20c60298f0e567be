"""Sees a layer's objects onto the disk: a chunk alone, several together, or a stream of pieces."""

import itertools
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from deltastore.errors import DeltaStoreError
from deltastore.storage import Folder, ZarrArray, ceil_div, is_exiting, thread_pool

_MOST_UNSYNCED = 192  # Each is an open file.
_MOST_STREAMS = 2
_SMALL_BYTES = 64 << 10
_WORTH_STREAMING = 2 << 20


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
        self._streams: list[Stream] = []
        self.sizes: dict[str, int] = {}

    def put(self, path: str, *pieces: bytes) -> None:
        self._raise_sync_failure()
        wait_until_durable = self._folder.start_put(path, pieces)
        self.sizes[path] = sum(map(len, pieces))
        self._unsynced.acquire()
        self._waiters.submit(self._sync, wait_until_durable)

    def stream(self, path: str) -> "Stream":
        for earlier in self._streams[:-_MOST_STREAMS]:  # Their pieces wait in memory.
            earlier.wait_if_ended()
        self._streams.append(stream := Stream(self._folder, path))
        return stream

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
        for stream in self._streams:
            self.sizes[stream.path] = stream.wait()
        self._waiters.shutdown()
        self._raise_sync_failure()
        self._folder.sync(list(self.sizes))

    def close(self) -> None:
        for future in self._documents:
            future.cancel()
        for stream in self._streams:
            stream.abandon()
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


class _AbandonedError(DeltaStoreError):
    pass


class Stream:
    """An object that goes to the disk while it is still being made. One thread at a time adds."""

    def __init__(self, folder: Folder, path: str) -> None:
        self.path, self.size, self._folder, self._has_ended = path, 0, folder, False
        self._pieces = queue.SimpleQueue[bytes | bool]()  # A last one says whether it is whole.
        self._small: list[bytes] = []  # They would cost a system call each.
        self._writer, self._written = thread_pool(threads=1), list[Future[None]]()

    def add(self, *pieces: bytes) -> None:
        for piece in pieces:
            self.size += len(piece)
            if len(piece) < _SMALL_BYTES:
                self._small.append(piece)
            else:
                self._send(piece)
        if self.size > _WORTH_STREAMING and self._folder.is_local and not is_exiting():
            self._start()

    def end(self) -> None:
        self._send(True)
        self._has_ended = True
        self._start()

    def wait_if_ended(self) -> None:
        if self._has_ended:
            self.wait()

    def wait(self) -> int:
        """Until it is durable. Returns its size."""
        self._written[0].result()
        self._writer.shutdown()
        return self.size

    def abandon(self) -> None:
        self._pieces.put(False)
        self._writer.shutdown()

    def _send(self, piece: bytes | bool) -> None:
        self._pieces.put(b"".join(self._small))
        self._pieces.put(piece)
        self._small = []

    def _start(self) -> None:
        if not self._written:
            write = self._folder.start_put
            self._written.append(self._writer.submit(lambda: write(self.path, self._arriving())()))

    def _arriving(self) -> Iterator[bytes]:
        while not isinstance(piece := self._pieces.get(), bool):
            yield piece
        if not piece:
            raise _AbandonedError
