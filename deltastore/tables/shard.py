"""The interface through which rows are read, written and tracked, in any kind of table."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from deltastore.devices import Download, upload_rows
from deltastore.storage import Array
from deltastore.store import Selection, assign
from deltastore.store.format import Column, Slots, Span, byte_span
from deltastore.tables.tensors import check_readable, dtype_name, to_numpy, to_torch
from deltastore.trackers import Tracker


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


class Cache(Protocol):
    """Copies of rows that a kernel keeps for all of its tables together."""

    def flush(self) -> None:
        """Makes reads see what training has written to the copies."""

    def drop(self) -> None:
        """Forgets the copies after a write to the tables. It must come after a `flush`."""


class Shard(ABC):
    """A rectangle of one table that lives on this rank. Its ids count from its own first row.

    A kind of table whose rows are in tensors need only give `tensors` and `rebuild_key`. It is then
    compared at each save, until it also gives `hook`.
    """

    self_changing: tuple[str, ...] = ()
    """Columns that their backend changes by itself. They are saved only along with their row."""

    per_replica: tuple[str, ...] = ()
    """Columns in which replicas differ by design. Those of the first replica are saved."""

    cache: Cache | None = None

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

    @property
    def device(self) -> torch.device:
        return self.tensor_list()[0].device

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
        """Makes reads see everything that training has written, once its `cache` is flushed."""

    def after_writes(self) -> None:
        """Makes training, and other trackers, see what `write` and `view` have changed."""
        for tensor in self.tensors().values():
            if not tensor.is_inference():
                torch.autograd.graph.increment_version(tensor)

    def after_move(self) -> None:  # noqa: B027
        """Ends a load that has moved raw ids into other buckets."""

    def view(self, ids: Selection) -> dict[str, Array] | None:
        """The live memory of those rows, where NumPy can reach it."""
        tensors = self.tensors()
        if not isinstance(ids, range) or not all(t.is_cpu for t in tensors.values()):
            return None
        return {name: to_numpy(t[ids.start : ids.stop]) for name, t in tensors.items()}

    def start_read(self, ids: Selection, out: Mapping[str, Array], download: Download) -> None:
        """What is on a device may be left to `download`."""
        tensors = self.tensors()
        for name, array in out.items():
            _gather(tensors[name], ids, to_torch(array), download)

    def read(self, ids: Selection, out: Mapping[str, Array]) -> None:
        download = Download()
        self.start_read(ids, out, download)
        download.wait()

    def write(self, ids: Selection, values: Mapping[str, Array]) -> None:
        tensors = self.tensors()
        for name, array in values.items():
            scatter(tensors[name], ids, array)


def caches_of(shards: Iterable[Shard]) -> list[Cache]:
    """Each once, however many of the shards share it."""
    return list(dict.fromkeys(shard.cache for shard in shards if shard.cache is not None))


def scatter(tensor: Tensor, ids: Selection, values: Array) -> None:
    if tensor.is_cpu:
        positions = slice(ids.start, ids.stop) if isinstance(ids, range) else ids
        assign(to_numpy(tensor), positions, values)
        return
    with torch.inference_mode(tensor.is_inference()):
        upload_rows(tensor, ids, to_torch(values))


def _gather(tensor: Tensor, ids: Selection, out: Tensor, download: Download) -> None:
    if not tensor.is_cpu:
        download.add_rows(tensor, ids, out)
    elif isinstance(ids, range):
        out.copy_(tensor[ids.start : ids.stop])
    else:
        torch.index_select(tensor, 0, torch.from_numpy(ids), out=out)
