"""Commits rows that come from no model, as keyed tables."""

from collections.abc import Mapping
from typing import Any

from deltastore.errors import InvalidInputError
from deltastore.storage import MAX_CHUNK_BYTES, Encoding, Folder
from deltastore.store.arguments import check_name, to_integer
from deltastore.store.format import Column, Record, Table, encode_extra
from deltastore.store.rows import Rows, sorted_rows
from deltastore.store.write.committer import Committer
from deltastore.store.write.draft import Draft
from deltastore.store.write.transaction import Transaction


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
        raise InvalidInputError("tables must be a dict that maps table names to Rows.")
    changes = {name: sorted_rows(name, rows) for name, rows in changes.items()}
    given = {name: _schema_of(name, rows) for name, rows in changes.items()}
    path = committer.next_layer_path()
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
    new = frozenset(tables.keys() - stored.keys())
    draft = Draft(path, committer.format, encoding, tables, new, full=not stored)
    with Transaction(folder, draft) as transaction:
        for name, rows in changes.items():
            if len(rows):
                transaction.writer.append(draft.plan_part(name, len(rows)), rows.ids, rows.columns)
            if name in stored:
                transaction.writer.delete(name, rows.deleted)
        return transaction.commit(committer, step=step, extra=extra)


def _schema_of(name: str, rows: Rows) -> Table | None:
    """None where the rows say nothing about the columns: they only delete."""
    check_name(name, "table")
    if not len(rows) and not rows.columns:
        return None
    columns = {key: Column(a.dtype.name, a.shape[1:]) for key, a in rows.columns.items()}
    if any(column.row_bytes > MAX_CHUNK_BYTES for column in columns.values()):
        raise InvalidInputError(f"A row of table {name!r} takes over 1 GiB. Split it up.")
    return Table(None, columns)
