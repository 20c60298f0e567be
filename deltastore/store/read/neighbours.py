"""Fetches small chunks that lie near each other in a bundle with one request."""

import operator
import threading
from collections.abc import Iterable

from deltastore.storage import Folder, Place

# A larger chunk is worth a request of its own.
_SMALL_ON_DISK, _SMALL_ON_SERVER = 256 << 10, 1 << 20
_GAP_BYTES = 32 << 10
_RUN_BYTES = 8 << 20
_MOST_BYTES = 128 << 20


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
