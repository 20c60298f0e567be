"""Pairs a version's tables and tensors with those of a model, and plans the load."""

from collections.abc import Mapping, Sequence
from functools import partial

from deltastore.errors import MismatchError
from deltastore.loading.buckets import can_move, plan_moves
from deltastore.loading.dense import add_state_dict
from deltastore.loading.options import LoadOptions, Pairing, renamed
from deltastore.loading.plan import LoadPlan
from deltastore.loading.resume import add_training_state, check_same_names
from deltastore.loading.rows import Binding, ShardRows
from deltastore.loading.table_checks import fitting_columns, table_problem
from deltastore.model import LiveModel
from deltastore.store.format import MODEL, WEIGHT, encode_as, weight_key
from deltastore.store.read import DenseState, Snapshot
from deltastore.tables import Shard
from deltastore.tables.torchrec import is_collision_state


def plan_load(snapshot: Snapshot, model: LiveModel, options: LoadOptions) -> LoadPlan:
    """Checks everything and fetches the dense state. It reads no rows, and changes nothing.

    Raises MismatchError for what does not match, unless the options say to skip that.
    """
    return snapshot.retrying(partial(_plan, snapshot, model, options))


def _plan(snapshot: Snapshot, model: LiveModel, options: LoadOptions) -> LoadPlan:
    dense = _open_dense(snapshot, options)
    if model.beside_table:  # Their tables may have been on other ranks, and under other prefixes.
        dense.borrow(tuple("." + key.rpartition(".")[2] for key in model.beside_table))
    plan, pairing = LoadPlan(snapshot, model), Pairing.start(snapshot, dense, model, options)
    if options.resume is not None and not options.skip_unfit:
        check_same_names(snapshot, pairing, model, options.resume, options.rename)
    for name in _chosen_tables(model, pairing, options):
        _plan_table(plan, name, dense, pairing, options)
    add_state_dict(plan, dense, pairing, options)
    unused = _unused(dense, pairing, options)
    refused = {} if options.skip_unused else dict(unused)
    if not options.skip_unfit:
        refused |= pairing.unfit
    if refused:
        raise _refusal(refused, options.advice)
    plan.skipped = unused | pairing.unfit
    if options.resume is not None:
        add_training_state(plan, dense, options.resume, options)
    plan.after_rows += [each.shard.after_move for each in plan.streamed if each.moves is not None]
    return plan


def _open_dense(snapshot: Snapshot, options: LoadOptions) -> DenseState:
    resume = options.resume
    if resume is not None:  # Under another world size, every rank gets rank 0's entries.
        rank = resume.rank if resume.world_size == snapshot.ranks else 0
        return snapshot.dense(rank, prefetch="")
    needed = options.dense == "all" or (options.dense == "renamed" and options.rename)
    return snapshot.dense(prefetch=MODEL if needed else None)


def _chosen_tables(model: LiveModel, pairing: Pairing, options: LoadOptions) -> list[str]:
    """By the model's names. `tables=` may use those of either side."""
    if options.tables is None:
        return model.tables
    chosen = []
    for name in options.tables:
        new = renamed(name, options.rename)
        chosen.append(name if name in pairing.tables or new is None else new)
    return [name for name in chosen if not model.is_elsewhere(name)]


def _plan_table(
    plan: LoadPlan, name: str, dense: DenseState, pairing: Pairing, options: LoadOptions
) -> None:
    shards = plan.model.shards_by_table.get(name)
    if shards is None:
        problem: str | None = f"is no table of the model, which has {plan.model.tables[:20]}"
    elif name in pairing.tables:
        problem = _plan_from_table(plan, shards, pairing.tables.pop(name), options)
    elif weight_key(name) in pairing.values:
        key = MODEL + pairing.values.pop(weight_key(name))
        tied_to = dense.alias(key)
        if tied_to is not None:
            problem = _plan_from_table(plan, shards, tied_to[0], options)
        else:
            problem = _plan_from_tensor(plan, shards, dense, key)
    else:
        problem = "is not in the store"
    if problem:
        pairing.unfit[name] = problem


def _plan_from_table(
    plan: LoadPlan, shards: Sequence[Shard], table: str, options: LoadOptions
) -> str | None:
    """Returns the reason if the table does not fit."""
    for shard in shards:
        problem = table_problem(shard, plan.snapshot, table, options)
        if problem:
            return problem
    stored, moves = plan.snapshot.schema(table), None
    slots = shards[0].region.slots if shards else None
    if slots is not None and can_move(slots, stored.slots):
        planned = plan_moves(plan.snapshot, table, slots)
        if isinstance(planned, str):
            return planned
        moves = planned
    for shard in shards:
        names = None if options.exact else fitting_columns(shard, stored, options.columns)
        zeros = options.absent_as_zeros and stored.keyed and not shard.region.keyed
        plan.streamed.append(Binding(shard, table, names, moves, zeros))
    return None


def _plan_from_tensor(
    plan: LoadPlan, shards: Sequence[Shard], dense: DenseState, key: str
) -> str | None:
    """For a table that an import took for a dense tensor. Returns the reason if it does not fit."""
    shape = dense.shape(key) or ()
    for shard in shards:
        region, (left, right) = shard.region, shard.region.span
        if shape != (region.table_rows, region.dim) or region.slots:
            return f"is a table in the model, but {list(shape)} in the store"
        values = dense.region(key, (region.rows.start, left), (len(region.rows), right - left))
        weights = {WEIGHT: encode_as(values, shard.columns()[WEIGHT])}
        plan.fetched.append(ShardRows(shard, range(len(values)), weights))
    return None


def _unused(dense: DenseState, pairing: Pairing, options: LoadOptions) -> dict[str, str]:
    """What the store has and nothing in the model has taken."""
    if options.tables is not None:
        return {}
    names = list(pairing.tables.values())
    if options.dense == "all":
        # Tables stand for their aliases, and a quantized module shows no state of its collisions.
        names += [
            key
            for key in pairing.values.values()
            if dense.tensor_type(MODEL + key) and not is_collision_state(key)
        ]
    return dict.fromkeys(names, "is not in the model")


def _refusal(reasons: Mapping[str, str], advice: str) -> MismatchError:
    listed = "; ".join(f"{name!r} {reason}" for name, reason in list(reasons.items())[:8])
    more = f"; and {len(reasons) - 8} more" if len(reasons) > 8 else ""
    return MismatchError(f"The model does not match the store: {listed}{more}. {advice}")
