"""Decoded chunks that a reader is about to ask for again.

A delta's chunk spans many windows of its table. Without this, each would fetch and decode it anew.
"""

import random
import threading
from collections.abc import Callable, Hashable
from typing import Any

from deltastore.storage import Array

BUDGET = 128 << 20
_chance = random.SystemRandom()  # The global generator is part of the state being restored.


class ChunkCache:
    """Thread-safe. A copy or a pickle of it is empty.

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
