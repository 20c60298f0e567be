"""Where checksummed bytes lie: in an object of their own, or in a range of a larger one."""

import functools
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


def check_object(folder: Folder, path: str, stamp: Stamp) -> None:
    """Reads a large object in pieces, and raises DamagedStoreError unless it has that stamp."""
    size = crc = 0
    for start in range(0, stamp[0], _PIECE_BYTES):
        rest = stamp[0] - start  # With its last piece, one byte more shows if it has grown.
        piece = folder.require_range(path, start, _PIECE_BYTES if rest > _PIECE_BYTES else rest + 1)
        size, crc = size + len(piece), google_crc32c.extend(crc, piece)
    if size < stamp[0]:
        raise folder.damaged(path, f"is truncated to {size:,} of {stamp[0]:,} bytes")
    if (size, crc) != stamp:
        raise folder.damaged(path, ALTERED)
