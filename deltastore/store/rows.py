"""Rows as users hand them in and get them back. pyarrow is an extra, imported when first needed."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from deltastore.errors import InvalidInputError, UnsupportedError
from deltastore.storage import DTYPE_NAMES, Array, Ids, in_native_order
from deltastore.store.arguments import check_name, to_array, to_ids
from deltastore.store.format import DELETED, IDS
from deltastore.store.selection import distinct

if TYPE_CHECKING:
    import pyarrow


class Rows:
    """Some rows of one table.

    `ids` and `deleted` are int64 arrays, and `columns` maps names to arrays with one row per id.
    The arrays are not copied. `changes` may also give the `old` rows, and `distances`.
    """

    def __init__(
        self, ids: ArrayLike, columns: Mapping[str, ArrayLike], deleted: ArrayLike | None = None
    ) -> None:
        self.ids: Ids = to_ids(ids, "ids")
        self.deleted: Ids = to_ids([] if deleted is None else deleted, "deleted")
        if not isinstance(columns, Mapping):
            raise InvalidInputError('columns must map names to arrays, as in {"weight": array}.')
        self.columns: dict[str, Array] = {
            name: _to_column(name, values, len(self.ids)) for name, values in columns.items()
        }
        self.old: Rows | None = None
        self.distances: Array | None = None

    def __len__(self) -> int:
        return len(self.ids)

    def __bool__(self) -> bool:
        """True for deletions alone too, so that `if rows:` does not drop them."""
        return bool(len(self.ids) or len(self.deleted))

    def to_arrow(self) -> "pyarrow.Table":
        """A table of `id`, the columns, and `deleted`. A deleted id's values are null.

        A column with a width is a fixed-size list. Floats narrower than 32 bits become float32.
        """
        return to_arrow(self.ids, self.columns, self.deleted)

    def __repr__(self) -> str:
        return f"<Rows: {len(self)} of {list(self.columns)}, {len(self.deleted)} deleted>"


def sorted_rows(table: str, rows: Rows) -> Rows:
    """Sorts by id. Of a repeated id, the last row wins."""
    if not isinstance(rows, Rows):
        raise InvalidInputError(f"tables[{table!r}] needs a Rows, not a {type(rows).__name__}.")
    ids, columns = rows.ids, rows.columns
    if not (ids[1:] > ids[:-1]).all():
        ids, from_end = np.unique(ids[::-1], return_index=True)
        columns = {name: values[len(rows) - 1 - from_end] for name, values in columns.items()}
    deleted = distinct(rows.deleted)
    both = np.intersect1d(ids, deleted, assume_unique=True) if len(deleted) else deleted
    if len(both):
        raise InvalidInputError(
            f"Id {both[0]} of table {table!r} is both written and deleted. Do one or the other."
        )
    return Rows(ids, columns, deleted)


def _to_column(name: str, values: ArrayLike, rows: int) -> Array:
    check_name(name, "column")
    if name in (IDS, DELETED):
        raise InvalidInputError(f"The column name {name!r} is reserved. Choose another.")
    array = in_native_order(to_array(values, f"Column {name!r}"))
    if array.dtype.name not in DTYPE_NAMES:
        raise InvalidInputError(f"Column {name!r} has dtype {array.dtype}. Use a numeric one.")
    if array.shape[:1] != (rows,) or 0 in array.shape[1:]:
        raise InvalidInputError(
            f"Column {name!r} has shape {array.shape}, but needs one row for each of {rows} ids."
        )
    return array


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
