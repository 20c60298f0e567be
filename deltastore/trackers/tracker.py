"""The rows of one shard that differ from the last saved version."""

import threading
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from deltastore.devices import Download
from deltastore.storage import Ids
from deltastore.store import Selection, union
from deltastore.trackers.fingerprints import digest, row_fingerprints
from deltastore.trackers.mask import Mask, true_positions
from deltastore.trackers.spot_check import Sample, SpotCheck


class Tracker:
    """Learns of changes from marks that hooks set, or else by comparing fingerprints.

    A save calls `take`, and once it is durable `mark_saved`. Rows count as changed until then, so
    a failed save loses none. A new tracker knows nothing, and counts every row as changed.

    Marks are not taken on trust. Each `take` checks them against a sample of rows, and if a row
    has changed with no mark, the tracker compares from then on.

    Ids are local to the shard. `tensors` returns the shard's live columns. Hooks may call from any
    thread, and the saver from one at a time.
    """

    def __init__(self, rows: int, tensors: Callable[[], Sequence[Tensor]]) -> None:
        self._rows, self._tensors = rows, tensors
        self._mask: Mask | None = None
        self._fingerprints: Tensor | None = None
        self._compare_until_marked = False
        self._write_counters = write_counters(tensors())
        self._changed: Selection = range(rows)
        self._taken: Selection = range(0)
        self._lock = threading.RLock()  # For `_changed`.
        self._spot_check = SpotCheck()
        self._reason_to_compare: Callable[[], str | None] | None = None
        self._closers: list[Callable[[], None]] = []
        self.never_saved = True
        self.deleted: Ids = np.empty(0, np.int64)
        """The rows of a keyed table that had gone by the last `take`."""
        self.warning: str | None = None
        """Why saves cost more than they could. It completes the sentence "The tables ..."."""

    # A kind of table calls these to set the tracker up.

    def use_marks(
        self, mask: Mask, reason_to_compare: Callable[[], str | None] | None = None
    ) -> None:
        """Expects hooks to mark every row that training writes.

        `reason_to_compare` is asked at each save whether they may have been bypassed.
        """
        self._mask, self._reason_to_compare = mask, reason_to_compare

    def use_comparing(self, reason: str) -> None:
        """Stops trusting hooks, for good."""
        if self._mask is not None or self.warning is None:
            self.warning = f"are compared row by row at each save, because {reason}"
            self._mask = None

    @property
    def uses_marks(self) -> bool:
        return self._mask is not None

    def compare_until_marked(self) -> None:
        """For a kernel that has run before our hooks were attached.

        Such a forward may still get its backward, which the hooks would miss. So fingerprints are
        compared as well, until the first marked write.
        """
        self._compare_until_marked = True

    def on_close(self, remove_hook: Callable[[], None]) -> None:
        self._closers.append(remove_hook)

    # Hooks call these during training.

    def mark(self, ids: Selection | None = None) -> None:
        """Counts those rows as changed, by default all."""
        with self._lock:
            self._changed = union(self._changed, range(self._rows) if ids is None else ids)

    def mark_on_device(self, ids: Tensor) -> None:
        """Like `mark`, without making the host wait for the device."""
        mask = self._mask
        if mask is not None:
            mask.mark(ids)

    def notice_writes(self) -> None:
        """Marks every row if torch has written to the tensors since `accept_writes`."""
        if self._mask is not None and write_counters(self._tensors()) != self._write_counters:
            self._mark_outside_write()
            self.accept_writes()

    def accept_writes(self) -> None:
        """Says that torch's writes so far are accounted for."""
        self._write_counters = write_counters(self._tensors())

    def accept_step(self, *, writes: int) -> None:
        """Like `accept_writes`, after a step that wrote to each tensor at most so many times.

        Any more were another thread's.
        """
        before, now = dict(self._write_counters), write_counters(self._tensors())
        if any(count > before.get(memory, count) + writes for memory, count in now):
            self._mark_outside_write()
        self._write_counters = now

    # The saver calls these.

    @property
    def mask(self) -> Mask | None:
        return self._mask

    def read_sample(self, download: Download) -> Sample | None:
        """For `take`, which checks the marks against it."""
        return None if self._mask is None else self._spot_check.read(self._tensors(), download)

    def changed(self, marked: Ids | None = None) -> Selection:
        """Every row not known to be saved. `marked` is `mask.marked()`, if at hand."""
        reason = self._reason_to_compare() if self._reason_to_compare else None
        if reason:
            self.use_comparing(reason)
        mask = self._mask
        if mask is None:
            self._compare_fingerprints()
        else:
            self.notice_writes()
            self._collect(mask, mask.marked() if marked is None else marked)
        return union(self._taken, self._changed)

    def take(self, marked: Ids | None, sample: Sample | None) -> Selection:
        """Like `changed`, for a save that is about to read those rows. `take_all` calls it."""
        known = self.changed(marked)
        if self._mask is not None:
            self._check_marks(sample, known)
        with self._lock:
            self._taken = union(self._taken, self._changed)
            self._changed = range(0)
        return self._taken

    def mark_saved(self) -> None:
        """Says that the rows taken last are durable. Calling it again changes nothing."""
        self._taken, self.never_saved = range(0), False

    def accept_load(self) -> None:
        """Says that a load has written the shard, so that no check takes that for a fault."""
        self._spot_check.forget()
        self.accept_writes()

    def digest(self) -> bytes:
        """Of the whole shard as it was at `take`. Only for a tracker that compares."""
        assert self._fingerprints is not None
        return digest(self._fingerprints)

    def close(self) -> None:
        while self._closers:
            self._closers[-1]()
            self._closers.pop()

    def _mark_outside_write(self) -> None:
        self.mark()
        self.warning = "were written outside of training, so they are saved whole this time"

    def _check_marks(self, sample: Sample | None, known: Selection) -> None:
        if not self._spot_check.passes(sample, self._tensors(), known):
            self.mark()
            self.use_comparing(
                "rows changed that no hook saw. Something writes to them through .data, NumPy or "
                "another process"
            )
            self._compare_fingerprints()

    def _collect(self, mask: Mask, marked: Ids) -> None:
        """Moves marks out of the mask. They are noted before they are cleared, so none is lost."""
        # Before the first comparison every row counts as changed, and a mark ends the comparing.
        needless = self._fingerprints is None and len(marked) > 0
        if self._compare_until_marked and not needless:
            self._compare_fingerprints()
        if len(marked):
            self.mark(marked)
            self._compare_until_marked, self._fingerprints = False, None
            mask.clear(marked)

    def _compare_fingerprints(self) -> None:
        before, now = self._fingerprints, row_fingerprints(self._tensors())
        self.mark(None if before is None else true_positions(now != before))
        self._fingerprints = now


def write_counters(tensors: Iterable[Tensor]) -> list[tuple[Hashable, int]]:
    """Each tensor's memory, and a count of torch's writes. Kernels and `.data` do not count."""
    # An address would not do: new memory is often handed out where the old was.
    return [
        ((StorageWeakRef(t.untyped_storage()), t.data_ptr()), 0 if t.is_inference() else t._version)
        for t in tensors
    ]
