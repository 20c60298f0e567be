"""One pass over everything that a save has to look at, on the CPU's threads and on the devices.

`kernels/fingerprints.py` defines the fingerprints. Triton computes them on CUDA, and plain torch on
other devices.
"""

import functools
import hashlib
import logging
import threading
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from deltastore.devices import Download, Task, Values, run_on_cores, to_numpy, to_torch, upload
from deltastore.kernels import changed_rows, fingerprints, flagged
from deltastore.storage import Array, Ids
from deltastore.trackers.torch_scan import scan_in_torch

Allocate = Callable[[Sequence[Array], int], list[Array] | None]
"""Returns room for so many rows like those of the columns, or None if there is none."""

_PIECE_BYTES = 16 << 20  # On a device, the torch version takes about eight times as much memory.
_MOST_PIECE_ROWS = 1 << 20
_NONE: Ids = np.empty(0, np.int64)

log = logging.getLogger("deltastore")

Kernel = Callable[[Sequence[Tensor], Tensor, Tensor | None], None]
"""Takes columns, `prints` and `flags`. With flags, it sets those of the rows that differ from their
prints, and clears the others. Without, it writes the prints.
"""


class _Scratch(threading.local):
    """Each thread's room for the ids of one piece. Only the pages that get some take memory."""

    def __init__(self) -> None:
        self.ids = np.empty(_MOST_PIECE_ROWS, np.int64)


class _Piece:
    """Rows of one shard for one thread. `find` sets their `ids`, and fills `out` with them."""

    __slots__ = ("columns", "ids", "known", "out", "start")

    def __init__(
        self, columns: Sequence[Array], known: Ids | None, start: int, out: list[Array] | None
    ) -> None:
        """Without `known` fingerprints, the one column has flags."""
        self.columns, self.known, self.start, self.out = columns, known, start, out
        self.ids = _NONE

    def find(self, scratch: _Scratch) -> None:
        if self.known is None:
            ids = flagged(self.columns[0], scratch.ids)
        else:
            ids = changed_rows(self.columns, self.known, scratch.ids, self.out or ())
        self.ids, self.columns = ids + self.start, ()


class Found(list[_Piece]):
    """The rows that a scan has found, in pieces. They are filled in by `Scan.run`."""

    @property
    def ids(self) -> Ids:
        return self[0].ids if len(self) == 1 else np.concatenate([piece.ids for piece in self])

    @property
    def counts(self) -> list[int]:
        return [len(piece.ids) for piece in self]

    def gathered(self, names: Sequence[str]) -> list[dict[str, Array]] | None:
        """The rows' columns, in batches, if the scan has copied all of them."""
        batches = []
        for piece in self:
            count = len(piece.ids)
            if count and (piece.out is None or count > len(piece.out[0])):
                return None
            if count:
                batches.append({n: c[:count] for n, c in zip(names, piece.out or (), strict=True)})
        return batches


