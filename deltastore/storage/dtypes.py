"""The element types that a store can hold, by name."""

import functools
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
NAMES = frozenset(_NATIVE | set(_AS_BITS))


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name in _AS_BITS:
        import ml_dtypes

        extended: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return extended
    return np.dtype(name)


def stored_name(name: str) -> str:
    return _AS_BITS.get(name, name)


def is_float(name: str) -> bool:
    return "float" in name


def as_bytes(array: Array) -> Bytes:
    """The array's bytes, flat. A view if the array is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def native(array: Array) -> Array:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
