"""The interface through which rows are read, written and tracked, in any kind of table."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from deltastore.storage import Array
from deltastore.store import Selection, assign
from deltastore.store.format import Column, Slots, Span, byte_span
from deltastore.tables.tensors import check_readable, dtype_name, to_numpy, to_torch
from deltastore.trackers import Tracker

_DEVICE_PIECE_BYTES = 64 << 20


@dataclass(frozen=True)
class Region:
    """Where a shard lies in its table, which has `table_rows` rows of `dim` weights.

    In a keyed table, `table_rows` counts the possible ids, of which only some have a row. `span`
    is the shard's range of the weight's columns.
    """

    table: str
    table_rows: int
    dim: int
    rows: range
    span: Span
    keyed: bool = False
    slots: Slots | None = None

    @staticmethod
    def whole(table: str, rows: int, dim: int) -> "Region":
        return Region(table, rows, dim, range(rows), (0, dim))

    @property
    def split(self) -> bool:
        """Whether the shard has only some of each row's weights."""
        return self.span != (0, self.dim)

    @property
    def is_first(self) -> bool:
        """Whether it holds the table's first weight. Exactly one of a table's regions does."""
        return self.rows.start == 0 and self.span[0] == 0

    @property
    def group(self) -> str:
        """The name of its Zarr group within the table's."""
        if not self.split and len(self.rows) == self.table_rows:
            return ""
        return f"{self.rows.start}_{self.span[0]}"


def stored_span(region: Region, local: Column, stored: Column) -> Span | None:
    """Which part of a stored column belongs to a shard that has it as `local`. None for all."""
    if stored.bits:
        same_codes = region.split and local.bits == stored.bits
        return byte_span(stored, region.span) if same_codes else None
    if local.shape and not local.bits:
        return region.span if region.split else None
    if stored.splits and not needs_resplit(region, local, stored):
        position = stored.splits.index(region.span[0])  # Row-wise state: one value per shard.
        return position, position + 1
    return None


def needs_resplit(region: Region, local: Column, stored: Column) -> bool:
    """Whether row-wise optimizer state was saved under another column split."""
    edges = stored.splits or (0, region.dim)
    return not local.shape and region.span not in itertools.pairwise(edges)


class Shard(ABC):
    """A rectangle of one table that lives on this rank. Its ids count from its own first row.

    A kind of table whose rows are in tensors need only give `tensors` and `rebuild_key`. It is then
    compared at each save, until it also gives `hook`.
    """

    self_changing: tuple[str, ...] = ()
    """Columns that their backend changes by itself. They are saved only along with their row."""

    def __init__(self, region: Region) -> None:
        self.region = region

    @abstractmethod
    def tensors(self) -> dict[str, Tensor]:
        """The live columns, `weight` first. Each has one row per id."""

    @abstractmethod
    def rebuild_key(self) -> Hashable:
        """Changes when the model is rebuilt in a way that the hooks would not survive."""

    def hook(self, tracker: Tracker) -> None:
        """Installs hooks and calls `tracker.use_marks`, if hooks can see every change."""
        tracker.use_comparing("nothing is known of what changes them")

    def track(self, *, compare: bool) -> Tracker:
        """With `compare`, it installs no hook."""
        tracker = Tracker(len(self.region.rows), self.tensor_list)
        if not compare:
            self.hook(tracker)
        return tracker

    def why_all_rows_move(self) -> str | None:
        """A setting of its optimizer that changes rows which were not looked up, if it has one."""
        return None

    def tensor_list(self) -> list[Tensor]:
        return list(self.tensors().values())

    def columns(self) -> dict[str, Column]:
        """As this shard has them: a column shard's are narrower than the table's."""
        tensors = self.tensors()
        for name, tensor in tensors.items():
            check_readable(tensor, f"Column {name!r} of table {self.region.table!r}")
        return {name: Column(dtype_name(t), tuple(t.shape[1:])) for name, t in tensors.items()}

    def existing(self) -> Selection:
        """The ids that have a value. Reading any other makes one up."""
        return range(len(self.region.rows))

    def flush(self) -> None:  # noqa: B027
        """Makes reads see everything that training has written."""

    def after_writes(self) -> None:
        """Makes training, and other trackers, see what `write` and `view` have changed."""
        for tensor in self.tensors().values():
            if not tensor.is_inference():
                torch.autograd.graph.increment_version(tensor)

    def view(self, ids: Selection) -> dict[str, Array] | None:
        """The live memory of those rows, where NumPy can reach it."""
        tensors = self.tensors()
        if not isinstance(ids, range) or not all(t.is_cpu for t in tensors.values()):
            return None
        return {name: to_numpy(t[ids.start : ids.stop]) for name, t in tensors.items()}

    def read(self, ids: Selection, out: Mapping[str, Array]) -> None:
        tensors = self.tensors()
        for name, array in out.items():
            _gather(tensors[name], ids, to_torch(array))

    def write(self, ids: Selection, values: Mapping[str, Array]) -> None:
        tensors = self.tensors()
        for name, array in values.items():
            scatter(tensors[name], ids, array)


def scatter(tensor: Tensor, ids: Selection, values: Array) -> None:
    if tensor.is_cpu:
        positions = slice(ids.start, ids.stop) if isinstance(ids, range) else ids
        assign(to_numpy(tensor), positions, values)
        return
    with torch.inference_mode(tensor.is_inference()):
        if isinstance(ids, range):
            tensor[ids.start : ids.stop].copy_(to_torch(values))
        else:
            index = torch.from_numpy(ids).to(tensor.device)
            tensor.index_copy_(0, index, to_torch(values).to(tensor.device))


def _gather(tensor: Tensor, ids: Selection, out: Tensor) -> None:
    if isinstance(ids, range):
        out.copy_(tensor[ids.start : ids.stop])
    elif tensor.is_cpu:
        torch.index_select(tensor, 0, torch.from_numpy(ids), out=out)
    elif len(ids):
        gather_in_pieces(tensor, torch.from_numpy(ids), out)


def gather_in_pieces(tensor: Tensor, index: Tensor, out: Tensor) -> None:
    """Needs a bounded amount of the device's memory, however many rows there are."""
    step = max(1, _DEVICE_PIECE_BYTES // out[0].nbytes)
    for start in range(0, len(index), step):
        piece = index[start : start + step].to(tensor.device)
        out[start : start + step].copy_(tensor.index_select(0, piece))
