"""Zarr v3 arrays, chunked by rows only, encoded straight through numcodecs.

zarr-python needs five times the requests for small arrays, and reads a missing chunk as zeros.
"""

import functools
import hashlib
import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args
from urllib.parse import quote

import google_crc32c
import numpy as np

from deltastore.errors import InvalidInputError
from deltastore.storage import codecs
from deltastore.storage.codecs import Codec
from deltastore.storage.dtypes import Array, as_bytes, ceil_div, numpy_dtype, stored_name
from deltastore.storage.folder import Folder
from deltastore.storage.places import ALTERED, Place, Stamp, stamp_of

MAX_CHUNK_BYTES = 1 << 30
MOST_CHUNKS_PER_OBJECT = 16
_OBJECT_BYTES = 64 << 20
# The CRC-32C of any bytes that end in their own CRC-32C. Comparing with it saves a copy.
_RESIDUE = 0x48674BC7

_LONGEST_SEGMENT = 200


@dataclass(frozen=True)
class Encoding:
    """How new arrays are written."""

    codec: Codec = "zstd"
    chunk_bytes: int = 4 << 20

    def __post_init__(self) -> None:
        if not isinstance(self.codec, str) or self.codec not in get_args(Codec):
            raise InvalidInputError(f"Unknown codec {self.codec!r}. Use zstd, lz4 or none.")
        if not isinstance(self.chunk_bytes, int) or not 0 < self.chunk_bytes <= MAX_CHUNK_BYTES:
            raise InvalidInputError(
                f"chunk_bytes must be an integer from 1 to 2**30, not {self.chunk_bytes!r}."
            )

    @property
    def chunks_per_object(self) -> int:
        """Where chunks share objects."""
        return max(1, min(MOST_CHUNKS_PER_OBJECT, _OBJECT_BYTES // self.chunk_bytes))

    @property
    def object_bytes(self) -> int:
        return self.chunks_per_object * self.chunk_bytes

    def chunk_rows(self, rows: int, row_bytes: int) -> int:
        """Splits evenly, because Zarr pads the last chunk to the size of the others."""
        most = max(1, self.chunk_bytes // max(1, row_bytes))
        chunks = ceil_div(rows, most)
        return ceil_div(rows, chunks) if rows else 1


@dataclass(frozen=True)
class ZarrArray:
    """Describes one array, and encodes and decodes its chunks. It holds no data.

    With `chunks_per_object`, it has Zarr's sharding codec: that many chunks share an object.
    """

    path: str
    dtype: str
    shape: tuple[int, ...]
    chunk_rows: int
    codec: Codec
    chunks_per_object: int = 0

    @property
    def chunk_shape(self) -> tuple[int, ...]:
        return (self.chunk_rows, *self.shape[1:]) if self.shape else ()

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunk_shape) * numpy_dtype(self.dtype).itemsize

    @property
    def metadata_path(self) -> str:
        return f"{self.path}/zarr.json"

    def chunk_path(self, index: int) -> str:
        """Of the object that holds the chunk."""
        if not self.shape:
            return f"{self.path}/c"
        number = index // (self.chunks_per_object or 1)
        return f"{self.path}/c.{number}" + ".0" * (len(self.shape) - 1)

    def object_index(self, sizes: Sequence[int]) -> bytes:
        """What ends an object whose chunks, of those sizes, lie one after the other."""
        index = np.full((self.chunks_per_object, 2), (1 << 64) - 1, "<u8")  # Absent.
        starts = itertools.accumulate(sizes, initial=0)
        index[: len(sizes)] = list(zip(starts, sizes, strict=False))
        crc: int = google_crc32c.value(index.tobytes())
        return index.tobytes() + crc.to_bytes(4, "little")

    def metadata(self, attributes: dict[str, Any] | None = None) -> bytes:
        stored = stored_name(self.dtype)
        plain = {"name": "bytes", "configuration": {"endian": "little"}}
        checksum = {"name": "crc32c"}
        chain: list[Any] = [plain]
        if self.codec != "none":
            blosc = {
                "cname": self.codec,
                "clevel": 1,
                "shuffle": codecs.SHUFFLES[self.codec][0],
                "typesize": self._typesize,
                "blocksize": codecs.BLOCK_BYTES,
            }
            chain.append({"name": "blosc", "configuration": blosc})
        chain.append(checksum)
        chunk_shape = [max(1, size) for size in self.chunk_shape]
        if self.chunks_per_object:
            inner = {"chunk_shape": chunk_shape, "codecs": chain, "index_codecs": [plain, checksum]}
            chain = [{"name": "sharding_indexed", "configuration": inner}]
            chunk_shape = [chunk_shape[0] * self.chunks_per_object, *chunk_shape[1:]]
        document = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": self.shape,
            "data_type": stored,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk_shape}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": {"b": False, "c": [0, 0]}.get(stored[0], 0),
            "codecs": chain,
            "attributes": attributes or ({"dtype": self.dtype} if stored != self.dtype else {}),
        }
        return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()

    def encode(self, rows: Array) -> tuple[list[bytes], Stamp]:
        """One chunk, in pieces."""
        raw = as_bytes(rows)
        if len(raw) < self.chunk_bytes:
            raw = np.concatenate([raw, np.zeros(self.chunk_bytes - len(raw), np.uint8)])
        pieces = codecs.encode(raw, self.codec, self._typesize)
        size, crc = stamp_of(*pieces)
        return [*pieces, crc.to_bytes(4, "little")], (size + 4, crc)

    def checked(self, folder: Folder, place: Place, stored: bytes) -> None:
        try:
            _encoded_bytes(stored, place.stamp, self.codec, self.chunk_bytes)
        except ChunkError as error:
            raise place.damaged(folder, str(error)) from None

    def decode(
        self, folder: Folder, place: Place, stored: bytes, out: Array | None = None
    ) -> Array:
        try:
            dtype = numpy_dtype(self.dtype)
            return decode_chunk(stored, place.stamp, self.codec, dtype, self.chunk_shape, out)
        except ChunkError as error:
            raise place.damaged(folder, str(error)) from None

    @property
    def _typesize(self) -> int:
        # Byte arrays mostly hold packed float32, which shuffles best in fours.
        return 4 if self.dtype == "uint8" else numpy_dtype(self.dtype).itemsize


