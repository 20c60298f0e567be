"""Takes chosen rows back to an older version, in a new one that keeps everything else."""

import itertools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from deltastore.errors import InvalidInputError, MismatchError, UnsupportedError
from deltastore.storage import Array, Ids, is_float, rows_differ
from deltastore.store.format import BOOKKEEPING, GRADIENT, IDENTITIES, Record, Table, empty_rows
from deltastore.store.maintenance.rollback import as_the_writer
from deltastore.store.maintenance.scrubbing import has_rows, holds_updates_of
from deltastore.store.read import History, RowRequest, Snapshot, raw_ids_in, slots_of
from deltastore.store.results import Version
from deltastore.store.rows import Rows
from deltastore.store.selection import as_ids
from deltastore.store.write import Committer, Draft, Transaction, copy_dense

_ROWS_AT_ONCE = 1 << 18


def check_chosen(schema: Table, table: str, ids: Ids, *, raw: bool) -> None:
    if raw and schema.slots is None and not schema.keyed:
        raise InvalidInputError(f"Table {table!r} has no managed collisions, so no raw ids.")
    outside = ids[:0] if raw or schema.rows is None else ids[(ids < 0) | (ids >= schema.rows)]
    if len(outside):
        raise InvalidInputError(
            f"Table {table!r} has ids 0 to {(schema.rows or 0) - 1}, and no {outside[0]}. "
            "Nothing was changed."
        )


def check_can_revert(snapshot: Snapshot, table: str) -> None:
    dense, rows = snapshot.dense(), snapshot.schema(table).rows
    for key in (key for key in dense.keys() if holds_updates_of(key, table)):  # noqa: SIM118
        if not key.startswith(GRADIENT) and has_rows(dense.pack_of(key).entries[key], rows):
            raise would_undo_revert(table)


def would_undo_revert(table: str) -> UnsupportedError:
    return UnsupportedError(
        f"Table {table!r} has optimizer state outside its rows, such as SGD's sparse "
        "momentum, which would undo a revert. Roll back instead. Nothing was changed."
    )


def earlier_ids(
    old: Snapshot, table: str, now: Table, ids: Ids, owners: Ids | None
) -> tuple[Ids, Array]:
    """Where each row was in the `old` version, and whether it was there at all.

    For a table behind managed collisions, `owners` has the raw id in each slot.
    """
    was = old.schema(table)
    if (was.keyed, was.slots is None) != (now.keyed, now.slots is None):
        raise MismatchError(
            f"Table {table!r} was another kind of table in version {old.record.number}."
        )
    if owners is not None:
        slots, had = slots_of(old, table, owners)
        order = np.argsort(had)
        at = np.minimum(had[order].searchsorted(owners), len(had) - 1)
        return (
            (slots[order][at], had[order][at] == owners)
            if len(had)
            else (ids, np.zeros(len(ids), bool))
        )
    existed = np.isin(ids, old.present(table, ids))
    if not now.keyed and not existed.all():
        raise InvalidInputError(
            f"Table {table!r} had no id {ids[~existed][0]} in version {old.record.number}. "
            "Nothing was changed."
        )
    return ids, existed


def revert_rows(
    history: History, old: Record, rows: Mapping[str, Ids], *, raw: bool, dry_run: bool
) -> Version:
    before = Snapshot.open(history, old)

    def changes(newest: Snapshot) -> dict[str, Rows]:
        for table, ids in rows.items():
            check_chosen(newest.schema(table), table, ids, raw=raw)
            check_can_revert(before, table)
            check_can_revert(newest, table)
        found = {table: _reverted(before, newest, table, ids, raw) for table, ids in rows.items()}
        for table in found.keys() & old.not_finite:
            if not _is_finite(found[table]):
                raise InvalidInputError(
                    f"Some of those rows of {table!r} were NaN or infinite in version "
                    f"{old.number}. Name an earlier one. Nothing was changed."
                )
        return found

    def commit(committer: Committer) -> Record:
        assert committer.parent is not None
        newest = Snapshot.open(history, committer.parent)
        return _commit(committer, newest, changes(newest))

    newest = Snapshot.open(history, history.resolve())
    count = sum(map(len, changes(newest).values()))  # Bad input must not stop a running job.
    if not dry_run:
        return as_the_writer(history, commit).version()
    return replace(
        newest.record.version(),
        number=newest.record.number + 1,
        kind="delta",
        rows=count,
        bytes=0,
        restored_from=None,
        stall=None,
        duration=None,
        amends=True,
    )


