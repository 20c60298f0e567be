"""A chunk's bytes, to and from Blosc's frame format."""

import functools
import itertools
import struct
from typing import Any, Literal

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
_AS_IT_IS = 0b0000_0010
_NOT_WORTH_COMPRESSING = 2 << 10  # It would save less than its array's metadata takes.
_SIZES_FOR_PLANES = range(16 << 10, 1 << 30, 4)
_SAMPLE = 2048
_MOST_BITS = 7.5  # Per byte, in a plane that is worth compressing.
_FEW_MATCHES = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=6, min_match=7
)


def encode(raw: Bytes, codec: Codec, typesize: int) -> list[bytes]:
    """In pieces, because joining them would take fresh memory for each chunk."""
    if codec == "none":
        return [raw.tobytes()]
    if len(raw) <= _NOT_WORTH_COMPRESSING:
        return [
            _HEADER.pack(2, 1, _AS_IT_IS, typesize, len(raw), len(raw), len(raw) + 16),
            raw.tobytes(),
        ]
    if codec == "zstd" and typesize == 4 and len(raw) in _SIZES_FOR_PLANES:
        frame = _encode_planes(raw)
        if sum(map(len, frame)) < len(raw):
            return frame
    return [_blosc().compress(raw, codec.encode(), 1, SHUFFLES[codec][1], BLOCK_BYTES, typesize)]


def holds(data: memoryview, codec: Codec, size: int) -> bool:
    """Whether `data` decodes to `size` bytes. Ask first: Blosc trusts the sizes in its header."""
    if codec == "none":
        return len(data) == size
    if len(data) < _HEADER.size:
        return False
    *_, decoded_size, _, frame_size = _HEADER.unpack_from(data)
    return (decoded_size, frame_size) == (size, len(data))


def decode(data: memoryview, codec: Codec, size: int, out: Bytes | None = None) -> Bytes:
    """Raises RuntimeError if the frame is malformed. Without `out`, the result may be read-only."""
    if codec == "none" or (data[2] == _AS_IT_IS and len(data) == size + _HEADER.size):
        plain = np.frombuffer(data, np.uint8, size, len(data) - size)
        if out is None:
            return plain
        out[:] = plain
        return out
    out = np.empty(size, np.uint8) if out is None else out
    _blosc().decompress(data, out)
    return out


@functools.cache
def _blosc() -> Any:
    """numcodecs is slow to import."""
    from numcodecs import blosc

    return blosc


def _encode_planes(raw: Bytes) -> list[bytes]:
    """A standard frame in which each block has four streams, one per byte of its elements.

    The exponents of floats are skewed but do not repeat, and the other bytes are noise. Blosc's
    own encoder cannot be told so, and spends most of its time, and its readers', on matches by
    chance. Without those a frame is smaller, and about twice as fast to read.
    """
    from deltastore.kernels import split_planes  # LLVM is slow to import.

    elements, count = len(raw) // 4, ceil_div(len(raw), BLOCK_BYTES)
    block = elements // count * 4
    compress = zstandard.ZstdCompressor(compression_params=_FEW_MATCHES).compress
    blocks, scratch = [], np.empty(block, np.uint8)
    pays = _skewed_planes(raw) if count > 1 else [True] * 4
    for start in range(0, len(raw), block):
        words, pieces = raw[start : start + block], list[bytes | memoryview]()
        planes = scratch[: len(words)].reshape(4, -1)
        split_planes(words, planes)
        # A short last block is one stream, by Blosc's rule.
        for stream, tries in zip(
            planes if planes.size == block else [planes.ravel()], pays, strict=False
        ):
            packed: bytes | memoryview = compress(stream.data) if tries else stream.data
            if len(packed) > 0.97 * len(stream):  # Blosc takes one of full size as uncompressed.
                packed = stream.data
            pieces += [struct.pack("<i", len(packed)), packed]
        blocks.append(b"".join(pieces))
    *starts, size = itertools.accumulate(map(len, blocks), initial=_HEADER.size + 4 * len(blocks))
    header = _HEADER.pack(2, 1, _SHUFFLED_ZSTD_IN_PLANES, 4, len(raw), block, size)
    return [header + struct.pack(f"<{len(starts)}i", *starts), *blocks]


def _skewed_planes(raw: Bytes) -> list[bool]:
    """By the entropy of a sample. A plane that is nearly noise is slowest to compress."""
    words = raw.reshape(-1, 4)
    sample = words[np.arange(_SAMPLE) * 2_654_435_761 % len(words)] + np.arange(0, 1024, 256)
    shares = np.bincount(sample.reshape(-1), minlength=1024).reshape(4, 256) / _SAMPLE
    bits = -(shares * np.log2(np.maximum(shares, 1 / _SAMPLE))).sum(1)
    return list(bits < _MOST_BITS)
