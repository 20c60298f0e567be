"""Zarr v3 arrays, chunked by rows only, encoded straight through numcodecs.

zarr-python needs five times the requests for small arrays, and reads a missing chunk as zeros.
"""

import functools
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, get_args

import google_crc32c
import numpy as np

from deltastore.errors import InvalidInputError
from deltastore.storage import codecs
from deltastore.storage.codecs import Codec
from deltastore.storage.dtypes import Array, as_bytes, ceil_div, numpy_dtype, stored_name
from deltastore.storage.folder import Folder

Stamp = tuple[int, int]
"""An object's size and CRC-32C. A chunk's size includes its checksum, and its CRC does not."""

MAX_CHUNK_BYTES = 1 << 30
# The CRC-32C of any bytes that end in their own CRC-32C. Comparing with it saves a copy.
_RESIDUE = 0x48674BC7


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

    def chunk_rows(self, rows: int, row_bytes: int) -> int:
        """Splits evenly, because Zarr pads the last chunk to the size of the others."""
        most = max(1, self.chunk_bytes // max(1, row_bytes))
        chunks = ceil_div(rows, most)
        return ceil_div(rows, chunks) if rows else 1


@dataclass(frozen=True)
class ZarrArray:
    """Describes one array, and reads and writes its chunks. It holds no data."""

    path: str
    dtype: str
    shape: tuple[int, ...]
    chunk_rows: int
    codec: Codec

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
        if not self.shape:
            return f"{self.path}/c"
        return f"{self.path}/c.{index}" + ".0" * (len(self.shape) - 1)

    def metadata(self, attributes: dict[str, Any] | None = None) -> bytes:
        stored = stored_name(self.dtype)
        chain: list[dict[str, Any]] = [{"name": "bytes", "configuration": {"endian": "little"}}]
        if self.codec != "none":
            blosc = {
                "cname": self.codec,
                "clevel": 1,
                "shuffle": codecs.SHUFFLES[self.codec][0],
                "typesize": self._typesize,
                "blocksize": codecs.BLOCK_BYTES,
            }
            chain.append({"name": "blosc", "configuration": blosc})
        chunk_shape = [max(1, size) for size in self.chunk_shape]
        document = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": self.shape,
            "data_type": stored,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk_shape}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": {"b": False, "c": [0, 0]}.get(stored[0], 0),
            "codecs": [*chain, {"name": "crc32c"}],
            "attributes": attributes or ({"dtype": self.dtype} if stored != self.dtype else {}),
        }
        return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()

    def write(self, put: Callable[..., None], index: int, rows: Array) -> Stamp:
        """`put` is a `Folder.put`, or stands in for one."""
        raw = as_bytes(rows)
        if len(raw) < self.chunk_bytes:
            raw = np.concatenate([raw, np.zeros(self.chunk_bytes - len(raw), np.uint8)])
        pieces = codecs.encode(raw, self.codec, self._typesize)
        crc = functools.reduce(google_crc32c.extend, pieces, 0)
        put(self.chunk_path(index), *pieces, crc.to_bytes(4, "little"))
        return sum(map(len, pieces)) + 4, crc

    def fetch(self, folder: Folder, index: int, stamp: Stamp) -> memoryview:
        """Returns a chunk's encoded bytes, once they match the index."""
        path, (size, crc) = self.chunk_path(index), stamp
        data = folder.require(path, size)
        if len(data) != size:
            raise folder.damaged(path, f"is truncated to {len(data):,} of {size:,} bytes")
        if int.from_bytes(data[-4:], "little") != crc or google_crc32c.value(data) != _RESIDUE:
            raise folder.damaged(path, "fails its checksum: it was altered or swapped")
        return memoryview(data)[:-4]

    def read(self, folder: Folder, index: int, stamp: Stamp, out: Array | None = None) -> Array:
        """Returns a whole chunk, padding included. `out` must be contiguous and of that size."""
        data = self.fetch(folder, index, stamp)
        if not codecs.holds(data, self.codec, self.chunk_bytes):
            raise folder.damaged(self.chunk_path(index), "does not have its array's chunk size")
        if out is None:
            out = np.empty(self.chunk_shape, numpy_dtype(self.dtype))
        try:
            codecs.decode(data, self.codec, as_bytes(out))
        except RuntimeError:
            raise folder.damaged(self.chunk_path(index), "cannot be decompressed") from None
        return out

    @property
    def _typesize(self) -> int:
        # Byte arrays mostly hold packed float32, which shuffles best in fours.
        return 4 if self.dtype == "uint8" else numpy_dtype(self.dtype).itemsize


def stamp_of(data: bytes) -> Stamp:
    return len(data), google_crc32c.value(data)


def group_metadata(attributes: bytes = b"{}") -> bytes:
    return b'{"zarr_format":3,"node_type":"group","attributes":%b}' % attributes
