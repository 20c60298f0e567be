"""Finds the chosen rows in one layer, and gives the chunks that are left without them."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from deltastore.storage import Array, Ids, as_bytes, rows_differ
from deltastore.store.format import (
    GRADIENT,
    IDENTITIES,
    IDS,
    LOG_FIELDS,
    LOG_INDEX,
    LOG_VALUE,
    MODEL,
    OPTIMIZER,
    TENSOR,
    WEIGHT,
    PackedArray,
    PackedEntry,
    decode_tagged,
    log_table,
    name_in_model,
    tag_of,
    weight_key,
)
from deltastore.store.read import ChunkCache, Layer, PackReader, StoredBlock, blank_rows, holding
from deltastore.store.rows import Rows
from deltastore.store.selection import as_ids, overlaps

_NO_RAW_ID = np.iinfo(np.int64).max  # MCH takes that for none.


@dataclass(frozen=True)
class NewBlock:
    """`arrays` replace the block's chunks. `ids` are those left, if rows have been taken out."""

    block: StoredBlock
    arrays: dict[str, Array]
    ids: Ids | None
    erased: Ids


def scrubbed_blocks(layer: Layer, rows: Mapping[str, Ids], *, raw: bool) -> Iterator[NewBlock]:
    """Only those that change. By raw id, it reads all of a table's identities."""
    for table in rows.keys() & layer.tables.keys():
        schema, chosen = layer.tables[table], rows[table]
        by_identity = raw and schema.slots is not None
        if raw and not by_identity and not schema.keyed:
            continue  # It had no managed collisions then.
        for block in _blocks(layer, table, None if by_identity else chosen):
            ids = as_ids(block.ids())
            if schema.slots is not None and by_identity:
                identities = block.chunk(IDENTITIES)[: len(ids)]
                hits = holding(Rows(ids, {IDENTITIES: identities}), schema.slots, chosen)
            else:
                hits = np.isin(ids, chosen)
            if hits.any():
                new = _without(block, ids, hits) if schema.keyed else _blanked(block, ids, hits)
                yield from [new] if new.arrays else []


def scrubbed_lookups(layer: Layer, rows: Mapping[str, Ids], *, raw: bool) -> Iterator[NewBlock]:
    """For a store of lookups. Each keeps its place and its row's number, and loses all else."""
    for fqn, chosen in rows.items():
        fields: dict[str, Rows] = {}
        keys: dict[str, list[Ids]] = {}
        for lookup in _all_rows(layer, fqn + LOG_INDEX).columns[LOG_VALUE].tolist():
            places = {n: lookup[2 + 3 * at : 5 + 3 * at] for at, n in enumerate(LOG_FIELDS)}
            variant, key, count = places["raw_ids" if raw else "ids"]
            if variant < 0 or not count:
                continue
            table = log_table(fqn, "raw_ids" if raw else "ids", variant)
            field = fields[table] = fields.get(table) or _all_rows(layer, table)
            values = field.columns[LOG_VALUE][field.ids.searchsorted(key) :][:count]
            found = np.flatnonzero(np.isin(values.reshape(count, -1), chosen).any(1))
            for name, (variant, key, _) in places.items():
                if variant >= 0 and name != "ids":
                    keys.setdefault(log_table(fqn, name, variant), []).append(key + found)
        for table, some in keys.items():
            wanted = np.sort(np.concatenate(some))
            for block in _blocks(layer, table, wanted):
                ids = as_ids(block.ids())
                if not block.holds_tombstones and (hits := np.isin(ids, wanted)).any():
                    new = _blanked(
                        block, ids, hits, -1 if table.startswith(f"{fqn}/raw_ids") else None
                    )
                    yield from [new] if new.arrays else []


def holds_updates_of(key: str, table: str) -> bool:
    """Whether a dense entry has the table's waiting gradient, or state of one of its optimizers."""
    name = key.removeprefix(GRADIENT) if key.startswith(GRADIENT) else name_in_model(key)
    own = re.escape(weight_key(table)) + r"(#\d+)?"
    return not key.startswith(MODEL) and bool(name and re.fullmatch(own, name))


def has_rows(entry: PackedEntry, rows: int | None) -> bool:
    """Whether an entry of those has values for single rows."""
    is_sparse = '"$": "sparse"' in json.dumps(entry.value)
    return is_sparse or (tag_of(entry.value) == TENSOR and entry.arrays[0].shape[:1] == [rows])


