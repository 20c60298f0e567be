"""Saves a reader requests: keeps the chunks that it will ask for again, and fetches small ones
that lie near each other together.
"""

import operator
import random
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from deltastore.storage import Array, Folder

T = TypeVar("T")

BUDGET = 128 << 20
_chance = random.SystemRandom()  # The global generator is part of the state being restored.

# A larger chunk is worth a request of its own.
_SMALL_ON_DISK, _SMALL_ON_SERVER = 256 << 10, 1 << 20
_GAP_BYTES = 32 << 10
_HEADER_BYTES = 128  # About what a zip has between two members.
RUN_BYTES = 8 << 20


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
        if not keep_cached and key not in self._chunks:
            return read()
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


@dataclass(slots=True)
class Run(Generic[T]):
    """A range of a bundle, for one request, and the `items` whose chunks are in it."""

    path: str
    start: int
    stop: int
    items: list[T]

    @property
    def size(self) -> int:
        return self.stop - self.start


def are_worth_joining(sizes: Sequence[int], extent: int, folder: Folder) -> bool:
    """Whether chunks that spread over so many bytes are best fetched in one request."""
    small = bool(sizes) and max(sizes) <= (_SMALL_ON_DISK if folder.is_local else _SMALL_ON_SERVER)
    return small and extent - sum(sizes) <= (_GAP_BYTES + _HEADER_BYTES) * (len(sizes) - 1)


def runs_in(path: str, ranges: list[tuple[int, int, T]]) -> list[Run[T]]:
    """Joins ranges of one object, each with its start, its stop and an item."""
    runs: list[Run[T]] = []
    for start, stop, item in sorted(ranges, key=operator.itemgetter(0)):
        if not runs or start > min(runs[-1].stop + _GAP_BYTES, runs[-1].start + RUN_BYTES):
            runs.append(Run(path, start, stop, []))
        runs[-1].stop = max(runs[-1].stop, stop)
        runs[-1].items.append(item)
    return runs
