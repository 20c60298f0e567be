"""The interface through which rows are read, written and tracked, in any kind of table."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from deltastore.devices import (
    Download,
    Values,
    dtype_name,
    reachable,
    to_numpy,
    to_torch,
    upload_rows,
)
from deltastore.storage import Array, Ids
from deltastore.store import Selection, assign, in_batches
from deltastore.store.format import Column, Slots, Span, byte_span, empty_rows
from deltastore.tables.tensors import check_readable
from deltastore.trackers import Tracker


class Region(NamedTuple):
    """Where a shard lies in its table, which has `table_rows` rows of `dim` weights.

    In a keyed table, `table_rows` counts the possible ids, of which only some have a row. `span`
    is the shard's range of the weight's columns. A shard with an `owner`, which is its rank, may
    have any keys that no other rank has, also negative ones.
    """

    table: str
    table_rows: int
    dim: int
    rows: range
    span: Span
    keyed: bool = False
    slots: Slots | None = None
    owner: int | None = None

    @staticmethod
    def whole(table: str, rows: int, dim: int) -> "Region":
        return Region(table, rows, dim, range(rows), (0, dim))

    @property
    def ids(self) -> range:
        """All that it could have."""
        return self.rows if self.owner is None else range(-(1 << 63), 1 << 63)

    @property
    def split(self) -> bool:
        """Whether the shard has only some of each row's weights."""
        return self.span != (0, self.dim)

    @property
    def is_first(self) -> bool:
        """Whether it holds the table's first weight. Exactly one of a table's regions does."""
        return self.rows.start == 0 and self.span[0] == 0 and not self.owner

    @property
    def group(self) -> str:
        """The name of its Zarr group within the table's."""
        if self.owner is not None:
            return f"{self.owner}_0"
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

    def release(self) -> None:
        """Lets go of what reads since the last `flush` have held open."""


class Shard(ABC):
    """A rectangle of one table that lives on this rank. Its ids count from its own first row.

    A kind of table whose rows are in tensors need only give `tensors`.
    """

    self_changing: tuple[str, ...] = ()
    """Columns that their backend changes by itself. They are saved only along with their row."""

    per_replica: tuple[str, ...] = ()
    """Columns in which replicas differ by design. Those of the first replica are saved."""

    cache: Cache | None = None
    can_delete = False

    def __init__(self, region: Region) -> None:
        self.region = region

    @abstractmethod
    def tensors(self) -> dict[str, Tensor]:
        """The live columns, `weight` first. Each has one row per id."""

    def in_memory(self) -> dict[str, Values]:
        """The same, as a scan and a copy take them."""
        return {name: reachable(tensor) for name, tensor in self.tensors().items()}

    def hooked_on(self, *, marks: bool) -> Hashable:
        """What `track` would put hooks on, if anything. Once that is rebuilt, they are lost."""
        return None

    def track(self, *, marks: bool) -> Tracker:
        """`marks` allows hooks in place of the scan."""
        return Tracker(len(self.region.rows))

    def why_all_rows_move(self) -> str | None:
        """A setting of its optimizer that changes rows which were not looked up, if it has one."""
        return None

    @property
    def device(self) -> torch.device:
        return next(iter(self.tensors().values())).device

    def columns(self) -> dict[str, Column]:
        """As this shard has them: a column shard's are narrower than the table's."""
        tensors = self.tensors()
        for name, tensor in tensors.items():
            check_readable(tensor, f"Column {name!r} of table {self.region.table!r}")
        return {name: Column(dtype_name(t), tuple(t.shape[1:])) for name, t in tensors.items()}

    def as_stored(self, columns: dict[str, Column]) -> dict[str, Column]:
        """What a save turns its `columns` into."""
        return columns

    def existing(self) -> Selection:
        """The ids that have a value. Reading any other makes one up."""
        return range(len(self.region.rows))

    def owned(self, ids: Selection) -> Selection:
        """Those of some ids within its region that belong here."""
        return ids

    def delete(self, ids: Ids) -> None:
        """For ids that have a row in a keyed shard. Unless it `can_delete`, they become zeros."""
        for some in in_batches(ids, 1 << 16):
            rows = empty_rows(self.columns(), len(some))
            self.write(some, {name: np.zeros_like(values) for name, values in rows.items()})

    def flush(self) -> None:  # noqa: B027
        """Makes reads see everything that training has written, once its `cache` is flushed."""

    def after_writes(self) -> None:
        """Makes training and autograd see what `write` and `view` have changed."""
        for tensor in self.tensors().values():
            if not tensor.is_inference():
                torch.autograd.graph.increment_version(tensor)

    def forget_raw_ids(self, raw_ids: Ids) -> None:  # noqa: B027
        """Takes them out of whatever it logs of its lookups."""

    def after_move(self) -> None:  # noqa: B027
        """Ends a load that has moved raw ids into other buckets."""

    def view(self, ids: Selection) -> dict[str, Array] | None:
        """The live memory of those rows, where NumPy can reach it."""
        tensors = self.tensors()
        if not isinstance(ids, range) or not all(t.is_cpu for t in tensors.values()):
            return None
        return {name: to_numpy(t[ids.start : ids.stop]) for name, t in tensors.items()}

    def start_read(self, ids: Selection, out: Mapping[str, Array], download: Download) -> None:
        """Some of it may be left to `download`."""
        columns = self.in_memory()
        for name, array in out.items():
            download.add_rows(columns[name], ids, array)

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
