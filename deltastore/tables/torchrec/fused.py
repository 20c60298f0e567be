"""Tables inside FBGEMM's table-batched embedding (TBE), which has its optimizer fused in."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from deltastore.errors import MismatchError
from deltastore.store.format import FUSED_STATE_KEYS, OPTIMIZER, WEIGHT, Column, Encoded
from deltastore.store.read import DenseState
from deltastore.tables.optimizer_state import StatePlan, load_options, options_of, stored_entry
from deltastore.tables.shard import Region, Shard
from deltastore.tables.tensors import check_readable, encode_value
from deltastore.tables.torchrec.lookups import LookupMarks
from deltastore.trackers import MarkTracker, Tracker, listen

# These change no row that was not looked up.
_SPARSE = {
    *("EXACT_SGD", "EXACT_ADAGRAD", "EXACT_ROWWISE_ADAGRAD", "LARS_SGD"),
    *("ADAM", "PARTIAL_ROWWISE_ADAM", "LAMB", "PARTIAL_ROWWISE_LAMB"),
}
_COUNTERS = ("iter", "iter_cpu", "max_counter")
_SETTINGS = ("eps", "beta1", "beta2", "weight_decay")


class FusedKernel:
    """One TBE, shared by the shards in it. It is also their `Cache`, under UVM caching."""

    def __init__(self, tbe: Any) -> None:
        self.tbe = tbe
        self.column_types: dict[int, dict[str, Column]] = {}
        """By table, a cache: they stay the same for as long as the TBE's memory does."""
        for buffer in _buffers(tbe):
            check_readable(buffer, f"the kernel of {getattr(tbe, 'table_names', 'a table')}")
        self.columns: list[dict[str, Tensor]] = [
            {WEIGHT: weight} for weight in tbe.split_embedding_weights()
        ]
        for columns, state in zip(self.columns, _row_state(tbe), strict=False):
            columns.update(state)

    @functools.cached_property
    def marks(self) -> LookupMarks:
        rows = [len(columns[WEIGHT]) for columns in self.columns]
        return LookupMarks(self.tbe, rows)

    @property
    def writes_only_lookups(self) -> bool:
        """A cache of another precision rounds a row whenever that leaves it, with no update."""
        lines = self.tbe.lxu_cache_weights
        rounds = bool(lines.numel()) and lines.dtype != self.columns[0][WEIGHT].dtype
        return self.tbe.optimizer.name in _SPARSE and not rounds

    def flush(self) -> None:
        self.tbe.flush()

    def release(self) -> None:
        pass

    def drop(self) -> None:
        """FBGEMM's reset leaves a prefetched batch pointing at lines, and those lines locked."""
        tbe = self.tbe
        tbe.reset_cache_states()
        tbe.timesteps_prefetched.clear()
        tbe.lxu_cache_locations_list.clear()
        tbe.lxu_cache_locking_counter.zero_()


class FusedShard(Shard):
    """`rewritten_by` names what writes to its rows with no lookup, if anything does."""

    def __init__(
        self, region: Region, kernel: FusedKernel, index: int, rewritten_by: str | None
    ) -> None:
        super().__init__(region)
        self._kernel, self._index, self._rewritten_by = kernel, index, rewritten_by
        self.cache = kernel

    def tensors(self) -> dict[str, Tensor]:
        return self._kernel.columns[self._index]

    def columns(self) -> dict[str, Column]:
        known = self._kernel.column_types
        if self._index not in known:
            known[self._index] = super().columns()
        return known[self._index]

    def hooked_on(self, *, marks: bool) -> Hashable:
        if marks and self._kernel.writes_only_lookups and not self._rewritten_by:
            return self._kernel, self._index
        return None

    def track(self, *, marks: bool) -> Tracker:
        if not self.hooked_on(marks=marks):
            return super().track(marks=marks)
        kernel = self._kernel
        tracker = MarkTracker(kernel.marks.of_table(self._index), self.tensors().keys())
        tracker.on_close(kernel.marks.close)
        # Our own loads end with this call, and so does TorchRec's `load_state_dict`.
        tracker.on_close(listen(kernel.tbe, "reset_cache_states", lambda _: tracker.mark()))
        return tracker


