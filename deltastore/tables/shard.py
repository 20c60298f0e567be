"""The interface that every kind of table stands behind."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from deltastore.storage.dtypes import Array
from deltastore.store.format.schema import IDENTITIES, Column, Slots, Span
from deltastore.store.selection import Selection, assign
from deltastore.tables.tensors import check_readable, dtype_name, to_numpy, to_torch
from deltastore.trackers.tracker import Tracker

BOOKKEEPING = (IDENTITIES, "metadata", "runtime_meta", "counts", "last_access_iter")
"""The columns that say whose a row is, and when to evict it."""

_DEVICE_PIECE_BYTES = 64 << 20


@dataclass(frozen=True)
class Region:
    """Where a shard lies in its table, which has `table_rows` rows of `dim` weights.

    In a keyed table those are the possible ids, of which only some have a row.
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
        return self.span != (0, self.dim)

    @property
    def group(self) -> str:
        """The name of its Zarr group within the table's."""
        if not self.split and len(self.rows) == self.table_rows:
            return ""
        return f"{self.rows.start}_{self.span[0]}"


class Shard(ABC):
    """A rectangle of one table that lives on this rank. Its ids count from its own first row.

    A kind of table whose rows are in tensors need only give `tensors`, `identity` and `hook`.
    """

    drifting: tuple[str, ...] = ()
    """Columns that their backend changes by itself. They are saved only along with their row."""

    def __init__(self, region: Region) -> None:
        self.region = region

    @abstractmethod
    def tensors(self) -> dict[str, Tensor]:
        """The live columns, `weight` first. Each has one row per id."""

    @abstractmethod
    def identity(self) -> Hashable:
        """Changes when the model is rebuilt in a way that the hooks would not survive."""

    def hook(self, tracker: Tracker) -> None:
        """Calls `tracker.follow`, if hooks can see every change."""
        tracker.compare("nothing is known of what changes them")

    def track(self) -> Tracker:
        tracker = Tracker(len(self.region.rows), lambda: list(self.tensors().values()))
        self.hook(tracker)
        return tracker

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

    def written(self) -> None:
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
        assign(
            to_numpy(tensor), slice(ids.start, ids.stop) if isinstance(ids, range) else ids, values
        )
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
