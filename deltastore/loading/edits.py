"""Reverts or erases chosen rows in a live model. Each rank plans for the shards that it holds."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from deltastore.errors import MismatchError
from deltastore.loading.rows import Binding, ShardRows, read_rows
from deltastore.model import LiveModel
from deltastore.storage import Ids
from deltastore.store import Rows, as_ids, between, in_batches
from deltastore.store.format import BOOKKEEPING, IDENTITIES, WEIGHT, Table, empty_rows
from deltastore.store.maintenance import check_can_revert, earlier_ids, would_undo_revert
from deltastore.store.read import Snapshot, blank_rows, raw_ids_in
from deltastore.tables import Shard, is_sharded

_SLOTS_AT_ONCE = 1 << 22


def rows_to_revert(
    old: Snapshot, model: LiveModel, tables: Mapping[str, Table], rows: Mapping[str, Ids], raw: bool
) -> Iterator[ShardRows]:
    """State that a row did not have yet is zero. A slot stays with the raw id that has it now."""
    for table, chosen in rows.items():
        was, now = old.schema(table), tables[table]
        check_can_revert(old, table)
        if any(each.is_sparse for _, state in _updates_of(model, table) for each in state):
            raise would_undo_revert(table)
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
            ids = _find(shard, chosen, raw)[0] if raw else _own(shard, chosen)
            if shard.region.keyed:
                ids = np.intersect1d(ids, shard.existing(), assume_unique=True)
            values = {} if shard.can_delete else empty_rows(shard.columns(), len(ids))
            blank_rows(values, np.arange(len(ids)), shard.region.slots)
            yield ShardRows(shard, ids, values, deleted=shard.can_delete)


def erase_updates(model: LiveModel, rows: Mapping[str, Ids]) -> None:
    """From gradients, and from optimizer state that is no column, such as sparse momentum."""
    for table, chosen in rows.items():
        for parameter, state in _updates_of(model, table):
            for value in state if parameter.grad is None else [parameter.grad, *state]:
                ids = torch.tensor(chosen, device=value.device)
                if value.is_sparse:
                    value._values()[torch.isin(value._indices()[0], ids)] = 0
                else:
                    value.detach()[ids] = 0


def _updates_of(model: LiveModel, table: str) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """A plain table's weight, and the tensors of that shape in its optimizers' state."""
    for parameter in model.stepped.values():
        if model.table_of.get(id(parameter)) == table and not is_sharded(parameter):
            holders = model.optimizers.holders.get(id(parameter), ())
            values = (v for each in holders for v in each.state.values() if isinstance(v, Tensor))
            state = [value for value in values if value.shape == parameter.shape]
            yield parameter, state


def _own(shard: Shard, chosen: Ids) -> Ids:
    region = shard.region
    inside = chosen[between(chosen, region.ids[0], region.ids[-1])]
    return as_ids(shard.owned(inside - region.rows.start))


def _find(shard: Shard, chosen: Ids, raw: bool) -> tuple[Ids, Ids | None]:
    """The shard's own ids among those. Of slots, only those in use, each with its raw id."""
    region, found = shard.region, [np.empty((2, 0), np.int64)]
    if region.slots is None or not raw:
        chosen = _own(shard, chosen)
        if region.slots is None:
            return chosen, None
    for ids in in_batches(range(len(region.rows)) if raw else chosen, _SLOTS_AT_ONCE):
        identities = empty_rows({IDENTITIES: shard.columns()[IDENTITIES]}, len(ids))
        shard.read(ids, identities)
        owners, used = raw_ids_in(Rows(as_ids(ids) + region.rows.start, identities), region.slots)
        found.append(
            np.stack([as_ids(ids), owners])[:, used & np.isin(owners, chosen) if raw else used]
        )
    ids, owners = np.concatenate(found, axis=1)
    return ids, owners