class DenseScrub:
    """Takes the chosen rows out of one rank's dense state in a layer.

    Afterwards, `untouched` has the entries that may hold copies of them.
    """

    def __init__(self, layer: Layer, rank: int, rows: Mapping[str, Ids], *, raw: bool) -> None:
        self._reader, self._chunk = PackReader(layer, rank), layer.pack(rank).chunk_rows
        self._changed, self.untouched = set[int](), set[str]()
        for table in rows.keys() & layer.tables.keys():
            schema, chosen = layer.tables[table], rows[table]
            weight = schema.columns.get(WEIGHT)
            shape = [schema.rows, *weight.logical.shape] if weight else None
            for key, entry in self._reader.entries.items():
                if raw and key == f"{OPTIMIZER}{table}.history":
                    self._forget_raw_ids(entry, chosen)
                elif not raw and holds_updates_of(key, table) and has_rows(entry, schema.rows):
                    self._zero_rows(key, entry, chosen)
                elif any(array.shape == shape for array in entry.arrays):
                    self.untouched.add(key)

    def chunks(self) -> Iterator[tuple[int, Array]]:
        """Those that have changed, by index."""
        return ((index, self._reader.chunk_in_memory(index)) for index in sorted(self._changed))

    def _forget_raw_ids(self, entry: PackedEntry, chosen: Ids) -> None:
        """MCH logs the raw ids that it has seen since its last eviction, as the first array."""
        patches = [blocks for position, _, blocks in entry.patches if position == 0]
        for place in entry.arrays[:1] if entry.since is None else patches:
            with self._editing([place]) as (array,):
                seen = as_bytes(array).view(np.int64)
                seen[np.isin(seen, chosen)] = _NO_RAW_ID

    def _zero_rows(self, key: str, entry: PackedEntry, chosen: Ids) -> None:
        def zero_sparse(tag: str, value: Any, hints: object) -> Any:
            if tag == "sparse":
                value[1][np.isin(value[0][0], chosen)] = 0
            return value

        if tag_of(entry.value) == TENSOR:
            self._zero_dense_rows(entry, chosen[chosen < entry.arrays[0].shape[0]])
        elif entry.since is None:
            with self._editing(entry.arrays) as arrays:
                decode_tagged(entry.value, arrays, zero_sparse)
        elif entry.patches:  # Only with their indices would it be known whose values those are.
            self.untouched.add(key)

    def _zero_dense_rows(self, entry: PackedEntry, chosen: Ids) -> None:
        (whole,) = entry.arrays
        if entry.since is None:
            with self._editing([whole]) as (array,):
                array[chosen] = 0
        row_bytes = (whole.stop - whole.offset) // whole.shape[0]
        for _, *places in entry.patches:
            with self._editing(places) as (ids, blocks):
                at = (chosen[:, None] * row_bytes + np.arange(row_bytes)).reshape(-1)
                block, within = np.divmod(at, blocks.shape[1])
                held = np.isin(block, ids)
                blocks[ids.searchsorted(block[held]), within[held]] = 0

    @contextlib.contextmanager
    def _editing(self, places: Sequence[PackedArray]) -> Iterator[list[Array]]:
        arrays = self._reader.arrays(places)
        before = [as_bytes(array).copy() for array in arrays]
        yield arrays
        for place, array, old in zip(places, arrays, before, strict=True):
            at = place.offset + np.flatnonzero(as_bytes(array) != old)
            self._changed.update((at // self._chunk).tolist())


def _blocks(layer: Layer, table: str, within: Ids | None) -> Iterator[StoredBlock]:
    for part in layer.parts(table, within) if table in layer.tables else ():
        for index, block in enumerate(part.blocks):
            if part.rows_in(index) and (
                within is None or overlaps(within, block.first, block.last)
            ):
                yield StoredBlock(layer, table, part, index, ChunkCache())


def _all_rows(layer: Layer, table: str) -> Rows:
    blocks = [block for block in _blocks(layer, table, None) if not block.holds_tombstones]
    values = [block.chunk(LOG_VALUE)[: block.rows] for block in blocks] or [np.empty(0)]
    ids = [as_ids(block.ids()) for block in blocks] or [np.empty(0, np.int64)]
    return Rows(np.concatenate(ids), {LOG_VALUE: np.concatenate(values)})


def _blanked(block: StoredBlock, ids: Ids, hits: Array, value: int | None = None) -> NewBlock:
    at, old = np.flatnonzero(hits), {n: block.chunk(n) for n in block.part.arrays if n != IDS}
    new = {name: values.copy() for name, values in old.items()}
    blank_rows(new, at, block.layer.tables[block.table].slots)
    for values in new.values() if value is not None else ():
        values[at] = value
    differs = {name: rows_differ(old[name][at], new[name][at]) for name in new}
    erased = ids[at[np.any(list(differs.values()), 0)]]
    return NewBlock(block, {name: new[name] for name in new if differs[name].any()}, None, erased)


def _without(block: StoredBlock, ids: Ids, hits: Array) -> NewBlock:
    """The last row that is left fills the chunk, so that a stock reader finds no other id."""
    left = np.flatnonzero(~hits)
    order = np.append(left, np.repeat(left[-1:], hits.sum()))
    arrays = {}
    for name in block.part.arrays:
        old = block.chunk(name)
        arrays[name] = np.zeros_like(old)
        arrays[name][: len(order)] = old[order]
    return NewBlock(block, arrays, ids[left], ids[hits])
