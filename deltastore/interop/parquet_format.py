"""Parquet: a folder with a file per table, of all its rows or of those that changed."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from deltastore.errors import UnsupportedError
from deltastore.interop.destination import PARQUET_MARKER
from deltastore.interop.id_files import RAW_ID
from deltastore.storage import Folder, path_segment
from deltastore.store import Progress, Rows, import_pyarrow
from deltastore.store.format import Slots
from deltastore.store.read import Snapshot, changed_rows, raw_ids_in, turnover

_ROW_GROUP_BYTES = 32 << 20


def export(snapshot: Snapshot, folder: Folder, path: str, progress: Progress | None) -> None:
    tables, done = snapshot.tables, 0
    total = sum(snapshot.most_rows(name) * table.row_bytes for name, table in tables.items())

    def row_groups(table: str) -> Iterator[Any]:
        nonlocal done
        schema = tables[table]
        for ids in snapshot.batches(table, max(1, _ROW_GROUP_BYTES // (8 + schema.row_bytes))):
            yield _to_arrow(snapshot.read(table, ids), schema.slots)
            done += len(ids) * schema.row_bytes
            if progress:
                progress(done, total)

    for table in tables:
        _write(folder, path, table, _without_rows(snapshot, table), row_groups(table))
    _mark(folder, path, {"version": snapshot.record.number, "step": snapshot.record.step})


def export_changes(old: Snapshot, new: Snapshot, folder: Folder, path: str) -> None:
    """A table with no changes gets a file with no rows."""
    for table in new.tables | old.tables:
        empty = _without_rows(new if table in new.tables else old, table)
        _write(folder, path, table, empty, _changes(old, new, table))
    _mark(folder, path, {"since": old.record.number, "until": new.record.number})


def _changes(old: Snapshot, new: Snapshot, table: str) -> Iterator[Any]:
    before, now = (
        each.tables[table].slots if table in each.tables else None for each in (old, new)
    )
    for rows in changed_rows(old, new, table):
        yield _to_arrow(rows, now if len(rows) else None)
    if before is not None and now is not None:
        evicted = turnover(old, new, table).evicted
        yield import_pyarrow().table({RAW_ID: evicted, "deleted": np.ones(len(evicted), bool)})


def _without_rows(snapshot: Snapshot, table: str) -> Any:
    return _to_arrow(snapshot.read(table, range(0)), snapshot.schema(table).slots)


def _to_arrow(rows: Rows, slots: Slots | None) -> Any:
    if slots is None:
        return rows.to_arrow()
    if RAW_ID in rows.columns:
        raise UnsupportedError(f"The column {RAW_ID!r} would hide the raw ids. Export as zarr.")
    raw_ids, used = raw_ids_in(rows, slots)
    return rows.to_arrow().add_column(1, RAW_ID, import_pyarrow().array(raw_ids, mask=~used))


def _write(folder: Folder, path: str, table: str, empty: Any, row_groups: Iterable[Any]) -> None:
    """A column of `empty` that a row group lacks is null there."""
    from pyarrow import concat_tables, parquet, schema

    fields = schema([(field.name, _without_fixed_sizes(field.type)) for field in empty.schema])
    with (
        folder.open(f"{path}/{path_segment(table)}.parquet", "wb") as file,
        parquet.ParquetWriter(file, fields, compression="zstd", use_dictionary=False) as out,
    ):
        for rows in filter(len, row_groups):
            out.write_table(concat_tables([empty, rows], promote_options="default").cast(fields))


def _without_fixed_sizes(kind: Any) -> Any:
    """pyarrow 22 and older cannot read a null back into a list of fixed size."""
    pa = import_pyarrow()
    return (
        pa.list_(_without_fixed_sizes(kind.value_type))
        if pa.types.is_fixed_size_list(kind)
        else kind
    )


def _mark(folder: Folder, path: str, about: Mapping[str, int]) -> None:
    folder.put(f"{path}/{PARQUET_MARKER}", json.dumps(about).encode())
    folder.sync([f"{path}/{PARQUET_MARKER}"])
