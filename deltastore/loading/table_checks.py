"""Whether a stored table fits a shard. A problem is the end of a sentence about the table."""

import logging
from collections.abc import Collection, Mapping

from deltastore.loading.buckets import can_move
from deltastore.loading.options import LoadOptions
from deltastore.storage import is_float
from deltastore.store.format import BOOKKEEPING, IDENTITIES, WEIGHT, Column, Table
from deltastore.store.read import Snapshot
from deltastore.tables import Region, Shard

log = logging.getLogger("deltastore")


def table_problem(shard: Shard, snapshot: Snapshot, table: str, options: LoadOptions) -> str | None:
    stored = snapshot.schema(table)
    if options.exact:
        problem = _restore_size_problem(shard, stored, may_grow=options.skip_unfit)
    else:
        problem = _load_size_problem(shard, stored, may_grow=options.may_grow)
    problem = problem or _collision_problem(shard, stored, options.exact)
    return problem or _id_problem(shard, snapshot, table)


def fitting_columns(shard: Shard, stored: Table, wanted: Collection[str]) -> list[str]:
    """The weight, and those of the `wanted` columns that the shard can take from the store."""
    names, left_alone = [], []
    for name, local in shard.columns().items():
        if name == WEIGHT or (
            name in wanted and _fits(shard.region, local, stored.columns.get(name))
        ):
            names.append(name)
        elif name in wanted:
            left_alone.append(name)
    if left_alone:
        log.info("The columns %s of %r keep their values.", sorted(left_alone), shard.region.table)
    return names


def _fits(region: Region, local: Column, stored: Column | None) -> bool:
    if stored is None or stored.dtype != local.dtype:
        return False
    if not local.shape:  # Row-wise state converts from any column split.
        return not stored.shape or bool(stored.splits)
    whole_shape = (region.dim,) if region.split else local.shape
    return stored.shape == whole_shape and not stored.splits


def _restore_size_problem(shard: Shard, stored: Table, *, may_grow: bool) -> str | None:
    region, weight = shard.region, stored.columns[WEIGHT]
    is_plain = stored.slots is None and not region.keyed
    if may_grow and is_plain and stored.rows is not None and stored.rows < region.table_rows:
        same_rows = (region.dim, shard.columns()[WEIGHT].dtype) == (weight.width, weight.dtype)
        if same_rows:
            return None
    rows = "keyed" if region.keyed else region.table_rows
    in_model = f"{rows} x {region.dim} {shard.columns()[WEIGHT].dtype}"
    in_store = f"{'keyed' if stored.keyed else stored.rows} x {weight.width} {weight.dtype}"
    if in_model != in_store:
        return f"is {in_model} in the model, but {in_store} in the store"
    return None


def _load_size_problem(shard: Shard, stored: Table, *, may_grow: bool) -> str | None:
    region, weight = shard.region, stored.columns.get(WEIGHT)
    size = f"{'keyed' if region.keyed else format(region.table_rows, ',')} x {region.dim}"
    if (
        weight is None
        or weight.logical.shape != (region.dim,)
        or not is_float(weight.logical.dtype)
    ):
        return f"is {size} in the model, but {stored} in the store"
    shrank = stored.rows is not None and stored.rows > region.table_rows
    slots_moved = stored.slots is not None and stored.rows != region.table_rows
    grew = stored.rows is not None and stored.rows < region.table_rows and not region.keyed
    if shrank or slots_moved or (grew and not may_grow):
        return f"is {size} in the model, but has {stored.rows:,} rows in the store"
    return None


def _collision_problem(shard: Shard, stored: Table, exact: bool) -> str | None:
    slots = shard.region.slots
    if slots is None or stored.slots is None or exact:
        same_slots = slots == stored.slots
    else:
        same_slots = slots.fits(stored.slots)
    if not same_slots and not can_move(slots, stored.slots):
        return (
            f"has {slots or 'no managed collisions'} in the model, but {stored.slots or 'none'} in "
            "the store, so raw ids would not find their rows (it needs the same input_hash_size, "
            "and MPZCH the same buckets)"
        )
    if exact:
        in_model, in_store = _bookkeeping(shard.columns()), _bookkeeping(stored.columns)
        if in_model != in_store:
            return (
                f"has the columns {list(in_model)} in the model, but {list(in_store)} in the store "
                "(it needs the same eviction policy and backend)"
            )
    elif slots is not None:
        own, was = shard.columns()[IDENTITIES], stored.columns.get(IDENTITIES)
        if own != was:
            return f"has {own} identities in the model, but {was} in the store"
    return None


def _bookkeeping(columns: Mapping[str, Column]) -> dict[str, Column]:
    return {name: column for name, column in columns.items() if name in BOOKKEEPING}


def _id_problem(shard: Shard, snapshot: Snapshot, table: str) -> str | None:
    if snapshot.schema(table).keyed and shard.region.owner is None:
        for outside in (range(-(1 << 63), 0), range(shard.region.table_rows, 1 << 63)):
            if next(snapshot.batches(table, 1, outside), None) is not None:
                return "has ids in the store that are outside the model's table"
    return None
