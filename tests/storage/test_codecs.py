import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numcodecs import blosc

from deltastore.storage import codecs

BLOCK = codecs.BLOCK_BYTES // 4
FILLS = {
    "normal": lambda random, n: random.normal(size=n).astype(np.float32),
    "mostly zero": lambda random, n: random.random(n, np.float32) * (random.random(n) < 0.05),
    "zero": lambda random, n: np.zeros(n, np.float32),
    "noise": lambda random, n: random.integers(1 << 32, size=n, dtype=np.uint32),
}
SIZES = st.builds(
    int.__add__, st.sampled_from([4096, BLOCK, 2 * BLOCK, 7 * BLOCK]), st.integers(-9, 9)
) | st.integers(1, 4 * BLOCK)


@pytest.mark.parametrize("fill", FILLS)
@given(size=SIZES)
def test_blosc_itself_decodes_a_frame_of_any_size(fill, size):
    raw = FILLS[fill](np.random.default_rng(size), size).view(np.uint8)
    frame = b"".join(codecs.encode(raw, "zstd", 4))
    assert len(frame) <= len(raw) + 16
    assert codecs.holds(memoryview(frame), "zstd", len(raw))
    assert blosc.decompress(frame) == raw.tobytes()


@pytest.mark.parametrize("size", [20_000, 8 * BLOCK])
def test_floats_come_out_smaller_than_from_blosc_itself(size):
    raw = FILLS["normal"](np.random.default_rng(0), size).view(np.uint8)
    stock = blosc.compress(raw, b"zstd", 1, blosc.SHUFFLE, codecs.BLOCK_BYTES, 4)
    assert sum(map(len, codecs.encode(raw, "zstd", 4))) < min(len(stock), len(raw) / 1.19)