class ChunkError(Exception):
    """Says what is wrong with a chunk, to a caller that knows where it lies."""


def decode_chunk(
    stored: bytes,
    stamp: Stamp,
    codec: Codec,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    out: Array | None = None,
) -> Array:
    """Returns a whole chunk, padding included. `out` must be contiguous and of that size."""
    size = math.prod(shape) * dtype.itemsize
    data = _encoded_bytes(stored, stamp, codec, size)
    try:
        raw = codecs.decode(data, codec, size, None if out is None else as_bytes(out))
    except RuntimeError:
        raise ChunkError("cannot be decompressed") from None
    return np.ndarray(shape, dtype, raw) if out is None else out


def _encoded_bytes(stored: bytes, stamp: Stamp, codec: Codec, size: int) -> memoryview:
    if len(stored) != stamp[0]:
        raise ChunkError(f"is truncated to {len(stored):,} of {stamp[0]:,} bytes")
    crc, data = int.from_bytes(stored[-4:], "little"), memoryview(stored)[:-4]
    if crc != stamp[1] or google_crc32c.value(stored) != _RESIDUE:
        raise ChunkError(ALTERED)
    if not codecs.holds(data, codec, size):
        raise ChunkError("does not have its array's chunk size")
    return data


def group_metadata(attributes: bytes = b"{}") -> bytes:
    return b'{"zarr_format":3,"node_type":"group","attributes":%b}' % attributes


@functools.lru_cache(maxsize=4096)
def path_segment(name: str) -> str:
    """Any name as one safe segment. They are distinct, and none starts with `@`, `.` or `__`."""
    text = quote(name, safe="")
    if text.startswith((".", "__")) or text == "zarr.json":
        text = f"%{ord(text[0]):02X}{text[1:]}"
    if len(text) > _LONGEST_SEGMENT:
        text = f"{text[:128]}@{hashlib.sha256(name.encode()).hexdigest()}"
    return text or "%"
