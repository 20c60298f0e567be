"""Small arrays of one writer, in one uncompressed zip.

`zipfile` would take each member's CRC under its lock, and go back to write it. Here the threads
that encode take it, and nothing is written twice, so the zip can be streamed.
"""

import functools
import struct
import threading
import zlib
from collections.abc import Mapping, Sequence

import google_crc32c

from deltastore.storage import Stamp, group_metadata
from deltastore.store.format import bundle_path
from deltastore.store.write.output import Output

# What both headers of a member have: the version needed, no flags, no compression, midnight on
# 1 January 1980, the CRC-32, the size twice, the name's length, and no extra field.
_MEMBER = struct.Struct("<5H3L2H")
_IN_DIRECTORY = struct.Struct("<3H2L")
_END = struct.Struct("<4s4H2LH")
_END_64, _LOCATOR_64 = struct.Struct("<4sQ2H2L4Q"), struct.Struct("<4sLQL")
_MOST_WITHOUT_64 = 0xFFFF


class Bundle:
    """Its root is a Zarr group, laid out as the layer's own. `add` may be called from any thread.

    `planned` counts the raw bytes that have been promised a place in it.
    """

    def __init__(self, layer: str, name: str, output: Output) -> None:
        self.name, self.planned, self._prefix = name, 0, f"{layer}/"
        self._stream, self._lock = output.stream(bundle_path(layer, name)), threading.Lock()
        self._directory: list[bytes] = []
        self._crc = 0

    def add(self, path: str, *pieces: bytes) -> int:
        """Takes the path that an object of its own would have. Returns the offset of its bytes."""
        return self.add_together({path: pieces})[0]

    def add_together(self, members: Mapping[str, Sequence[bytes]]) -> list[int]:
        """They lie one after the other, so that one request gets them."""
        headers, offsets = [], []
        for path, pieces in members.items():
            name, size = path.removeprefix(self._prefix).encode(), sum(map(len, pieces))
            crc = functools.reduce(lambda crc, piece: zlib.crc32(piece, crc), pieces, 0)
            headers.append((_MEMBER.pack(20, 0, 0, 0, 0x21, crc, size, size, len(name), 0), name))
        with self._lock:
            for (member, name), pieces in zip(headers, members.values(), strict=True):
                place = _IN_DIRECTORY.pack(0, 0, 0, 0o644 << 16, self._stream.size)
                self._directory.append(b"PK\1\2\x14\3" + member + place + name)
                self._append(b"PK\3\4" + member + name)
                offsets.append(self._stream.size)
                self._append(*pieces)
        return offsets

    def finish(self, documents: dict[str, bytes]) -> Stamp:
        for path, document in {**documents, f"{self._prefix}zarr.json": group_metadata()}.items():
            self.add(path, document)
        directory, count, start = b"".join(self._directory), len(self._directory), self._stream.size
        self._append(directory)
        if count >= _MOST_WITHOUT_64:
            end = _END_64.pack(b"PK\6\6", 44, 45, 45, 0, 0, count, count, len(directory), start)
            self._append(end, _LOCATOR_64.pack(b"PK\6\7", 0, start + len(directory), 1))
        count = min(count, _MOST_WITHOUT_64)
        self._append(_END.pack(b"PK\5\6", 0, 0, count, count, len(directory), start, 0))
        self._stream.end()
        return self._stream.size, self._crc

    def _append(self, *pieces: bytes) -> None:
        self._crc = functools.reduce(google_crc32c.extend, pieces, self._crc)
        self._stream.add(*pieces)
