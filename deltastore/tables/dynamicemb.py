"""NVIDIA's DynamicEmb, as a registered kind of table. It has run only against a double.

A row is a vector of weights followed by optimizer state, and a hash map gives each key its row and
its eviction score. Nothing reports every change, so each save reads all rows.
"""

import importlib
import time
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from deltastore.errors import MismatchError, UnsupportedError
from deltastore.tables.keyed_table import KeyedTable

KERNEL = "BatchedDynamicEmbeddingTablesV2"
_MIXERS = (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53)  # Of MurmurHash3, as `hash_roundrobin` uses it.
_clock_offsets = weakref.WeakKeyDictionary[nn.Module, int]()


def dynamic_tables(module: Any) -> dict[str, KeyedTable]:
    options = module._dynamicemb_options
    strategies = {getattr(each.score_strategy, "name", "a compound") for each in options}
    refused = {
        "caching=True": module.cache is not None,
        "external_storage, or rows that are split between HBM and the host": (
            type(module.tables).__name__ != "DynamicEmbStorage"
        ),
        "an admission_counter": module._admission_counter is not None,
        "a compound score_strategy": "a compound" in strategies,
        "the score_strategy NO_EVICTION": "NO_EVICTION" in strategies,
        'dist_type="continuous"': any(each.dist_type == "continuous" for each in options),
    }
    for setting in (setting for setting, is_used in refused.items() if is_used):
        raise UnsupportedError(
            f"The DynamicEmb tables {module.table_names} use {setting}, whose state deltastore "
            "cannot save by key."
        )
    return {name: DynamicTable(module, index) for index, name in enumerate(module.table_names)}


class DynamicTable(KeyedTable):
    def __init__(self, module: Any, index: int) -> None:
        self._module, self._index, self._name = module, index, module.table_names[index]
        self._options, self._state = module._dynamicemb_options[index], module.tables._state
        self._library = importlib.import_module("dynamicemb.key_value_table")
        self._has_times = self._options.score_strategy.name == "TIMESTAMP"
        if self._has_times and module not in _clock_offsets:
            # Each GPU has a clock of its own, so times are stored as the host's.
            clock = importlib.import_module("dynamicemb_extensions").device_timestamp
            _clock_offsets[module] = clock() - time.time_ns()
        self._offset = _clock_offsets[module] if self._has_times else 0

    def keys(self) -> Tensor:
        batches = self._state.key_index_map._batched_export_keys_scores(
            [self._state.score_policy.name],
            self._state.device,
            return_index=True,
            table_id=self._index,
        )
        found = [keys.cpu().to(torch.int64) for keys, _, _ in batches]
        return torch.cat([torch.empty(0, dtype=torch.int64), *found])

    def read(self, keys: Tensor) -> dict[str, Tensor]:
        scores, _, slots = self._look_up(keys)
        values = self._library.load_from_flat_single_table(self._state, slots, self._index)
        dim = self._options.dim
        columns = {"weight": values[:, :dim], "score": scores.to(torch.int64) - self._offset}
        return columns | ({"optimizer": values[:, dim:]} if values.shape[1] > dim else {})

    def write(self, keys: Tensor, columns: Mapping[str, Tensor]) -> None:
        state, dim = self._state, self._options.dim
        shape = len(keys), state.table_value_dims_cpu[self._index]
        values = torch.full(shape, state.initial_optim_state, dtype=state.emb_dtype)
        values[:, :dim] = columns["weight"]
        if "optimizer" in columns:
            values[:, dim:] = columns["optimizer"]
        now = time.time_ns() if self._has_times else self._module._scores[self._name]
        scores = (columns.get("score", torch.full(shape[:1], now)) + self._offset).clamp(min=0)
        size = self._make_room(int((~self._look_up(keys)[1]).sum()))
        score = self._score("ASSIGN", scores.to(state.device))
        slots = state.key_index_map.insert(*self._on_device(keys), score)
        if int(state.key_index_map.size(self._index)) != size:  # A full bucket evicts in silence.
            raise MismatchError(
                f"The DynamicEmb table {self._name!r} has no room for all of its rows on this "
                "rank. Raise its capacity, or use more ranks."
            )
        self._library.store_to_flat_single_table(state, slots, self._index, values.to(state.device))

    def delete(self, keys: Tensor) -> None:
        self._state.key_index_map.erase(*self._on_device(keys))

    def owns(self, keys: Tensor) -> Tensor:
        ranks, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
        spread = keys.numpy().view(np.uint64)
        if self._options.dist_type == "hash_roundrobin":
            for mixer in _MIXERS:
                spread = (spread ^ spread >> np.uint64(33)) * np.uint64(mixer)
            spread = spread ^ spread >> np.uint64(33)
        return torch.from_numpy(spread % np.uint64(ranks) == rank)

    def state_dict(self) -> dict[str, Any]:
        module = self._module
        return {"optimizer": module.optimizer.get_opt_args(), "score": module._scores[self._name]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._module.optimizer.set_opt_args(state["optimizer"])
        self._module._scores[self._name] = state["score"]

    def _make_room(self, new_keys: int) -> int:
        """Returns the size that the table will have with them."""
        growth = torch.zeros(self._state.num_tables, dtype=torch.int64)
        growth[self._index] = new_keys
        self._state.collect_table_sizes_flag = True
        self._module.tables.collect_table_sizes(non_blocking=False)
        self._module.tables.expand_if_need(growth)
        return int(self._state.key_index_map.size(self._index)) + new_keys

    def _look_up(self, keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The scores, whether each key is there, and the slots. It counts as no access."""
        if not len(keys):
            none = keys.to(self._state.device)
            return none, none.bool(), none
        found = self._state.key_index_map.lookup(*self._on_device(keys), self._score("CONST"))
        return found[0], found[1], found[2]

    def _on_device(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """With the table of each."""
        keys = keys.to(self._state.device)
        return keys.to(self._state.key_index_map.key_type), torch.full_like(keys, self._index)

    def _score(self, policy: str, values: Tensor | None = None) -> Any:
        name, policies = self._state.score_policy.name, self._library.ScorePolicy
        return self._library.ScoreArg(name=name, value=values, policy=getattr(policies, policy))
