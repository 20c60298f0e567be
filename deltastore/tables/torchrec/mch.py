"""Classic managed collision (MCH), whose buffers are sorted by raw id.

One admission shifts most of a sorted buffer. Put in the order of the slots, the same values change
only where an id came, went or was counted, so that is how they are stored.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from deltastore.errors import UnsupportedError
from deltastore.storage import Ids
from deltastore.store.format import IDENTITIES, OPTIMIZER, SORTED, Column, Encoded, Slots, Tagged
from deltastore.store.read import DenseState
from deltastore.tables.optimizer_state import StatePlan
from deltastore.tables.tensors import encode_value, revive

_MAPPING = "_mch_remapped_ids_mapping"
_COUNTERS = (
    "_current_iter",
    "_last_eviction_iter",
    "_current_history_buffer_offset",
    "_input_history_buffer_size",
)


class Mch:
    """Holds a copy of the buffers in slot order. It is also the state of the eviction policy."""

    per_replica: tuple[str, ...] = ()

    def __init__(self, module: Any) -> None:
        self._module = module
        self._buffers = {IDENTITIES: "_mch_sorted_raw_ids"}
        self._buffers |= {name: f"_mch_{name}" for name in module._mch_metadata}
        self._by_slot = {name: torch.zeros_like(b) for name, b in self._sorted().items()}

    def slots(self) -> Slots:
        """An id is found only on the rank that it is routed to, so each shard is a bucket."""
        edges = [edge for edge in self._module._init_output_segments_tensor.tolist() if edge >= 0]
        return Slots(tuple(edges), torch.iinfo(torch.int64).max, self._module.input_size())

    def tensors(self) -> dict[str, Tensor]:
        return self._by_slot

    def aliases(self, table: str) -> Mapping[str, Tagged]:
        keys = {_MAPPING: None, **{buffer: name for name, buffer in self._buffers.items()}}
        return {key: Tagged(SORTED, [table, column]) for key, column in keys.items()}

    def flush(self) -> None:
        """Brings the copy in slot order up to date."""
        buffers, slots = self._sorted(), self._mapping - self._module._output_global_offset
        ids = buffers[IDENTITIES]
        ties_in_order = (ids[1:] == ids[:-1]) & (slots[1:] > slots[:-1])
        if not ((ids[1:] > ids[:-1]) | ties_in_order).all():  # Or a restore could not redo it.
            raise UnsupportedError(
                f"The buffers of MCH module {self._module._name!r} are unsorted."
            )
        for name, buffer in buffers.items():
            self._by_slot[name][slots] = buffer

    def after_writes(self) -> None:
        """Sorts the copy back into the module's buffers."""
        order = torch.argsort(self._by_slot[IDENTITIES], stable=True)
        self._mapping.copy_(order + self._module._output_global_offset)
        for name, buffer in self._sorted().items():
            buffer.copy_(self._by_slot[name][order])

    def capture(self, name: str) -> dict[str, Encoded]:
        """The ids seen since the last eviction, which `state_dict` leaves out."""
        module = self._module
        used = module._current_history_buffer_offset
        history = (
            {"accumulator": module._history_accumulator, **module._history_metadata} if used else {}
        )
        entry = {
            "counters": {key: getattr(module, key) for key in _COUNTERS},
            "history": {key: buffer[:used] for key, buffer in history.items()},
        }
        return {OPTIMIZER + name: encode_value(entry, name)}

    def plan(self, name: str, dense: DenseState, columns: Mapping[str, Column]) -> StatePlan:
        entry, module = dense.value(OPTIMIZER + name, revive), self._module

        def buffer(key: str) -> Tensor:
            size = max(0, module._input_history_buffer_size)
            values = torch.zeros(size, dtype=torch.int64, device=self._mapping.device)
            if key in entry["history"]:
                values[: len(entry["history"][key])] = entry["history"][key]
            return values

        def apply() -> None:
            for key in _COUNTERS:
                setattr(module, key, entry["counters"][key])
            module._evicted, module._history_accumulator = False, buffer("accumulator")
            for key, _, in_history in module._eviction_policy.metadata_info:
                if in_history:
                    values = module._history_metadata[key] = buffer(key)
                    module.register_buffer(f"_history_{key}", values, persistent=False)

        return StatePlan(apply)

    def forget_seen(self, raw_ids: Ids) -> None:
        """Or it would admit them again at its next eviction."""
        seen = getattr(self._module, "_history_accumulator", None)
        if seen is not None and seen.numel():
            found = torch.isin(seen, torch.from_numpy(raw_ids).to(seen.device))
            seen.masked_fill_(found, torch.iinfo(torch.int64).max)

    def forget_history(self) -> None:
        """The ids seen since the last eviction were those of another bucket."""
        for key in _COUNTERS:
            setattr(self._module, key, 0 if key == "_current_history_buffer_offset" else -1)

    @property
    def _mapping(self) -> Tensor:
        mapping: Tensor = getattr(self._module, _MAPPING)
        return mapping

    def _sorted(self) -> dict[str, Tensor]:
        return {name: getattr(self._module, buffer) for name, buffer in self._buffers.items()}
