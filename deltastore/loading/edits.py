"""Reverts or erases chosen rows in a live model. Each rank plans for the shards that it holds."""

from collections.abc import Iterator, Mapping

import numpy as np

from deltastore.errors import MismatchError
from deltastore.loading.rows import Binding, ShardRows, read_rows
from deltastore.model import LiveModel
from deltastore.storage import Ids
from deltastore.store import Rows, as_ids, between, in_batches
from deltastore.store.format import BOOKKEEPING, IDENTITIES, WEIGHT, Table, empty_rows
from deltastore.store.maintenance import earlier_ids
from deltastore.store.read import Snapshot, blank_rows, raw_ids_in
from deltastore.tables import Shard

_SLOTS_AT_ONCE = 1 << 22


def rows_to_revert(
    old: Snapshot, model: LiveModel, tables: Mapping[str, Table], rows: Mapping[str, Ids], raw: bool
) -> Iterator[ShardRows]:
    """State that a row did not have yet is zero. A slot stays with the raw id that has it now."""
    for table, chosen in rows.items():
        was, now = old.schema(table), tables[table]
        if was.columns[WEIGHT].logical.shape != now.columns[WEIGHT].shape:
            raise MismatchError(f"Table {table!r} had rows of another width in that version.")
        for shard in model.shards_by_table.get(table, ()):
            start, (ids, owners) = shard.region.rows.start, _find(shard, chosen, raw)
            earlier, existed = earlier_ids(old, table, now, ids + start, owners)
            if shard.can_delete:
                yield ShardRows(shard, np.intersect1d(ids[~existed], shard.existing()), {}, True)
            if shard.region.keyed:  # One that cannot be deleted is zeroed.
                stays = existed | (not shard.can_delete and np.isin(ids, shard.existing()))
                ids, earlier, existed = ids[stays], earlier[stays], existed[stays]
            columns = {
                n: c for n, c in shard.columns().items() if owners is None or n not in BOOKKEEPING
            }
            values = {
                name: np.zeros_like(each) for name, each in empty_rows(columns, len(ids)).items()
            }
            order, done = np.flatnonzero(existed)[np.argsort(earlier[existed])], 0
            binding = Binding(
                shard, table, columns.keys() & was.columns.keys(), ids=earlier[order] - start
            )
            for some in read_rows(old, [binding]):
                for name, array in some.values.items():
                    values[name][order[done : done + len(array)]] = array
                done += len(some.ids)
            yield ShardRows(shard, ids, values)


def rows_to_erase(model: LiveModel, rows: Mapping[str, Ids], raw: bool) -> Iterator[ShardRows]:
    for table, chosen in rows.items():
        for shard in model.shards_by_table.get(table, ()):
            ids, _ = _find(shard, chosen, raw)
            if shard.region.keyed:
                ids = np.intersect1d(ids, shard.existing(), assume_unique=True)
            values = {} if shard.can_delete else empty_rows(shard.columns(), len(ids))
            blank_rows(values, np.arange(len(ids)), shard.region.slots)
            yield ShardRows(shard, ids, values, deleted=shard.can_delete)


def _find(shard: Shard, chosen: Ids, raw: bool) -> tuple[Ids, Ids | None]:
    """The shard's own ids among those. Of slots, only those in use, each with its raw id."""
    region, found = shard.region, [np.empty((2, 0), np.int64)]
    if region.slots is None or not raw:
        chosen = chosen[between(chosen, region.ids[0], region.ids[-1])] - region.rows.start
        if region.slots is None:
            return as_ids(shard.owned(chosen)), None
    for ids in in_batches(range(len(region.rows)) if raw else chosen, _SLOTS_AT_ONCE):
        identities = empty_rows({IDENTITIES: shard.columns()[IDENTITIES]}, len(ids))
        shard.read(ids, identities)
        owners, used = raw_ids_in(Rows(as_ids(ids) + region.rows.start, identities), region.slots)
        found.append(
            np.stack([as_ids(ids), owners])[:, used & np.isin(owners, chosen) if raw else used]
        )
    ids, owners = np.concatenate(found, axis=1)
    return ids, owners
