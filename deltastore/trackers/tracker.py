"""The rows of one shard that differ from the last saved version."""

import hashlib
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from deltastore.storage.dtypes import Ids
from deltastore.store.selection import Selection, union
from deltastore.trackers.fingerprints import fingerprints

WRITTEN_FROM_OUTSIDE = "were written outside of training, so they are saved whole this time"


class Tracker:
    """Learns of changes from a mask that hooks set, or else by comparing fingerprints.

    Rows stay changed until `settle` says that they are saved, so a failed save loses none. Ids
    are local to the shard. A new tracker knows nothing, and so holds every row.
    """

    def __init__(self, rows: int, tensors: Callable[[], Sequence[Tensor]]) -> None:
        self._rows, self._tensors = rows, tensors
        self._mask: Tensor | None = None
        self._prints: Tensor | None = None
        self._watching = False
        self._signature = signature(tensors())
        self._changed: Selection = range(rows)
        self._taken: Selection = range(0)
        self._closers: list[Callable[[], None]] = []
        self.new = True
        self.deleted: Ids = np.empty(0, np.int64)
        """The rows of a keyed table that had gone by the last `take`."""
        self.note: str | None = None
        """Why saves of this shard cost more than they could, as the end of a sentence."""

    @property
    def scans_long(self) -> bool:
        """Whether `take` is worth a thread of its own, and safe on one."""
        return self._mask is not None and self._mask.is_cpu and self._rows > 1 << 20

    def follow(self, mask: Tensor, close: Callable[[], None]) -> None:
        """Trusts `mask`, one bool per row, to see every write that training makes."""
        self._mask = mask
        self.on_close(close)

    def on_close(self, close: Callable[[], None]) -> None:
        self._closers.append(close)

    def compare(self, why: str) -> None:
        """Stops trusting hooks, for good."""
        if self._mask is not None or self.note is None:
            self._mask = None
            self.note = f"are compared row by row at each save, because {why}"

    def watch(self) -> None:
        """Compares too, until the mask has seen a write: one may be due that it cannot see."""
        self._watching = True

    def mark(self, ids: Selection | None = None) -> None:
        self._changed = union(self._changed, range(self._rows) if ids is None else ids)

    def mark_on_device(self, ids: Tensor) -> None:
        """For hooks in the training step. As in indexing, -1 is the last row."""
        if self._mask is not None:
            ids = ids.to(self._mask.device, torch.int64).reshape(-1)
            self._mask.index_fill_(0, ids.clamp(-1, self._rows - 1), True)

    def notice_writes(self) -> None:
        """Marks every row if torch has written to the tensors since `accept_writes`."""
        if self._mask is not None and signature(self._tensors()) != self._signature:
            self.mark()
            self.note = WRITTEN_FROM_OUTSIDE
            self.accept_writes()

    def accept_writes(self) -> None:
        self._signature = signature(self._tensors())

    def changed(self) -> Selection:
        """Every row that is not known to be saved."""
        if self._mask is None:
            self._compare_all()
        else:
            self.notice_writes()
            self._drain(self._mask)
        return union(self._taken, self._changed)

    def take(self) -> Selection:
        """Like `changed`, for a save that is about to read those rows."""
        self._taken = self.changed()
        self._changed = range(0)
        return self._taken

    def settle(self) -> None:
        """Says that the rows taken last are saved."""
        self._taken, self.new = range(0), False

    def reset(self) -> None:
        """Says that the shard now equals the stored version."""
        self.accept_writes()
        self.take()
        self.settle()

    def digest(self) -> bytes:
        """Of the whole shard as it was at `take`. Only for a tracker that compares."""
        assert self._prints is not None
        return hashlib.sha256(self._prints.cpu().numpy().data).digest()

    def close(self) -> None:
        while self._closers:
            self._closers.pop()()

    def _drain(self, mask: Tensor) -> None:
        marked = _positions(mask)
        # Before the first comparison every row counts as changed, so a mark makes it needless.
        if self._watching and (self._prints is not None or not len(marked)):
            self._compare_all()
        if len(marked):
            self.mark(marked)
            self._watching, self._prints = False, None
            _clear(mask, marked)

    def _compare_all(self) -> None:
        prints = fingerprints(self._tensors())
        self.mark(None if self._prints is None else _positions(prints != self._prints))
        self._prints = prints


def signature(tensors: Iterable[Tensor]) -> list[object]:
    """Changes with each of torch's own writes. Fused kernels and `.data` leave it alone."""
    # An address would not do: new memory is often handed out where the old was.
    return [
        (StorageWeakRef(t.untyped_storage()), t.data_ptr(), 0 if t.is_inference() else t._version)
        for t in tensors
    ]


def _clear(mask: Tensor, marked: Ids) -> None:
    if not mask.is_cpu:
        mask.zero_()
    elif len(marked) * 128 < len(mask):
        mask.numpy()[marked] = False
    else:
        mask.numpy().fill(False)


def _positions(mask: Tensor) -> Ids:
    if mask.is_cpu:
        return np.flatnonzero(mask.numpy())  # Twice as fast as torch.
    return torch.nonzero(mask).view(-1).cpu().numpy()