def _reverted(old: Snapshot, new: Snapshot, table: str, ids: Ids, raw: bool) -> Rows:
    """The rows that would change, as they are stored. State that they did not have yet is zero."""
    schema, was, owners = new.schema(table), old.schema(table), None
    if schema.slots is not None:
        ids = slots_of(new, table, ids)[0] if raw else ids
        owners, used = raw_ids_in(new.read(table, ids, [IDENTITIES]), schema.slots)
        ids, owners = ids[used], owners[used]
    earlier, existed = earlier_ids(old, table, schema, ids, owners)
    deleted = new.present(table, ids[~existed]) if schema.keyed else ids[:0]
    if schema.keyed:
        ids, earlier, existed = ids[existed], earlier[existed], existed[existed]
    now = {name: np.zeros_like(each) for name, each in empty_rows(schema.columns, len(ids)).items()}
    new.fill([RowRequest(table, ids, now)])
    kept = set(BOOKKEEPING) if owners is not None else set()  # The slot stays with its raw id.
    names = [name for name in schema.columns if name in was.columns and name not in kept]
    for name in (name for name in names if was.columns[name] != schema.columns[name]):
        raise MismatchError(
            f"Column {name!r} of table {table!r} was {was.columns[name]} in version "
            f"{old.record.number}, and is {schema.columns[name]} now. Revert inside the job."
        )
    wanted = np.sort(earlier[existed])
    stored = empty_rows({name: was.columns[name] for name in names}, len(wanted))
    old.fill([RowRequest(table, wanted, stored)])
    values = {n: each.copy() if n in kept else np.zeros_like(each) for n, each in now.items()}
    differs = ~np.isin(ids, new.present(table, ids))
    for name in values:
        if name in stored:
            values[name][existed] = stored[name][wanted.searchsorted(earlier[existed])]
        differs |= rows_differ(values[name], now[name])
    return Rows(ids[differs], {name: each[differs] for name, each in values.items()}, deleted)


def _commit(committer: Committer, newest: Snapshot, changes: Mapping[str, Rows]) -> Record:
    record, path = newest.record, committer.next_layer_path()
    draft = Draft(
        path, committer.format, newest.encoding, newest.tables, frozenset(), False, newest.ranks
    )
    mended = {
        t for t in changes.keys() & record.not_finite if _ends_up_finite(newest, t, changes[t])
    }
    not_finite = tuple(name for name in record.not_finite if name not in mended)
    notes = {"not_finite": not_finite, "amends": True}
    with Transaction(committer.folder, draft) as transaction:
        for table, rows in changes.items():
            if len(rows):
                transaction.writer.append(draft.plan_part(table, len(rows)), rows.ids, rows.columns)
            transaction.writer.delete(table, rows.deleted)
        copy_dense(newest, transaction.writer)
        return transaction.commit(
            committer, step=record.step, extra=record.extra, notes=lambda: notes
        )


def _ends_up_finite(snapshot: Snapshot, table: str, changes: Rows) -> bool:
    replaced = np.concatenate([changes.ids, changes.deleted])
    batches = (
        np.setdiff1d(as_ids(ids), replaced) for ids in snapshot.batches(table, _ROWS_AT_ONCE)
    )
    everything = itertools.chain([changes], (snapshot.read(table, ids) for ids in batches))
    return all(map(_is_finite, everything))


def _is_finite(rows: Rows) -> bool:
    columns = rows.columns.values()
    return all(np.isfinite(each).all() for each in columns if is_float(each.dtype.name))