@dataclass(frozen=True)
class FusedState:
    """What a TBE's optimizer keeps beside its rows. `state_dict` has none of it.

    `groups` are the parameter groups that set the TBE's learning rate when they step: the
    kernel's, then the table's own. Between a scheduler's step and theirs, all three may differ.
    """

    tbe: Any
    groups: Sequence[dict[str, Any]]
    shard: Shard
    optimizer: str
    """The name of FBGEMM's type for it."""

    @property
    def kind(self) -> str:
        """As the torch optimizer that does the same is called."""
        return self.optimizer.lower().removeprefix("exact_").replace("_", "")

    def kernel_state(self) -> dict[str, Any]:
        tbe = self.tbe
        return {
            "lr": tbe.get_learning_rate(),
            **{key: _number(getattr(tbe, key)) for key in _COUNTERS if hasattr(tbe, key)},
            **{key: getattr(tbe.optimizer_args, key) for key in _SETTINGS},
        }

    def load_kernel_state(self, kernel: Mapping[str, Any]) -> None:
        tbe = self.tbe
        tbe.set_learning_rate(kernel["lr"])
        settings = {key: kernel[key] for key in _SETTINGS if key in kernel}
        tbe.optimizer_args = tbe.optimizer_args._replace(**settings)
        for key in _COUNTERS:
            if key in kernel and hasattr(tbe, key):
                getattr(tbe, key).fill_(kernel[key])

    def capture(self, name: str) -> dict[str, Encoded]:
        options, kernel = [options_of(group) for group in self.groups], self.kernel_state()
        entry = {"kind": self.kind, "options": options[0], "own": options[1:], "kernel": kernel}
        return {OPTIMIZER + name: encode_value(entry, f"The optimizer state of {name!r}")}

    def plan(self, name: str, dense: DenseState, columns: Mapping[str, Column]) -> StatePlan:
        entry = stored_entry(name, dense, self.kind)
        stored = {key: column.dtype for key, column in columns.items() if key in FUSED_STATE_KEYS}
        own = {key: c.dtype for key, c in self.shard.columns().items() if key in FUSED_STATE_KEYS}
        if stored != own:
            raise MismatchError(
                f"{name!r} has the optimizer columns {own} in the model, but {stored} in the "
                "store. Use the same optimizer settings."
            )
        converted = "kernel" not in entry  # A torch optimizer saved it.
        if converted:
            step = int(entry["state"].get("step", 0))
            kernel = {"lr": float(entry["options"]["lr"]), "iter": step, "iter_cpu": step}
        else:
            kernel = entry["kernel"]

        def apply() -> None:
            options = [entry["options"], *entry.get("own", ())]
            for at, group in enumerate(self.groups):
                load_options(group, options[min(at, len(options) - 1)], converted=converted)
            self.load_kernel_state(kernel)

        return StatePlan(apply, converted=converted)


def _number(counter: Tensor) -> float | Tensor:
    """One on a device stays a tensor, because reading it would make the host wait."""
    return counter.item() if counter.is_cpu else counter.view(())


def _row_state(tbe: Any) -> list[dict[str, Tensor]]:
    """Names the tensors of `split_optimizer_states`, which come in this order where present."""
    if tbe.optimizer.name == "NONE":
        return []
    present = [name for name in FUSED_STATE_KEYS if hasattr(tbe, f"{name}_physical_offsets")]
    return [dict(zip(present, state, strict=False)) for state in tbe.split_optimizer_states()]


def _buffers(tbe: Any) -> list[Tensor]:
    names = (f"{n}_{at}" for n in ("weights", "momentum1") for at in ("host", "dev", "uvm"))
    return [getattr(tbe, name) for name in names if hasattr(tbe, name)]


def memory_of(tbe: Any) -> tuple[int, ...]:
    """Changes when the TBE's tensors are replaced, as by a move to another device."""
    return tuple(buffer.data_ptr() for buffer in _buffers(tbe))
