"""The element types that a store can hold, by name."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Bytes = NDArray[np.uint8]
Ids = NDArray[np.int64]

_NATIVE = {
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
}
# Zarr has none of these, so their bits are stored as unsigned integers.
_AS_BITS = {"bfloat16": "uint16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}
DTYPE_NAMES = frozenset(_NATIVE | set(_AS_BITS))


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name in _AS_BITS:
        import ml_dtypes

        extended: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return extended
    return np.dtype(name)


def stored_name(name: str) -> str:
    """The dtype that Zarr is told."""
    return _AS_BITS.get(name, name)


def is_float(name: str) -> bool:
    return "float" in name


def as_bytes(array: Array) -> Bytes:
    """The array's bytes, flat. A view if the array is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def rows_differ(first: Array, second: Array) -> Array:
    """For each row, whether any bit differs. Unlike `!=`, it takes a NaN as equal to itself."""
    if not first.size:
        return np.zeros(len(first), np.bool_)
    word = f"u{math.gcd(first.nbytes // len(first), 8)}"
    differs = (as_bytes(first).view(word) != as_bytes(second).view(word)).reshape(len(first), -1)
    # `any` is slow along short rows, so they too are taken several flags at a time.
    return np.asarray(differs.view(f"u{math.gcd(differs.shape[1], 8)}").any(1))


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def in_native_order(array: Array) -> Array:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
