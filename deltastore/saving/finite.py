"""Keeps NaNs and infinities out of a store. It runs on the threads that encode a save."""

from collections.abc import Collection, Mapping

import numpy as np

from deltastore.errors import InvalidInputError
from deltastore.storage import Array, is_float, numpy_dtype
from deltastore.store import Selection, as_ids
from deltastore.store.format import MODEL, OPTIMIZER, Encoded, Patched

_ADVICE = "No version was saved. Call restore() to go back to the last one."


def check_rows_are_finite(table: str, ids: Selection, columns: Mapping[str, Array]) -> None:
    for name, values in columns.items():
        if not _is_finite(values):
            bad = as_ids(ids)[~np.isfinite(values).reshape(len(values), -1).all(1)]
            raise InvalidInputError(
                f"Table {table!r} has a NaN or an infinity in column {name!r}, at ids such as "
                f"{bad[:5].tolist()}. {_ADVICE}"
            )


def check_dense_is_finite(
    entries: Mapping[str, Encoded | Patched], parameters: Collection[str]
) -> None:
    """Buffers are left out: masks and observers hold infinities on purpose."""
    for key, entry in entries.items():
        is_parameter = key.startswith(MODEL) and key.removeprefix(MODEL) in parameters
        is_trained = is_parameter or key.startswith(OPTIMIZER.rstrip("/"))
        if is_trained and not all(map(_is_finite, _new_values(entry))):
            raise InvalidInputError(f"{key!r} has a NaN or an infinity. {_ADVICE}")


def _new_values(entry: Encoded | Patched) -> list[Array]:
    if isinstance(entry, Encoded):
        return entry.arrays
    return [p.blocks.view(numpy_dtype(entry.types[at][0])) for at, p in entry.patches.items()]


def _is_finite(values: Array) -> bool:
    can_be_infinite = is_float(values.dtype.name) or values.dtype.kind == "c"
    return not can_be_infinite or bool(np.isfinite(values).all())