class Scan:
    """Collects work, and does all of it in `run`. The host waits for each device twice.

    With `allocate`, a changed row on the CPU is copied while it is still in the cache.
    """

    def __init__(self, allocate: Allocate | None = None) -> None:
        self._allocate, self._scratch = allocate, _Scratch()
        self._on_cpu: list[Task] = []
        self._on_devices: dict[torch.device, list[tuple[int, Callable[..., object], _Piece]]] = {}

    def fingerprint(self, columns: Sequence[Values], prints: Values) -> None:
        """Writes the columns' fingerprints into `prints`."""
        if isinstance(prints, Tensor):
            return scan_on_device(_as_tensors(columns), prints, None)
        for rows, size in _pieces(columns):
            self._on_cpu.append((size, partial(_fingerprint, columns, rows, prints)))

    def compare(
        self, columns: Sequence[Values], prints: Values, expected: Sequence[int] = ()
    ) -> Found:
        """Finds the rows whose fingerprints are not those. It changes neither.

        `expected` are the `counts` that were found last time, to make room by.
        """
        device = device_of(columns)
        if device is not None:
            known = prints if isinstance(prints, Tensor) else upload(prints, device)
            compare = partial(scan_on_device, _as_tensors(columns), known)
            return self._add_on_device(device, len(prints), compare)
        found, known_here = Found(), to_numpy(prints)
        for at, (rows, size) in enumerate(_pieces(columns)):
            some, out = [to_numpy(column[rows]) for column in columns], None
            if self._allocate is not None and at < len(expected):
                out = self._allocate(some, min(expected[at] * 5 // 4 + 8, len(some[0])))
            found.append(_Piece(some, known_here[rows], rows.start, out))
            self._on_cpu.append((size, partial(found[-1].find, self._scratch)))
        return found

    def search(self, flags: Tensor) -> Found:
        """Finds the flags that are set. Another thread may set more meanwhile."""
        if not flags.is_cpu:
            return self._add_on_device(flags.device, len(flags), lambda out: out.copy_(flags))
        found, array = Found(), flags.numpy()
        for rows, size in _pieces([array]):
            found.append(_Piece([array[rows]], None, rows.start, None))
            self._on_cpu.append((size, partial(found[-1].find, self._scratch)))
        return found

    def run(self) -> None:
        download, started = Download(), []
        for device, jobs in self._on_devices.items():
            edges = np.cumsum([0, *(rows for rows, _, _ in jobs)]).tolist()
            flags = torch.empty(edges[-1], dtype=torch.bool, device=device)
            for start, (rows, set_flags, _) in zip(edges, jobs, strict=False):
                set_flags(flags[start : start + rows])
            started.append((jobs, edges, flags))
        run_on_cores(self._on_cpu)
        results = [download.add(torch.nonzero(flags).view(-1)) for _, _, flags in started]
        download.wait()
        for (jobs, edges, _), result in zip(started, results, strict=True):
            shares = np.split(result.numpy(), result.numpy().searchsorted(edges[1:-1]))
            for start, (_, _, piece), ids in zip(edges, jobs, shares, strict=False):
                piece.ids = ids - start

    def _add_on_device(
        self, device: torch.device, rows: int, set_flags: Callable[[Tensor], object]
    ) -> Found:
        piece = _Piece((), None, 0, None)
        self._on_devices.setdefault(device, []).append((rows, set_flags, piece))
        return Found([piece])


def device_of(columns: Sequence[Values]) -> torch.device | None:
    """Where the columns are scanned. None is the CPU."""
    for column in columns:
        if type(column) is not np.ndarray:
            return torch.device(column.device)
    return None


def empty_prints(columns: Sequence[Values]) -> Values:
    rows, device = len(columns[0]), device_of(columns)
    if device is None:
        return np.empty(rows, np.int64)
    with torch.inference_mode(False):
        return torch.empty(rows, dtype=torch.int64, device=device)


def digest_of_rows(columns: Sequence[Values]) -> bytes:
    """One value for all of the rows. It waits for their device."""
    scan, prints = Scan(), empty_prints(columns)
    scan.fingerprint(columns, prints)
    scan.run()
    values = to_numpy(prints)
    body = len(values) // 128 * 128  # SHA-256 is slow, so it gets fingerprints of fingerprints.
    fewer = fingerprints([values[:body].reshape(-1, 128)])
    return hashlib.sha256(fewer.tobytes() + values[body:].tobytes()).digest()


def _pieces(columns: Sequence[Values]) -> list[tuple[slice, int]]:
    """Ranges of rows for one thread each, with their bytes."""
    rows, size = len(columns[0]), sum([column.nbytes for column in columns])
    if size <= _PIECE_BYTES and rows <= _MOST_PIECE_ROWS:
        return [(slice(0, rows), size)]
    step = min(max(1, _PIECE_BYTES * rows // size), _MOST_PIECE_ROWS)
    starts = range(0, rows, step)
    return [(slice(at, at + step), size * min(step, rows - at) // rows) for at in starts]


def _fingerprint(columns: Sequence[Values], rows: slice, prints: Ids) -> None:
    fingerprints([to_numpy(column[rows]) for column in columns], prints[rows])


def _as_tensors(columns: Sequence[Values]) -> list[Tensor]:
    return [each if isinstance(each, Tensor) else to_torch(each) for each in columns]


def scan_on_device(columns: Sequence[Tensor], prints: Tensor, flags: Tensor | None) -> None:
    """A `Kernel`, for columns on any devices and with any strides."""
    device = prints.device
    kernel = _kernel_for(device)
    in_place = all(each.device == device and each[:1].is_contiguous() for each in columns)
    if in_place and kernel is not scan_in_torch:
        return kernel(columns, prints, flags)
    step = max(1, _PIECE_BYTES // sum(column[:1].nbytes for column in columns))
    for start in range(0, len(prints), step):
        rows = slice(start, start + step)
        copies = [column[rows].to(device).contiguous() for column in columns]
        kernel(copies, prints[rows], None if flags is None else flags[rows])


@functools.cache
def _kernel_for(device: torch.device) -> Kernel:
    """Triton comes with torch's CUDA builds, but it needs a C compiler and a folder to cache in."""
    if device.type != "cuda":
        return scan_in_torch
    try:
        from deltastore.trackers.triton_scan import scan_in_triton

        sample = torch.zeros(1, dtype=torch.int64, device=device)
        scan_in_triton([sample], torch.empty_like(sample), None)
    except Exception as error:
        log.warning("Triton does not run here, so scans on %s are slower: %s", device, error)
        return scan_in_torch
    return scan_in_triton
