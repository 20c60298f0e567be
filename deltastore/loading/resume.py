"""Loads a version into a model: first every check, then every write."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from deltastore.errors import MismatchError
from deltastore.loading.dense import plan_model
from deltastore.loading.options import Wishes
from deltastore.loading.planner import match, refusal
from deltastore.loading.rows import Binding, load_shards, needs_resplit
from deltastore.model import training_state as dense_state
from deltastore.model.live_model import LiveModel
from deltastore.saving.ranks import Ranks
from deltastore.store.format.schema import FUSED_STATE_KEYS, WEIGHT, Table
from deltastore.store.read.dense import DenseState
from deltastore.store.read.snapshot import Snapshot
from deltastore.tables.shard import BOOKKEEPING, Shard
from deltastore.tables.tensors import Action

log = logging.getLogger("deltastore")


@dataclass(frozen=True)
class Restore:
    """`tables` are those that the model will equal exactly, so that a delta may follow."""

    actions: list[Action]
    tables: Mapping[str, Table]


def plan_restore(
    snapshot: Snapshot, model: LiveModel, state: Mapping[str, Any], ranks: Ranks
) -> Restore:
    """Checks the model against the version and fetches the dense state. Changes nothing."""
    layer = snapshot.layers[-1]
    same_world = layer.manifest.ranks == ranks.size
    dense = DenseState(layer, ranks.rank if same_world else 0)
    if dense_state.RANDOM not in dense:
        return _plan_imported(snapshot, model)
    _check_tables(snapshot, model)
    dense.prefetch(dense.keys())
    stranded = [] if same_world else layer.manifest.varying
    if fallen := [key for key in stranded if not key.startswith(dense_state.STATE)]:
        log.warning(
            "%s differed between the %d ranks that saved them. All %d ranks now get rank 0's.",
            [key.partition("/")[2] for key in fallen],
            layer.manifest.ranks,
            ranks.size,
        )
    if state and layer.manifest.ranks == 1 < ranks.size:
        log.warning("state= was saved by one rank. All %d ranks now get that rank's.", ranks.size)
    actions = [
        plan_model(model, dense),
        *dense_state.plan_optimizers(model, dense, snapshot.tables),
        lambda: _load_tables(snapshot, model),
        *dense_state.plan_state(state, dense, stranded),
    ]
    # A new rank keeps its own generators: copies of rank 0's would repeat its dropout.
    if ranks.rank < layer.manifest.ranks:
        own = dense if same_world or not ranks.rank else DenseState(layer, ranks.rank)
        actions.append(dense_state.plan_generators(own))
    return Restore(actions, snapshot.tables)


def _plan_imported(snapshot: Snapshot, model: LiveModel) -> Restore:
    found = match(snapshot, model, Wishes(columns=[*BOOKKEEPING, *FUSED_STATE_KEYS]))
    if found.unfit or found.unused:
        raise refusal(found.unused | found.unfit, "Build the model as it was saved.")
    log.warning(
        "Version %d was imported. It restores the model and the row state %s. Other optimizer "
        "state, state= and the random generators start fresh.",
        snapshot.record.number,
        sorted({name for b in found.bindings for name in b.columns if name in FUSED_STATE_KEYS}),
    )
    return Restore([*found.actions, lambda: load_shards(snapshot, found.bindings)], {})


def _check_tables(snapshot: Snapshot, model: LiveModel) -> None:
    stored = snapshot.tables
    if set(model.tables) != stored.keys():
        raise MismatchError(
            f"Only the model has the tables {sorted(set(model.tables) - stored.keys())}, and only "
            f"version {snapshot.record.number} has {sorted(stored.keys() - set(model.tables))}. "
            "Build the model as it was saved."
        )
    for shard in model.shards:
        region, table = shard.region, stored[shard.region.table]
        weight = table.columns[WEIGHT]
        own = (
            None if region.keyed else region.table_rows,
            region.dim,
            shard.columns()[WEIGHT].dtype,
        )
        was = (table.rows, *weight.shape, weight.dtype)
        if own != was:
            raise MismatchError(
                "Table {!r} is {} x {} {} in the model, but {} x {} {} in version {}. "
                "Build the model as it was saved.".format(
                    region.table, *own, *was, snapshot.record.number
                )
            )
        _check_ids(snapshot, shard)


def _check_ids(snapshot: Snapshot, shard: Shard) -> None:
    region, table = shard.region, snapshot.schema(shard.region.table)
    if region.slots != table.slots:
        raise MismatchError(
            f"Table {region.table!r} has {region.slots or 'no managed collisions'} in the model, "
            f"but {table.slots or 'none'} in the store, so raw ids would not find their rows. "
            "MPZCH needs the same buckets, and MCH the same world size."
        )
    own, stored = (
        {name: column for name, column in columns.items() if name in BOOKKEEPING}
        for columns in (shard.columns(), table.columns)
    )
    if own != stored:
        raise MismatchError(
            f"Table {region.table!r} has the columns {list(own)} in the model, but {list(stored)} "
            "in the store. Use the same eviction policy and backend."
        )
    if region.keyed and len(shard.existing()):
        raise MismatchError(
            f"Table {region.table!r} is not empty, and its backend cannot delete rows. "
            "Restore into a freshly built model."
        )
    beyond = snapshot.batches(region.table, 1, range(region.table_rows, 1 << 63))
    if region.keyed and next(beyond, None) is not None:
        raise MismatchError(
            f"The store has ids of {region.table!r} beyond the model's num_embeddings. Raise it."
        )


def _load_tables(snapshot: Snapshot, model: LiveModel) -> None:
    converted = {
        shard.region.table
        for shard in model.shards
        for name, column in shard.columns().items()
        if needs_resplit(shard.region, column, snapshot.schema(shard.region.table).columns[name])
    }
    if converted:
        log.warning(
            "The column split of %s has changed, so their row-wise optimizer state is converted. "
            "Training goes on close to, but not exactly, where it was.",
            sorted(converted),
        )
    load_shards(snapshot, [Binding.of(shard) for shard in model.shards])
