import fbgemm_gpu  # noqa: F401
import numpy as np
import pytest
import torch

from deltastore.store.format.quantization import dequantize, quantize
from deltastore.store.format.schema import Column


@pytest.mark.parametrize("bits", [8, 4, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("dim", [8, 24, 104])
def test_codes_equal_fbgemms_bit_for_bit(bits, dtype, dim):
    torch.manual_seed(0)
    scales = 10.0 ** torch.randint(-9, 4, (20_000, 1))
    values = (torch.randn(20_000, dim) * scales + torch.randn(20_000, 1) * scales.flip(0)).to(dtype)
    values[:3] = torch.tensor([0, 0.1, -3])[:, None]
    values += 0  # Turns -0.0 into 0.0.
    expected = torch.ops.fbgemm.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(values, bits)
    assert np.array_equal(quantize(values.numpy(), bits), expected.numpy())


@pytest.mark.parametrize("bits", [8, 4])
def test_values_come_back_within_half_a_step(bits):
    values = np.random.default_rng(0).uniform(-1, 1, (500, 12)).astype(np.float32)
    codes = np.concatenate([quantize(values[:, :5], bits), quantize(values[:, 5:], bits)], axis=1)
    found = dequantize(codes, Column.quantized(bits, (0, 5, 12)))
    assert 0 < np.abs(found - values).max() < 1 / (2**bits - 1) + 2e-3
