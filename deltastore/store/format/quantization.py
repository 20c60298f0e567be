"""Row-wise integer codes with a float16 scale and bias, bit for bit as FBGEMM makes them.

Only where a row's minimum is both 0.0 and -0.0 may the bias have the other sign.
"""

import itertools

import numpy as np

from deltastore.storage import Array, numpy_dtype
from deltastore.store.format.schema import Column, Span, byte_edges

_VALUES_AT_ONCE = 1 << 17  # Small enough to stay in cache.


def quantize(values: Array, bits: int) -> Array:
    rows, dim = values.shape
    per_byte, top = 8 // bits, np.float32((1 << bits) - 1)
    out = np.zeros((rows, byte_edges(bits, (0, dim))[1]), np.uint8)
    step = max(1, _VALUES_AT_ONCE // dim)
    with np.errstate(all="ignore"):
        for start in range(0, rows, step):
            some = values[start : start + step].astype(np.float32)
            packed = out[start : start + step]
            bias = some.min(1, keepdims=True).astype(np.float16)
            scale = ((some.max(1, keepdims=True) - bias) / top).astype(np.float16)
            scale[scale == 0] = 1
            some -= bias
            some *= 1 / scale.astype(np.float32)
            codes = np.clip(np.rint(some, out=some), 0, top, out=some).astype(np.uint8)
            for at in range(per_byte):  # The first code goes into a byte's lowest bits.
                shifted = codes[:, at::per_byte] << (at * bits)
                packed[:, : shifted.shape[1]] |= shifted
            packed[:, -4:] = np.concatenate([scale, bias], axis=1).view(np.uint8)
    return out


def dequantize(values: Array, column: Column) -> Array:
    """Returns the values of a column that is not quantized as they are."""
    if not column.bits:
        return values
    bits, per_byte = column.bits, 8 // column.bits
    out = np.empty((len(values), column.splits[-1]), np.float32)
    for (left, right), (start, stop) in _byte_spans(column).items():
        part = out[:, left:right]
        for at in range(per_byte):
            count = len(range(at, right - left, per_byte))
            shifted = values[:, start : start + count] >> (at * bits)
            part[:, at::per_byte] = shifted & ((1 << bits) - 1)
        scale_and_bias = values[:, stop - 4 : stop].copy().view(np.float16)
        with np.errstate(all="ignore"):
            part *= scale_and_bias[:, :1]
            part += scale_and_bias[:, 1:]
    return out


def byte_span(column: Column, span: Span) -> Span | None:
    """The bytes that hold exactly those weights of a quantized column, if any do."""
    return _byte_spans(column).get(span)


def _byte_spans(column: Column) -> dict[Span, Span]:
    """Maps each column shard's range of weights to its range of bytes."""
    weights = itertools.pairwise(column.splits)
    stored = itertools.pairwise(byte_edges(column.bits, column.splits))
    return dict(zip(weights, stored, strict=True))


def encode_as(values: Array, column: Column) -> Array:
    """Turns plain values into those of a column with one split."""
    if column.bits:
        return quantize(values, column.bits)
    with np.errstate(over="ignore"):
        return values.astype(numpy_dtype(column.dtype), copy=False)
