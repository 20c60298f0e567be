"""Plans the load of the part of a `state_dict` that is not in tables."""

import contextlib
import copy
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from deltastore.loading.options import LoadOptions, Pairing, by_new_name, renamed
from deltastore.loading.plan import LoadPlan
from deltastore.loading.rows import Binding
from deltastore.loading.ties import StoredTensor
from deltastore.model import LiveModel
from deltastore.store.format import ALIAS, MODEL, WEIGHT, Tagged, weight_key
from deltastore.store.read import DenseState, Snapshot
from deltastore.tables import (
    Action,
    Region,
    Shard,
    is_a,
    is_dense_tensor,
    is_sharded,
    local_pieces,
    plan_copy,
    revive,
    tensor_mismatch,
)

log = logging.getLogger("deltastore")


def add_state_dict(
    plan: LoadPlan, dense: DenseState, pairing: Pairing, options: LoadOptions
) -> None:
    """Fetches the values, and notes in `pairing` what it used and what does not fit.

    Tensors are copied in place, which works under any sharding. Whatever cannot be, such as a
    module's extra state, goes through the model's own `load_state_dict`.
    """
    model = plan.model
    planner = _Planner(plan.snapshot, dense, model, pairing, options)
    for key, live in model.dense.items():
        problem = planner.add(key, live)
        if problem:
            pairing.unfit[key] = problem
    plan.streamed += planner.columns
    if planner.copies or planner.values or planner.columns or options.dense == "all":
        plan.before_rows.append(partial(_load, model, planner.copies, planner.values))
        plan.after_rows.append(model.tree.run_load_hooks)


class _TensorAsShard(Shard):
    def __init__(self, region: Region, column: str, piece: Tensor) -> None:
        super().__init__(region)
        self._tensors = {column: piece}

    def tensors(self) -> dict[str, Tensor]:
        return self._tensors


@dataclass
class _Planner:
    """Collects `copies`, which write tensors in place, and `values` for `load_state_dict`.

    `columns` are for the tensors that the store has as a table's column.
    """

    snapshot: Snapshot
    dense: DenseState
    model: LiveModel
    pairing: Pairing
    options: LoadOptions
    copies: list[Action] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)
    columns: list[Binding] = field(default_factory=list)
    _first_keys: dict[int, str] = field(default_factory=dict)

    def add(self, key: str, live: Any) -> str | None:
        """Plans one entry of the model's, or returns the reason why it does not fit."""
        pairing, options = self.pairing, self.options
        stored = pairing.values.pop(key, None)
        # The store may have as a table what the model has as a plain tensor.
        as_table = key.removesuffix(WEIGHT).removesuffix(".")
        table = pairing.tables.get(as_table) if key == weight_key(as_table) else None
        if isinstance(live, Tagged):  # Its values come with the rows of a table.
            pairing.tables.pop(as_table, None)
            if options.exact and not _is_same_tie(self.dense, stored, live, options.rename):
                return "is not tied to the same table as in the store"
            owner, column = live.value
            is_weight = (live.tag, column) == (ALIAS, WEIGHT) and not options.exact
            return self._tie_problem(weight_key(owner), key) if is_weight else None
        name_in_store = weight_key(table) if stored is None and table is not None else stored
        if key in self.model.own_layout or not _is_wanted(name_in_store, options):
            return None
        first = self._first_keys.setdefault(id(live), key) if isinstance(live, Tensor) else key
        if first != key and (problem := self._tie_problem(first, key)):
            return problem
        if stored is not None:
            return self._from_entry(key, live, MODEL + stored)
        if key in self.model.optional:
            log.warning("%r is not in the stored version, so it is left as it is.", key)
            return None
        if table is None:
            return "is not in the store"
        return self._from_column(pairing.tables.pop(as_table), WEIGHT, live)

    def _tie_problem(self, first: str, second: str) -> str | None:
        """The model has one tensor under both keys, so the store must have one value for them."""
        names = [self._stored_names.get(key) for key in (first, second)]
        if names[0] is None or names[1] is None or not _is_wanted(names[1], self.options):
            return None
        one, other = (StoredTensor.of(self.snapshot, self.dense, str(name)) for name in names)
        if one.has_values_of(other):
            return None
        return f"is tied to {first!r} in the model, and has other values than that in the store"

    @cached_property
    def _stored_names(self) -> dict[str, str]:
        keys = [key.removeprefix(MODEL) for key in self.dense.keys(MODEL)]
        return by_new_name([*keys, *map(weight_key, self.snapshot.tables)], self.options.rename)

    def _from_entry(self, key: str, live: Any, entry: str) -> str | None:
        dense, exact = self.dense, self.options.exact
        if not _is_copied(key, live) or (exact and self._is_resized(key, live, entry)):
            self.values[key] = dense.value(entry, revive)
            if is_lazy(live) and dense.tensor_type(entry) is None:
                return "is a tensor in the model, but not in the store"
            return None
        if key in self.model.fixed_split and not _is_split_alike(dense, entry, live):
            return "was saved under another row-wise split, and its values hold only for that"
        tied_to = None if exact else dense.alias(entry)
        if tied_to is not None:
            return self._from_column(*tied_to, live)
        problem = tensor_mismatch(dense, entry, live, cast=not exact)
        if problem is None:
            self.copies.append(plan_copy(dense, entry, live, repr(entry), cast=not exact))
        return problem

    def _from_column(self, table: str, column: str, live: Any) -> str | None:
        """For a tensor that was tied to a table, or that an import took for one."""
        schema = self.snapshot.schema(table)
        stored = schema.columns.get(column)
        shape = None if stored is None else (schema.rows, *stored.logical.shape)
        if not is_dense_tensor(live) or shape != tuple(live.size()):
            return f"is not shaped like the store's table of {schema}"
        rows, dim = (*live.size(), 1)[:2]
        for corner, piece in local_pieces(live, table):
            (top, left), (height, width) = (*corner, 0)[:2], (*piece.shape, 1)[:2]
            region = Region(table, rows, dim, range(top, top + height), (left, left + width))
            self.columns.append(Binding(_TensorAsShard(region, column, piece), table))
        return None

    def _is_resized(self, key: str, live: Tensor, entry: str) -> bool:
        if key not in self._resizable or is_sharded(live):
            return False
        return self.dense.shape(entry) not in (None, live.shape)

    @cached_property
    def _resizable(self) -> set[str]:
        """The buffers that their module may resize as it loads, as quantization's observers do."""
        keys = set()
        for site, _ in self.model.tree.sites:
            stock_loading = type(site.module)._load_from_state_dict.__module__.startswith("torch")
            if is_a(site.module, "ObserverBase", "FakeQuantizeBase") or not stock_loading:
                keys |= {site.prefix + name for name in site.module._buffers}
        return keys


