"""Where checksummed bytes lie: in an object of their own, or in a range of a larger one."""

import functools
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import google_crc32c

from deltastore.errors import DamagedStoreError
from deltastore.storage.folder import Folder

Stamp = tuple[int, int]
"""A size and a CRC-32C. A chunk's size includes its checksum, and its CRC does not."""

ALTERED = "fails its checksum: it was altered or swapped"
_PIECE_BYTES = 8 << 20


@dataclass(frozen=True)
class Place:
    """With an `offset`, the bytes are only a range of the object, and `member` names them."""

    path: str
    stamp: Stamp
    offset: int | None = None
    member: str = ""

    @property
    def size(self) -> int:
        return self.stamp[0]

    def fetch(self, folder: Folder) -> bytes:
        """Checks only the size."""
        if self.offset is None:
            return self.whole(folder, folder.require(self.path, self.size))
        return self.whole(folder, folder.require_range(self.path, self.offset, self.size))

    def whole(self, folder: Folder, data: bytes) -> bytes:
        if len(data) != self.size:
            raise self.damaged(folder, f"is truncated to {len(data):,} of {self.size:,} bytes")
        return data

    def damaged(self, folder: Folder, problem: str) -> DamagedStoreError:
        inside = f"holds {self.member}, which " if self.member else ""
        return folder.damaged(self.path, inside + problem)


def stamp_of(*pieces: bytes) -> Stamp:
    return sum(map(len, pieces)), functools.reduce(google_crc32c.extend, pieces, 0)


def check_object(
    folder: Folder, path: str, stamp: Stamp, members: Mapping[Place, Callable[[bytes], object]]
) -> None:
    """Reads a large object in pieces, and raises DamagedStoreError unless it has that stamp.

    Each member's function gets that member's bytes. No piece ends inside one.
    """
    waiting = deque(sorted(members, key=lambda place: place.offset or 0))
    size = crc = 0
    while size < stamp[0]:
        stop, inside = min(size + _PIECE_BYTES, stamp[0]), []
        while waiting and size <= (waiting[0].offset or 0) < stop:
            inside.append(waiting.popleft())
            stop = max(stop, (inside[-1].offset or 0) + inside[-1].size)
        # With the last piece, one byte more shows if the object has grown.
        piece = folder.require_range(path, size, stop - size + (stop >= stamp[0]))
        if size + len(piece) < stop:
            found = size + len(piece)
            raise folder.damaged(path, f"is truncated to {found:,} of {stamp[0]:,} bytes")
        for place in inside:
            start = (place.offset or 0) - size
            members[place](piece[start : start + place.size])
        size, crc = size + len(piece), google_crc32c.extend(crc, piece)
    if (size, crc) != stamp or waiting:
        raise folder.damaged(path, ALTERED)
