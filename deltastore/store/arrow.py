"""Rows as Arrow tables. pyarrow is an extra, and is imported when it is first needed."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from deltastore.errors import UnsupportedError
from deltastore.storage import Array, Ids

if TYPE_CHECKING:
    import pyarrow


def import_pyarrow() -> Any:
    try:
        import pyarrow
    except ImportError:
        raise UnsupportedError("Arrow and Parquet need pyarrow: pip install pyarrow") from None
    return pyarrow


def to_arrow(ids: Ids, columns: Mapping[str, Array], deleted: Ids) -> "pyarrow.Table":
    """The written rows, and then one row of nulls for each deleted id."""
    pa = import_pyarrow()
    if "id" in columns:
        raise UnsupportedError("The column 'id' would hide the ids. Leave it out with columns=.")
    fields = {"id": pa.array(np.concatenate([ids, deleted]))}
    for name, values in columns.items():
        written = _to_array(name, values)
        fields[name] = pa.chunked_array([written, pa.nulls(len(deleted), written.type)])
    fields["deleted"] = pa.array(np.arange(len(ids) + len(deleted)) >= len(ids))
    return pa.table(fields)


def _to_array(name: str, values: Array) -> "pyarrow.Array":
    pa = import_pyarrow()
    if values.dtype.kind == "c":
        raise UnsupportedError(f"Column {name!r} holds complex numbers, and Arrow has none.")
    if "float" in values.dtype.name and values.itemsize < 4:
        values = values.astype(np.float32)  # Exact, and few readers know the narrow types.
    array = pa.array(np.ascontiguousarray(values).reshape(-1))
    for width in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, width)
    return array
