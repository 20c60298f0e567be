"""The rows of one shard that differ from the last saved version."""

import threading
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from deltastore.devices import Values, upload_beside_training
from deltastore.errors import UnsupportedError
from deltastore.kernels import fingerprints
from deltastore.storage import Array, Ids
from deltastore.store import Selection, assign, union
from deltastore.trackers.scan import Found, Scan, device_of, empty_prints

Columns = Mapping[str, Values]


class Tracker:
    """Keeps the fingerprint that each row had when it was last written or restored.

    A save calls `start`, runs the scan, and calls `take`. It shows each row that it writes to
    `note`, calls `send_notes`, and once it is durable `mark_saved`. Taken rows count as changed
    until then, so a failed save loses none. A new tracker counts every row as changed.

    A scan only reads, so it may be interrupted anywhere. And a fingerprint comes from the very copy
    that is written, so it is right even if another thread was writing to the row.

    A subclass has hooks that report changes, and its `watched` columns are not scanned. Ids are
    local to the shard. Hooks may call `mark` from any thread.
    """

    has_hooks = False

    def __init__(self, rows: int, watched: Iterable[str] = ()) -> None:
        self._rows, self._watched = rows, frozenset(watched)
        self._prints: Values | None = None
        self._layout: object = None  # Of the columns that `_prints` are for.
        self._names: list[str] = []
        self._unsent: list[tuple[Selection, Ids]] = []
        self._found: Found | None = None
        self._expected: list[int] = []
        self._marked: Selection = range(0)
        self._taken: Selection = range(rows)
        self._lock = threading.RLock()  # For `_marked`.
        self._closers: list[Callable[[], None]] = []
        self.never_saved = True
        self.deleted: Ids = np.empty(0, np.int64)
        """The rows of a keyed table that had gone by the last `take`."""

    def on_close(self, remove_hook: Callable[[], None]) -> None:
        self._closers.append(remove_hook)

    def mark(self, ids: Selection | None = None) -> None:
        """Counts those rows as changed, by default all."""
        with self._lock:
            self._marked = union(self._marked, range(self._rows) if ids is None else ids)

    def start(self, scan: Scan, columns: Columns) -> None:
        """Adds this shard's work to the scan. `columns` are all that it has in memory."""
        self._found, self._unsent = None, []
        scanned = self._prepare(columns)
        if self._prints is not None and len(self._taken) < self._rows:
            expected = () if self.has_hooks else self._expected
            self._found = scan.compare(scanned, self._prints, expected)

    def take(self) -> tuple[Selection, list[dict[str, Array]] | None]:
        """The rows not known to be saved, and their columns in batches if the scan has them."""
        found, self._found = self._found, None
        with self._lock:
            others = self._taken = union(self._taken, self._marked)
            self._marked = range(0)
        if found is None:
            return others, None
        self._taken, self._expected = union(others, found.ids), found.counts
        return self._taken, None if len(others) or self.has_hooks else found.gathered(self._names)

    def note(self, ids: Selection, copies: Mapping[str, Array]) -> None:
        """Takes the fingerprints of taken rows. Several threads may call it at once."""
        if self._prints is None:
            return
        now = fingerprints([copies[name] for name in self._names])
        if isinstance(self._prints, Tensor):
            self._unsent.append((ids, now))
        else:
            assign(self._prints, slice(ids.start, ids.stop) if isinstance(ids, range) else ids, now)

    def send_notes(self) -> None:
        """For a background thread, after the last `note`. Brings them to the shard's device."""
        notes, self._unsent = self._unsent, []
        if notes and isinstance(self._prints, Tensor):
            upload_beside_training(self._prints, notes)

    def note_all(self, scan: Scan, columns: Columns) -> None:
        """Has the scan take every row's fingerprint from the live columns."""
        self._taken = range(self._rows)
        scanned = self._prepare(columns)
        if self._prints is not None:
            scan.fingerprint(scanned, self._prints)

    def mark_saved(self) -> None:
        """Says that the rows taken last are durable. Calling it again changes nothing."""
        self._taken, self.never_saved = range(0), False

    def forget(self) -> None:
        """Gives up the fingerprints. Call it before rows are noted that were not taken."""
        if self._prints is not None:
            self._layout = self._prints = None

    def forget_keys(self, ids: Ids) -> None:
        """Says that the store no longer has those rows, so that no save records their deletion."""

    def close(self) -> None:
        while self._closers:
            self._closers[-1]()
            self._closers.pop()

    def _prepare(self, columns: Columns) -> list[Values]:
        """Returns those to scan. If their names, types or device changed, so has every row."""
        names = sorted(columns.keys() - self._watched if self._watched else columns)
        scanned = [columns[name] for name in names]
        layout = device_of(scanned), names, [(each.dtype, each.shape) for each in scanned]
        if layout != self._layout:
            self._taken, self.never_saved = range(self._rows), True
            self._layout = self._prints = None
            try:
                self._prints = empty_prints(scanned) if scanned else None
            except torch.OutOfMemoryError:
                raise UnsupportedError(
                    f"The device has no room for the fingerprints of {self._rows:,} rows, at 8 "
                    'bytes each. For fused tables, track="marks" needs only one.'
                ) from None
            self._names, self._layout = names, layout
        return scanned
