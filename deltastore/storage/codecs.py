"""A chunk's bytes, to and from Blosc's frame format."""

import itertools
import struct
from typing import Literal

import numpy as np
import zstandard

from deltastore.storage.dtypes import Bytes, ceil_div

Codec = Literal["zstd", "lz4", "none"]

# Blosc's automatic block size is too small for zstd to gain anything on floats.
BLOCK_BYTES = 512 << 10
SHUFFLES = {"zstd": ("shuffle", 1), "lz4": ("bitshuffle", 2)}

# Two format versions, flags, the size of an element; the sizes of data, block and frame.
_HEADER = struct.Struct("<4B3i")
_SHUFFLED_ZSTD_IN_PLANES = 0b1000_0001
_SIZES_FOR_PLANES = range(16 << 10, 1 << 30, 4)
_FEW_MATCHES = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=6, min_match=7
)


def encode(raw: Bytes, codec: Codec, typesize: int) -> list[bytes]:
    """In pieces, because joining them would take fresh memory for each chunk."""
    if codec == "none":
        return [raw.tobytes()]
    if codec == "zstd" and typesize == 4 and len(raw) in _SIZES_FOR_PLANES:
        frame = _encode_planes(raw)
        if sum(map(len, frame)) < len(raw):
            return frame
    from numcodecs import blosc

    return [blosc.compress(raw, codec.encode(), 1, SHUFFLES[codec][1], BLOCK_BYTES, typesize)]


def holds(data: memoryview, codec: Codec, size: int) -> bool:
    """Whether `data` decodes to `size` bytes. Ask first: Blosc trusts the sizes in its header."""
    if codec == "none":
        return len(data) == size
    if len(data) < _HEADER.size:
        return False
    *_, decoded_size, _, frame_size = _HEADER.unpack_from(data)
    return (decoded_size, frame_size) == (size, len(data))


def decode(data: memoryview, codec: Codec, out: Bytes) -> None:
    """Raises RuntimeError if the frame is malformed."""
    if codec == "none":
        out[:] = np.frombuffer(data, np.uint8)
        return
    from numcodecs import blosc

    blosc.decompress(data, out)


def _encode_planes(raw: Bytes) -> list[bytes]:
    """A standard frame in which each block has four streams, one per byte of its elements.

    The exponents of floats are skewed but do not repeat, and the other bytes are noise. Blosc's
    own encoder cannot be told so, and spends most of its time, and its readers', on matches by
    chance. Without those a frame is smaller, and about twice as fast to read.
    """
    elements, count = len(raw) // 4, ceil_div(len(raw), BLOCK_BYTES)
    block = elements // count * 4
    compress = zstandard.ZstdCompressor(compression_params=_FEW_MATCHES).compress
    blocks, scratch = [], np.empty(block, np.uint8)
    for start in range(0, len(raw), block):
        planes, pieces = _planes(raw[start : start + block], scratch), list[bytes | memoryview]()
        # A short last block is one stream, by Blosc's rule.
        for stream in planes if planes.size == block else [planes.ravel()]:
            packed: bytes | memoryview = compress(stream.data)
            if len(packed) > 0.97 * len(stream):  # Blosc takes one of full size as uncompressed.
                packed = stream.data
            pieces += [struct.pack("<i", len(packed)), packed]
        blocks.append(b"".join(pieces))
    *starts, size = itertools.accumulate(map(len, blocks), initial=_HEADER.size + 4 * len(blocks))
    header = _HEADER.pack(2, 1, _SHUFFLED_ZSTD_IN_PLANES, 4, len(raw), block, size)
    return [header + struct.pack(f"<{len(starts)}i", *starts), *blocks]


def _planes(block: Bytes, scratch: Bytes) -> Bytes:
    """Narrowing words that start at each offset is four times as fast as transposing."""
    planes = scratch[: len(block)].reshape(4, -1)
    for at in range(4):
        planes[at, :-1] = block[at : at - 4].view("<u4")
    planes[:, -1] = block[-4:]
    return planes