def _is_wanted(stored: str | None, options: LoadOptions) -> bool:
    if options.dense == "renamed":
        return stored is not None and renamed(stored, options.rename) is not None
    return options.dense == "all"


def _is_copied(key: str, live: Any) -> bool:
    """A lazy module's parameters have no shape yet. Its own loading gives them one."""
    return is_dense_tensor(live) and not is_lazy(live) and not key.endswith("_extra_state")


def _is_same_tie(
    dense: DenseState, stored: str | None, live: Tagged, rename: Mapping[str, str]
) -> bool:
    if stored is None or dense.tensor_type(MODEL + stored) is not None:
        return False
    tie = dense.value(MODEL + stored)
    if not isinstance(tie, Tagged) or tie.tag != live.tag:
        return False
    table, column = tie.value
    return [*by_new_name([table], rename), column] == list(live.value)


def _is_split_alike(dense: DenseState, key: str, live: Any) -> bool:
    return all(dense.has_piece(key, at, piece.shape) for at, piece in local_pieces(live, key))


def _load(model: LiveModel, copies: Sequence[Action], values: Mapping[str, Any]) -> None:
    # The live tensors go in as well, so that the model's load hooks find their keys.
    state = copy.copy(model.dense)  # Unlike `dict`, this keeps the modules' version numbers.
    for key, live in model.dense.items():
        if key in values:
            state[key] = values[key]
        elif not _is_copied(key, live):
            del state[key]
    unsharded = (t for t in state.values() if isinstance(t, Tensor) and not is_sharded(t))
    with torch.inference_mode(any(tensor.is_inference() for tensor in unsharded)):
        for action in copies:
            action()
        model.tree.with_plain_model(partial(_load_state_dict, state))


def _load_state_dict(state: Mapping[str, Any], model: nn.Module) -> None:
    with contextlib.ExitStack() as hooks:
        if any(map(is_sharded, state.values())):
            for module in model.modules():
                hooks.enter_context(module._register_load_state_dict_pre_hook(_drop_sharded, True))
        model.load_state_dict(state, strict=False)


def _drop_sharded(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Runs after a module's own hooks. Torch cannot copy these, and they hold their values."""
    for name in (*module._parameters.keys(), *module._buffers.keys()):
        if is_sharded(state.get(prefix + name)):
            del state[prefix + name]
