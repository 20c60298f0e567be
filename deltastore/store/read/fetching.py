"""Saves a reader requests: keeps the chunks that it will ask for again, and fetches small ones
that lie near each other together.
"""

import operator
import random
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from deltastore.storage import Array, Folder, Place

BUDGET = 128 << 20
_chance = random.SystemRandom()  # The global generator is part of the state being restored.

# A larger chunk is worth a request of its own.
_SMALL_ON_DISK, _SMALL_ON_SERVER = 256 << 10, 1 << 20
_GAP_BYTES = 32 << 10
_RUN_BYTES = 8 << 20
_MOST_BYTES = 128 << 20


class ChunkCache:
    """A delta's chunk spans many windows of its table, which would each fetch and decode it anew.

    It is thread-safe, and a copy or a pickle of it is empty.
    Past its budget it drops chunks at random. Windows ask in a cycle, so the oldest is the next.
    """

    def __init__(self) -> None:
        self._chunks: dict[Hashable, Array] = {}
        self._bytes = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return ChunkCache, ()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._chunks

    def get(self, key: Hashable, read: Callable[[], Array], *, keep_cached: bool) -> Array:
        """Keeps the chunk only if `keep_cached`. Nobody may write to it."""
        with self._lock:
            chunk = self._take(key)
        if chunk is None:
            chunk = read()
        if keep_cached:
            with self._lock:
                self._take(key)  # Another thread may have read it too.
                self._chunks[key] = chunk
                self._bytes += chunk.nbytes
                while self._bytes > BUDGET:
                    self._take(_chance.choice(list(self._chunks)))
        return chunk

    def _take(self, key: Hashable) -> Array | None:
        chunk = self._chunks.pop(key, None)
        self._bytes -= 0 if chunk is None else chunk.nbytes
        return chunk


class _Run:
    """A range of an object. It keeps its bytes from the first of its chunks to the last."""

    def __init__(self, path: str, start: int) -> None:
        self.path, self.start, self.stop, self.chunks = path, start, start, 0
        self._data: bytes | None = None
        self._lock = threading.Lock()

    def take(self, folder: Folder, offset: int, size: int) -> bytes:
        with self._lock:
            data = self._data or folder.require_range(self.path, self.start, self.stop - self.start)
            self.chunks -= 1
            self._data = data if self.chunks else None
        return data[offset - self.start : offset - self.start + size]


class Neighbours:
    """Takes the places that are about to be fetched. Thread-safe."""

    def __init__(self, folder: Folder, places: Iterable[Place] = ()) -> None:
        self._folder, self._runs = folder, dict[Place, _Run]()
        largest = _SMALL_ON_DISK if folder.is_local else _SMALL_ON_SERVER
        small = {place for place in places if place.size <= largest}
        run, total = None, 0
        for place in sorted(small, key=operator.attrgetter("path", "offset")):
            assert place.offset is not None
            if run is None or not _extends(run, place.path, place.offset):
                run = _Run(place.path, place.offset)
            total += place.offset + place.size - run.stop
            if total > _MOST_BYTES:
                break
            run.stop, run.chunks = max(run.stop, place.offset + place.size), run.chunks + 1
            self._runs[place] = run

    def fetch(self, place: Place) -> bytes:
        run = self._runs.pop(place, None) if self._runs else None
        if run is None or place.offset is None:
            return place.fetch(self._folder)
        return place.whole(self._folder, run.take(self._folder, place.offset, place.size))


def _extends(run: _Run, path: str, offset: int) -> bool:
    return path == run.path and offset <= min(run.stop + _GAP_BYTES, run.start + _RUN_BYTES)
