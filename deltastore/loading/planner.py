"""Pairs a version's weights with those of a model that may differ from the one that was saved."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from deltastore.errors import MismatchError
from deltastore.loading.dense import plan_values
from deltastore.loading.options import Wishes
from deltastore.loading.rows import Binding
from deltastore.model.live_model import LiveModel
from deltastore.storage.dtypes import is_float
from deltastore.store.format.quantization import encode_as
from deltastore.store.format.schema import IDENTITIES, WEIGHT, Column, Table, column_key
from deltastore.store.format.tagged_json import Tagged
from deltastore.store.read.dense import MODEL, DenseState
from deltastore.store.read.snapshot import Snapshot
from deltastore.tables.shard import Shard
from deltastore.tables.tensors import (
    Action,
    is_dense_tensor,
    local_pieces,
    plan_copy,
    to_torch,
)

log = logging.getLogger("deltastore")


@dataclass
class Matching:
    """`unfit` and `unused` give the reasons why parts of the model, and of the store, are left."""

    bindings: list[Binding] = field(default_factory=list)
    actions: list[Action] = field(default_factory=list)
    unfit: dict[str, str] = field(default_factory=dict)
    unused: dict[str, str] = field(default_factory=dict)


def refusal(reasons: Mapping[str, str], advice: str) -> MismatchError:
    listed = "; ".join(f"{name!r} {reason}" for name, reason in list(reasons.items())[:8])
    more = f"; and {len(reasons) - 8} more" if len(reasons) > 8 else ""
    return MismatchError(f"The model does not match the store: {listed}{more}. {advice}")


def match(snapshot: Snapshot, model: LiveModel, wishes: Wishes) -> Matching:
    """Checks everything and fetches the dense state. Changes nothing."""
    found = Matching()
    dense = (
        snapshot.dense(MODEL)
        if wishes.dense or (wishes.dense is None and wishes.rename)
        else DenseState(snapshot.layers[-1])
    )
    tables = wishes.by_new_name(snapshot.tables)
    values = wishes.by_new_name([key.removeprefix(MODEL) for key in dense.keys(MODEL)])
    stored = [*snapshot.tables, *(key.removeprefix(MODEL) for key in dense.keys(MODEL))]
    for old, new in wishes.rename.items():
        if all(Wishes(rename={old: new}).renamed(name) is None for name in stored):
            found.unfit[old] = "is in rename=, but starts no name in the store"
    chosen = list(model.tables)
    if wishes.tables is not None:
        chosen = [
            n if n in tables or (moved := wishes.renamed(n)) is None else moved
            for n in wishes.tables
        ]
    for name in chosen:
        shards = [shard for shard in model.shards if shard.region.table == name]
        if name not in model.tables:
            found.unfit[name] = f"is no table of the model, which has {model.tables[:20]}"
        elif name in tables:
            _match_table(found, shards, snapshot, tables.pop(name), wishes)
        elif (key := values.pop(column_key(name, WEIGHT), None)) is not None:
            if alias := dense.alias(MODEL + key):
                _match_table(found, shards, snapshot, alias[0], wishes)
            else:
                _match_tensor_to_table(found, shards, dense, MODEL + key)
        else:
            found.unfit[name] = "is not in the store"
    _match_dense(found, model, snapshot, dense, values, tables, wishes)
    if wishes.tables is None:
        # Tables stand for their aliases, and a quantized module shows no state of its collisions.
        rest = [
            key
            for key in values.values()
            if dense.tensor_type(MODEL + key) and "_managed_collision_modules." not in key
        ]
        found.unused = dict.fromkeys(
            [*tables.values(), *(rest if wishes.dense else ())], "is not in the model"
        )
    return found


def _match_table(
    found: Matching, shards: list[Shard], snapshot: Snapshot, name: str, wishes: Wishes
) -> None:
    stored = snapshot.schema(name)
    for shard in shards:
        if problem := _table_problem(shard, stored) or _id_problem(shard, snapshot, name):
            found.unfit[shard.region.table] = problem
            return
    for shard in shards:
        columns = {
            key: column
            for key, column in shard.columns().items()
            if key == WEIGHT
            or (
                key in wishes.columns
                and key in stored.columns
                and _fits(column, stored.columns[key], shard)
            )
        }
        if left := (shard.columns().keys() & wishes.columns) - columns.keys():
            log.info("The columns %s of %r keep their values.", sorted(left), shard.region.table)
        found.bindings.append(Binding(shard, name, columns))


def _fits(local: Column, stored: Column, shard: Shard) -> bool:
    row_wise = not local.shape and (not stored.shape or bool(stored.splits))
    shape = (shard.region.dim,) if local.shape and shard.region.split else local.shape
    return local.dtype == stored.dtype and (
        row_wise or (shape == stored.shape and not stored.splits)
    )


def _table_problem(shard: Shard, stored: Table) -> str | None:
    region, weight = shard.region, stored.columns.get(WEIGHT)
    own = f"{region.table_rows:,} x {region.dim}"
    if (
        weight is None
        or weight.logical.shape != (region.dim,)
        or not is_float(weight.logical.dtype)
    ):
        return f"is {own} in the model, but {stored} in the store"
    if (stored.rows or 0) > region.table_rows or (
        stored.slots and stored.rows != region.table_rows
    ):
        return f"is {own} in the model, but has {stored.rows:,} rows in the store"
    if (region.slots or stored.slots) and not (
        region.slots and stored.slots and region.slots.fits(stored.slots)
    ):
        return (
            f"has {region.slots or 'no managed collisions'} in the model, but "
            f"{stored.slots or 'none'} in the store, so raw ids would not find their rows"
        )
    if region.slots and (kind := shard.columns()[IDENTITIES]) != stored.columns.get(IDENTITIES):
        return (
            f"has {kind} identities in the model, but {stored.columns.get(IDENTITIES)} in the store"
        )
    return None


def _id_problem(shard: Shard, snapshot: Snapshot, name: str) -> str | None:
    outside = (range(-(1 << 63), 0), range(shard.region.table_rows, 1 << 63))
    if snapshot.schema(name).keyed and any(
        next(snapshot.batches(name, 1, ids), None) is not None for ids in outside
    ):
        return "has ids in the store that are outside the model's table"
    if shard.region.keyed and len(shard.existing()):
        return "is not empty, and its backend cannot delete rows"
    return None


def _match_tensor_to_table(
    found: Matching, shards: list[Shard], dense: DenseState, key: str
) -> None:
    """An import may have taken a table for a dense tensor."""

    def write(shard: Shard, values: object) -> None:
        shard.write(range(len(values)), {WEIGHT: values})  # type: ignore[arg-type,dict-item]
        shard.written()

    for shard in shards:
        region, (_, shape) = shard.region, dense.tensor_type(key) or ("", ())
        if shape != (region.table_rows, region.dim) or region.slots:
            found.unfit[region.table] = f"is a table in the model, but {list(shape)} in the store"
            return
        box = (
            (region.rows.start, region.span[0]),
            (len(region.rows), region.span[1] - region.span[0]),
        )
        values = encode_as(dense.region(key, *box), shard.columns()[WEIGHT])
        found.actions.append(partial(write, shard, values))


def _match_dense(
    found: Matching,
    model: LiveModel,
    snapshot: Snapshot,
    dense: DenseState,
    values: dict[str, str],
    tables: dict[str, str],
    wishes: Wishes,
) -> None:
    """Takes what it uses out of `values` and `tables`."""
    copies: list[Action] = []
    others = {}
    for key, live in model.dense.items():
        stored = values.pop(key, None)
        table = key.removesuffix(WEIGHT).removesuffix(".")
        if stored is None and key == column_key(table, WEIGHT) and table in tables:
            stored = column_key(tables[table], WEIGHT)
        mentioned = stored is not None and wishes.renamed(stored) is not None
        if isinstance(live, Tagged) or not (wishes.dense or (wishes.dense is None and mentioned)):
            if isinstance(live, Tagged):
                tables.pop(table, None)
            continue
        try:
            if stored is None:
                found.unfit[key] = "is not in the store"
            elif MODEL + stored not in dense:
                copies.append(_plan_table_to_tensor(snapshot, tables.pop(table), live))
            elif not is_dense_tensor(live) or key.endswith("_extra_state"):
                others[key] = MODEL + stored
            elif (alias := dense.alias(MODEL + stored)) is not None:
                copies.append(_plan_table_to_tensor(snapshot, alias[0], live, alias[1]))
            else:
                copies.append(plan_copy(dense, MODEL + stored, live, "it", cast=True))
        except MismatchError as error:
            found.unfit[key] = str(error).removeprefix("it ").partition(". ")[0]
    if copies or others:
        found.actions.append(plan_values(model, dense, copies, others))


def _plan_table_to_tensor(
    snapshot: Snapshot, table: str, live: object, name: str = WEIGHT
) -> Action:
    """For a tensor that was tied to a table, or that an import took for one."""
    schema = snapshot.schema(table)
    shape = (schema.rows, *schema.columns[name].logical.shape) if name in schema.columns else None
    if not is_dense_tensor(live) or shape != tuple(live.size()):  # type: ignore[attr-defined]
        raise MismatchError(f"it is not shaped like the store's table of {schema}")
    whole = to_torch(snapshot.read(table, range(schema.rows or 0), [name]).columns[name])
    pieces = [
        (piece, whole[tuple(slice(a, a + n) for a, n in zip(at, piece.shape, strict=True))])
        for at, piece in local_pieces(live, table)
    ]
    return lambda: [piece.copy_(values) for piece, values in pieces]
