"""Checks what users hand in, and names the argument that is wrong."""

import contextlib
import math
import numbers
import operator
import re
import unicodedata
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deltastore.errors import InvalidInputError, noting
from deltastore.storage import Array, Ids

VersionName = int | str | datetime
"""A version's number, a tag's name, or a time at which it was the newest."""
_LONGEST_NAME = 4096


def to_integer(value: Any, what: str) -> int:
    with contextlib.suppress(TypeError):
        number = operator.index(value)
        if not isinstance(value, bool) and abs(number) < 1 << 63:
            return number
    raise InvalidInputError(f"{what} must be a 64-bit integer, not {value!r}.")


def to_count(value: Any, what: str) -> int:
    count = to_integer(value, what)
    if count < 0:
        raise InvalidInputError(f"{what} cannot be negative, but is {count}.")
    return count


def to_number(value: Any, what: str) -> float:
    with contextlib.suppress(OverflowError):
        if (
            isinstance(value, numbers.Real)
            and not isinstance(value, bool)
            and not math.isnan(value)
        ):
            return float(value)
    raise InvalidInputError(f"{what} must be a number, not {value!r:.60}.")


def to_flag(value: Any, what: str) -> bool:
    """A comparison of NumPy's or torch's scalars gives a scalar of theirs."""
    flag = value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(flag, bool):
        raise InvalidInputError(f"{what} must be True or False, not {value!r:.60}.")
    return flag


def to_choice(value: Any, what: str, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InvalidInputError(f"{what} must be one of {list(choices)}, not {value!r}.")
    return value


def to_names(values: Any, what: str) -> list[str]:
    if isinstance(values, str):
        raise InvalidInputError(f"{what} must be a list of names, such as [{values!r}].")
    with contextlib.suppress(TypeError):
        names = list(values)
        if all(isinstance(name, str) for name in names):
            return names
    raise InvalidInputError(f"{what} must be a list of names, not {values!r}.")


def to_tag(value: Any, what: str) -> str:
    """On the command line, a number could not be told from a version's."""
    if not isinstance(value, str) or not 0 < len(value) <= 200 or _has_surrogates(value):
        raise InvalidInputError(f"{what} must be text of 1 to 200 characters, not {value!r:.60}.")
    if is_number(value):
        raise InvalidInputError(
            f"{what} is the text {value!r}, which can be no tag's name. For a version's number, "
            "pass an integer. For a tag, add a letter."
        )
    return unicodedata.normalize(
        "NFC", value
    )  # Keyboards and file names differ in how they accent.


def is_number(text: str) -> bool:
    return re.fullmatch(r"\s*[-+]?\d+\s*", text) is not None


def to_version(value: Any, what: str) -> VersionName:
    if isinstance(value, datetime):
        try:
            return value.astimezone(UTC)  # A naive one is local time.
        except (ValueError, OverflowError):
            raise InvalidInputError(f"{what} is a time that is out of range: {value}.") from None
    return to_tag(value, what) if isinstance(value, str) else to_integer(value, what)


def to_chosen_rows(rows: Any) -> dict[str, Ids]:
    """Checks `{table: ids}`, and sorts the ids."""
    if not isinstance(rows, Mapping):
        raise InvalidInputError(f"rows must map table names to ids, not {rows!r:.60}.")
    for table in rows:
        with noting("rows must map table names to ids."):
            check_name(table, "table")
    lists = {n: sorted(ids) if isinstance(ids, set | frozenset) else ids for n, ids in rows.items()}
    return {name: np.unique(to_ids(ids, f"rows[{name!r}]")) for name, ids in lists.items()}


def to_version_or_step(version: Any, step: Any) -> tuple[VersionName | None, int | None]:
    if version is not None and step is not None:
        raise InvalidInputError("Give either a version or a step, not both.")
    return (
        None if version is None else to_version(version, "version"),
        None if step is None else to_integer(step, "step"),
    )


def check_callable(value: Any, what: str) -> None:
    if value is not None and not callable(value):
        raise InvalidInputError(f"{what} must be a function, not {value!r}.")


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
    if not isinstance(name, str) or _has_surrogates(name):
        raise InvalidInputError(f"A {what} name must be Unicode text, not {name!r:.60}.")
    if len(name) > _LONGEST_NAME:
        raise InvalidInputError(
            f"The {what} name {name[:60]!r}... has over {_LONGEST_NAME:,} characters. Shorten it."
        )


def _has_surrogates(text: str) -> bool:
    return any("\ud800" <= letter <= "\udfff" for letter in text)


def to_array(values: ArrayLike, what: str) -> Array:
    try:
        return np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidInputError(f"{what} is not a rectangular array: {error}") from None
