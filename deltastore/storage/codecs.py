"""A chunk's bytes, to and from Blosc's frame format."""

import struct
import threading
from typing import Literal

import numpy as np
import zstandard

from deltastore.storage.dtypes import Bytes

Codec = Literal["zstd", "lz4", "none"]

# Blosc's automatic block size is too small for zstd to gain anything on floats.
BLOCK_BYTES = 512 << 10
SHUFFLES = {"zstd": ("shuffle", 1), "lz4": ("bitshuffle", 2)}

# Two format versions, flags, the size of an element; the sizes of data, block and frame.
_HEADER = struct.Struct("<4B3i")
_SHUFFLED_ZSTD_IN_PLANES = 0b1000_0001
_SIZES_FOR_PLANES = range(16 << 10, 16 << 20, 4)
_per_thread = threading.local()  # Fresh memory for each chunk would cost more than encoding it.


def encode(raw: Bytes, codec: Codec, typesize: int) -> bytes:
    if codec == "none":
        return raw.tobytes()
    in_planes = codec == "zstd" and typesize == 4 and len(raw) in _SIZES_FOR_PLANES
    if in_planes and len(frame := _encode_planes(raw)) < len(raw):
        return frame
    from numcodecs import blosc

    return bytes(blosc.compress(raw, codec.encode(), 1, SHUFFLES[codec][1], BLOCK_BYTES, typesize))


def holds(data: memoryview, codec: Codec, size: int) -> bool:
    """Whether `data` decodes to `size` bytes. Ask first: Blosc trusts the sizes in its header."""
    if codec == "none" or len(data) < _HEADER.size:
        return codec == "none" and len(data) == size
    return _HEADER.unpack_from(data)[4::2] == (size, len(data))


def decode(data: memoryview, codec: Codec, out: Bytes) -> None:
    """Raises RuntimeError if the frame is malformed."""
    if codec == "none":
        out[:] = np.frombuffer(data, np.uint8)
        return
    from numcodecs import blosc

    blosc.decompress(data, out)


def _encode_planes(raw: Bytes) -> bytes:
    """A standard frame in which each block has four streams, one per byte of its elements.

    The exponents of floats are skewed but do not repeat, and the other bytes are noise. Blosc's
    own encoder cannot be told so, and spends most of its time, and its readers', on matches by
    chance. Without those a frame is smaller, and about twice as fast to read.
    """
    blocks = -(-len(raw) // BLOCK_BYTES)
    block = len(raw) // 4 // blocks * 4
    blocks = len(raw) // block
    planes = _planes(raw[: blocks * block].reshape(blocks, block))
    streams = [list(each) for each in planes]
    if len(rest := raw[blocks * block :]):  # A short last block is one stream, by Blosc's rule.
        streams.append([rest.reshape(-1, 4).T.ravel()])
    starts, pieces, end = [], list[bytes | memoryview](), _HEADER.size + 4 * len(streams)
    for each in streams:
        starts.append(end)
        for plane in each:
            packed: bytes | memoryview = _compressor().compress(plane.data)
            if len(packed) > 0.97 * len(plane):  # A stream of the plane's own size is the plane.
                packed = plane.data
            pieces += [struct.pack("<i", len(packed)), packed]
            end += 4 + len(packed)
    header = _HEADER.pack(2, 1, _SHUFFLED_ZSTD_IN_PLANES, 4, len(raw), block, end)
    return b"".join([header, struct.pack(f"<{len(starts)}i", *starts), *pieces])


def _compressor() -> zstandard.ZstdCompressor:
    if not hasattr(_per_thread, "compressor"):
        few_matches = zstandard.ZstdCompressionParameters(
            strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=6, min_match=7
        )
        _per_thread.compressor = zstandard.ZstdCompressor(compression_params=few_matches)
    compressor: zstandard.ZstdCompressor = _per_thread.compressor
    return compressor


def _planes(blocks: Bytes) -> Bytes:
    """Narrowing words that start at each offset is four times as fast as transposing."""
    if len(getattr(_per_thread, "planes", ())) < blocks.size:
        _per_thread.planes = np.empty(blocks.size, np.uint8)
    planes: Bytes = _per_thread.planes[: blocks.size].reshape(len(blocks), 4, -1)
    for at in range(4):
        planes[:, at, :-1] = blocks[:, at : at - 4].view("<u4")
    planes[:, :, -1] = blocks[:, -4:]
    return planes
