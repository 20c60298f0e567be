"""Follows a few rows from version to version, reading only the deltas between them."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from deltastore.errors import DamagedStoreError, InvalidInputError
from deltastore.storage import Ids, rows_differ
from deltastore.store.format import IDENTITIES, Record, Table, dequantize, empty_rows
from deltastore.store.read.blocks import RowRequest, ids_of
from deltastore.store.read.deltas import Deltas
from deltastore.store.read.history import History, PrunedError
from deltastore.store.read.raw_ids import by_raw_id, holding, raw_ids_in, slots_of
from deltastore.store.read.snapshot import Snapshot
from deltastore.store.rows import Rows
from deltastore.store.selection import as_ids, merge_sorted

_VERSIONS_AHEAD = 64
_NONE: Ids = np.empty(0, np.int64)


class RowHistory:
    """Its state is the chosen rows as they are stored: by slot, and not dequantized."""

    def __init__(
        self,
        history: History,
        last: Snapshot,
        table: str,
        ids: Ids,
        columns: list[str] | None,
        raw: bool,
    ) -> None:
        """The table, the columns and the ids are checked against the `last` version."""
        schema = last.schema(table)
        if raw and schema.slots is None and not schema.keyed:
            raise InvalidInputError(f"Table {table!r} has no managed collisions, so no raw ids.")
        last.read(table, _NONE, columns)
        if not raw and not schema.keyed:
            last.existing(table, ids)
        self._history, self._table, self._ids, self._columns = history, table, ids, columns
        self._raw = raw and schema.slots is not None
        self._schema: Table | None = None
        self._state = Rows([], {})

    def through(self, records: Sequence[Record]) -> Iterator[tuple[Record, Rows]]:
        """The first version, and each whose rows differ from those of the one before."""
        shown, pairs = None, itertools.pairwise([None, *records])
        while some := list(itertools.islice(pairs, _VERSIONS_AHEAD)):
            steps = self._history.folder.map(lambda pair: self._look_ahead(*pair), some)
            for (_, record), step in zip(some, steps, strict=True):
                assert record is not None
                before = self._state
                try:
                    self._move_to(record, step)
                except PrunedError:
                    self._schema = None
                    continue
                if shown is None or self._state is not before:
                    rows = self._as_shown()
                    if shown is None or _differ(shown, rows):
                        gone = np.setdiff1d(shown.ids if shown is not None else _NONE, rows.ids)
                        shown = rows
                        yield (
                            record,
                            Rows(
                                rows.ids.copy(),
                                {n: c.copy() for n, c in rows.columns.items()},
                                gone,
                            ),
                        )

    def _look_ahead(self, old: Record | None, new: Record | None) -> tuple[Deltas, Ids] | None:
        """The deltas that lead to a version, and the ids in them that may matter."""
        with contextlib.suppress(DamagedStoreError):  # A prune may have taken one.
            deltas = old and new and Deltas.between(self._history, old, new)
            if deltas and all(self._table in layer.tables for layer in deltas.layers):
                within = None if self._raw else self._ids
                held = ids_of(list(deltas.blocks(self._table, within)), keep_cached=True)
                changed = merge_sorted(list(map(as_ids, held)))
                return deltas, changed if self._raw else np.intersect1d(changed, self._ids, True)
        return None

    def _move_to(self, record: Record, step: tuple[Deltas, Ids] | None) -> None:
        if step is not None and step[0].schema(self._table) == self._schema:
            deltas, changed = step
            with contextlib.suppress(DamagedStoreError):
                if not (deltas.holds_whole(self._table) and deltas.schema(self._table).keyed):
                    return self._apply(deltas, changed) if len(changed) else None
        snapshot, table = Snapshot.open(self._history, record), self._table
        self._schema, self._state = snapshot.tables.get(table), Rows([], {})
        if self._schema is not None and (self._schema.slots or not self._raw):
            ids = (
                slots_of(snapshot, table, self._ids)[0]
                if self._raw
                else snapshot.present(table, self._ids)
            )
            self._state = self._read(snapshot, ids, self._names)

    def _apply(self, deltas: Deltas, changed: Ids) -> None:
        schema, old = deltas.schema(self._table), self._state
        written = changed
        if self._raw:
            assert schema.slots is not None
            written = changed[
                holding(self._read(deltas, changed, [IDENTITIES]), schema.slots, self._ids)
            ]
        elif schema.keyed:
            written = deltas.present(self._table, changed)
        if not len(written) and not np.isin(old.ids, changed).any():
            return
        ids = merge_sorted([np.setdiff1d(old.ids, changed, assume_unique=True), written])
        columns = empty_rows({name: schema.columns[name] for name in self._names}, len(ids))
        _, now, was = np.intersect1d(ids, old.ids, assume_unique=True, return_indices=True)
        for name, values in columns.items():
            values[now] = old.columns[name][was]  # A delta may hold only some of a row.
        deltas.fill([RowRequest(self._table, ids, columns)])
        self._state = Rows(ids, columns)

    @property
    def _names(self) -> list[str]:
        assert self._schema is not None
        wanted = {*(self._schema.columns if self._columns is None else self._columns)}
        return [n for n in self._schema.columns if n in wanted or (self._raw and n == IDENTITIES)]

    def _read(self, snapshot: Snapshot, ids: Ids, names: Sequence[str]) -> Rows:
        columns = empty_rows({n: snapshot.schema(self._table).columns[n] for n in names}, len(ids))
        snapshot.fill([RowRequest(self._table, ids, columns)])
        return Rows(ids, columns)

    def _as_shown(self) -> Rows:
        schema, state = self._schema, self._state
        if schema is None or not state.columns:
            return state
        wanted = [n for n in state.columns if self._columns is None or n in self._columns]
        rows = Rows(state.ids, {n: dequantize(state.columns[n], schema.columns[n]) for n in wanted})
        return (
            by_raw_id(rows, raw_ids_in(state, schema.slots)[0])
            if self._raw and schema.slots
            else rows
        )


def _differ(old: Rows, new: Rows) -> bool:
    if not np.array_equal(old.ids, new.ids):
        return True
    if not len(new):
        return False
    return old.columns.keys() != new.columns.keys() or any(
        (was.dtype, was.shape) != (now.dtype, now.shape) or rows_differ(was, now).any()
        for was, now in ((old.columns[name], new.columns[name]) for name in new.columns)
    )
