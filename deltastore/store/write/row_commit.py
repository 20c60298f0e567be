"""Commits rows that come from no model, as keyed tables."""

from collections.abc import Mapping
from typing import Any

from deltastore.errors import InvalidInputError
from deltastore.storage.arrays import MAX_CHUNK_BYTES, Encoding
from deltastore.storage.folder import Folder
from deltastore.store.arguments import check_name, to_integer
from deltastore.store.format.records import Record
from deltastore.store.format.schema import Column, Table
from deltastore.store.read.layer import build_manifest, seal_layer
from deltastore.store.rows import Rows, sorted_rows
from deltastore.store.version import encode_extra
from deltastore.store.write.committer import Committer
from deltastore.store.write.layer_writer import LayerWriter, plan_part


def commit_rows(
    folder: Folder,
    committer: Committer,
    encoding: Encoding,
    changes: Mapping[str, Rows],
    step: int,
    extra: Any,
) -> Record:
    """Tables that `changes` leaves out stay as they are. Bad input writes nothing."""
    step, extra = to_integer(step, "step"), encode_extra(extra)
    if not isinstance(changes, Mapping):
        raise InvalidInputError("commit takes a dict that maps table names to Rows.")
    changes = {name: sorted_rows(name, rows) for name, rows in changes.items()}
    given = {name: _schema_of(name, rows) for name, rows in changes.items()}
    path = committer.begin()
    stored = committer.parent_tables()
    tables = dict(stored)
    for name, schema in given.items():
        if schema is None:
            continue
        if tables.setdefault(name, schema) != schema and len(changes[name]):
            raise InvalidInputError(
                f"Table {name!r} holds {tables[name]}, but this commit brings {schema}. "
                "Match the stored columns, or use another table name."
            )
    try:
        with LayerWriter(folder, path, encoding) as writer:
            for name, rows in changes.items():
                if name in tables:
                    plan = plan_part(encoding, name, tables[name], len(rows), ids=True)
                    writer.append(plan, rows.ids, rows.columns)
                    writer.delete(
                        name, tables[name], rows.deleted if name in stored else rows.ids[:0]
                    )
            shares = [writer.finish()]
        manifest = build_manifest(encoding.codec, tables, tables.keys() - stored.keys(), shares)
        layer = seal_layer(folder, path, manifest, shares)
        return committer.commit(layer, full=not stored, step=step, extra=extra)
    except BaseException:
        committer.abandon(path)
        raise


def _schema_of(name: str, rows: Rows) -> Table | None:
    """None where the rows say nothing about the columns: they only delete."""
    check_name(name, "table")
    if not len(rows) and not rows.columns:
        return None
    columns = {key: Column(a.dtype.name, a.shape[1:]) for key, a in rows.columns.items()}
    if any(column.row_bytes > MAX_CHUNK_BYTES for column in columns.values()):
        raise InvalidInputError(f"A row of table {name!r} takes over 1 GiB. Split it up.")
    return Table(None, columns)
