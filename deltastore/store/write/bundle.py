"""Small arrays of one rank, gathered in memory into one uncompressed zip."""

import itertools
import threading
import zipfile

from deltastore.storage import group_metadata


class Bundle:
    """Its root is a Zarr group, laid out as the layer's own. `add` may be called from any thread.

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
