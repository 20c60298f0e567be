"""Checks what users hand in, and names the argument that is wrong."""

import contextlib
import operator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deltastore.errors import InvalidInputError
from deltastore.storage import Array, Ids


def to_integer(value: Any, what: str) -> int:
    with contextlib.suppress(TypeError):
        number = operator.index(value)
        if not isinstance(value, bool) and abs(number) < 1 << 63:
            return number
    raise InvalidInputError(f"{what} must be a 64-bit integer, not {value!r}.")


def to_ids(values: ArrayLike, what: str) -> Ids:
    array = to_array(values, what)
    if array.ndim != 1:
        raise InvalidInputError(f"{what} must have one dimension, but has shape {array.shape}.")
    if len(array) and array.dtype.kind not in "iu":
        raise InvalidInputError(f"{what} must be 64-bit integers, not {array.dtype}.")
    if len(array) and array.dtype.kind == "u" and int(array.max()) >= 1 << 63:
        raise InvalidInputError(f"{what} holds {array.max()}, above int64. View them as int64.")
    return array.astype(np.int64, copy=False)


def check_name(name: object, what: str) -> None:
    if not isinstance(name, str) or any("\ud800" <= letter <= "\udfff" for letter in name):
        raise InvalidInputError(f"A {what} name must be Unicode text, not {name!r}.")


def to_array(values: ArrayLike, what: str) -> Array:
    try:
        return np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidInputError(f"{what} is not a rectangular array: {error}") from None
