"""A table as users see it, apart from how it is stored."""

from dataclasses import dataclass

from deltastore.store.format import Table


@dataclass(frozen=True)
class ColumnInfo:
    """One row's value, as `read` returns it."""

    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class TableInfo:
    """A fixed table has the ids `0..rows-1`. A keyed one has `rows=None`, and any ids."""

    rows: int | None
    columns: dict[str, ColumnInfo]


def describe_table(table: Table) -> TableInfo:
    columns = {name: column.logical for name, column in table.columns.items()}
    return TableInfo(table.rows, {n: ColumnInfo(c.dtype, c.shape) for n, c in columns.items()})
