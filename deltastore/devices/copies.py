"""Copies rows between the host and a device, many of them for one wait."""

import contextlib
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from deltastore.devices import runtime
from deltastore.devices.arrays import Values, to_torch
from deltastore.devices.runtime import Task, run_on_cores
from deltastore.kernels import gather
from deltastore.storage import Array, Ids

PIECE_BYTES = 16 << 20
"""Rows that pass through a device's memory do so at most this many bytes at a time."""

_CPU_PIECE_BYTES = 4 << 20


def upload(ids: Ids, device: torch.device) -> Tensor:
    """It does not make the host wait. On the CPU, the result shares the array's memory."""
    tensor = torch.from_numpy(ids)
    if device.type == "cpu":
        return tensor
    return pinned_like(tensor).copy_(tensor).to(device, non_blocking=True)


def upload_rows(tensor: Tensor, ids: Ids | range, rows: Tensor) -> None:
    """Writes `rows` over those rows of a device's tensor."""
    for piece in pieces(rows):
        some = ids[piece]
        if isinstance(some, range):
            tensor[some.start : some.stop].copy_(rows[piece])
        else:
            tensor.index_copy_(0, upload(some, tensor.device), rows[piece].to(tensor.device))


def upload_beside_training(tensor: Tensor, batches: Iterable[tuple[Ids | range, Array]]) -> None:
    """Like `upload_rows`, for a background thread and a tensor that training does not use."""
    with runtime.on_side_stream(tensor.device):
        for ids, rows in batches:
            upload_rows(tensor, ids, torch.from_numpy(rows))
        runtime.record_event(tensor.device).synchronize()


def pieces(rows: Values, size: int | None = None) -> Iterator[slice]:
    step = max(1, (size or PIECE_BYTES) * len(rows) // max(1, rows.nbytes))
    return (slice(start, start + step) for start in range(0, len(rows), step))


def pinned_like(tensor: Tensor) -> Tensor:
    memory = runtime.pinned_bytes(max(tensor.nbytes, tensor.itemsize))
    return memory.view(tensor.dtype)[: tensor.numel()].view(tensor.shape)


class Download:
    """Queues copies on the current stream. Their results must not be read before `wait`."""

    def __init__(self) -> None:
        self._devices: set[torch.device] = set()
        self._events: list[torch.Event] = []
        self._on_cpu: list[Task] = []

    def add(self, tensor: Tensor) -> Tensor:
        """Returns where the values will be. That is the tensor itself, if it is on the CPU."""
        if tensor.is_cpu:
            return tensor
        self._devices.add(tensor.device)
        return pinned_like(tensor).copy_(tensor, non_blocking=True)

    def add_rows(self, values: Values, ids: Ids | range, out: Array) -> None:
        """Takes a bounded amount of a device's memory, however many rows there are."""
        if isinstance(values, Tensor):
            self._devices.add(values.device)
            self._add_from_device(values, ids, to_torch(out))
        else:
            for piece in pieces(out, _CPU_PIECE_BYTES):
                copy = partial(_copy_on_cpu, values, ids[piece], out[piece])
                self._on_cpu.append((out[piece].nbytes, copy))

    def end(self) -> None:
        """Ends the copies so far. Only needed if `wait` is called from another stream."""
        self._events += map(runtime.record_event, self._devices)
        self._devices = set()

    def is_done(self) -> bool:
        self.end()
        return all(event.query() for event in self._events)

    def wait(self) -> None:
        tasks, self._on_cpu = self._on_cpu, []
        try:
            run_on_cores(tasks)
        finally:
            if not self.is_done():
                for event in self._events:
                    event.synchronize()

    def _add_from_device(self, tensor: Tensor, ids: Ids | range, out: Tensor) -> None:
        for piece in pieces(out):
            out[piece].copy_(_rows(tensor, ids[piece]), non_blocking=True)


class HeldDownload(Download):
    """Copies rows within the device first, which is many times faster than to the host.

    After `wait` the tensors may change again, and after `deliver` the rows are on the host. It
    takes at most half of a device's free memory. What does not fit goes to the host before `wait`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._held: dict[torch.device, list[tuple[Tensor, Tensor]]] = {}
        self._room: dict[torch.device, int] = {}

    def deliver(self) -> None:
        """For a background thread. Training's kernels run beside these copies."""
        while self._held:
            device, held = self._held.popitem()
            with runtime.on_side_stream(device):
                try:
                    for rows, out in held:
                        out.copy_(rows, non_blocking=True)
                finally:  # Nothing may be freed while it is being copied.
                    runtime.record_event(device).synchronize()

    def _add_from_device(self, tensor: Tensor, ids: Ids | range, out: Tensor) -> None:
        device = tensor.device
        if device not in self._room:
            self._room[device] = runtime.free_bytes(device) // 2
        if out.nbytes <= self._room[device]:
            with contextlib.suppress(torch.OutOfMemoryError):
                rows = _rows(tensor, ids)
                if isinstance(ids, range):
                    rows = rows.clone(memory_format=torch.contiguous_format)
                self._held.setdefault(device, []).append((rows, out))
                self._room[device] -= out.nbytes
                return
        super()._add_from_device(tensor, ids, out)


def _copy_on_cpu(values: Array, ids: Ids | range, out: Array) -> None:
    if isinstance(ids, range):
        np.copyto(out, values[ids.start : ids.stop])
    else:
        gather(values, ids, out)


def _rows(tensor: Tensor, ids: Ids | range) -> Tensor:
    if isinstance(ids, range):
        return tensor[ids.start : ids.stop]
    return tensor.index_select(0, upload(ids, tensor.device))
