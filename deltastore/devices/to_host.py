"""Copies from a device to the host, many of them for one wait."""

import contextlib

import torch
from torch import Tensor

from deltastore.devices import runtime
from deltastore.devices.to_device import pieces, pinned_like, upload
from deltastore.storage import Ids


class Download:
    """Queues copies on the current stream. Their results must not be read before `wait`."""

    def __init__(self) -> None:
        self._devices: set[torch.device] = set()
        self._events: list[torch.Event] = []

    def add(self, tensor: Tensor) -> Tensor:
        """Returns where the values will be. That is the tensor itself, if it is on the CPU."""
        if tensor.is_cpu:
            return tensor
        self._devices.add(tensor.device)
        return pinned_like(tensor).copy_(tensor, non_blocking=True)

    def add_rows(self, tensor: Tensor, ids: Ids | range, out: Tensor) -> None:
        """Takes a bounded amount of the device's memory, however many rows there are."""
        self._devices.add(tensor.device)
        for piece in pieces(out):
            out[piece].copy_(_rows(tensor, ids[piece]), non_blocking=True)

    def end(self) -> None:
        """Ends the copies so far. Only needed if `wait` is called from another stream."""
        self._events += map(runtime.record_event, self._devices)
        self._devices = set()

    def is_done(self) -> bool:
        self.end()
        return all(event.query() for event in self._events)

    def wait(self) -> None:
        if not self.is_done():
            for event in self._events:
                event.synchronize()


class HeldDownload(Download):
    """Copies rows within the device first, which is many times faster than to the host.

    After `wait` the tensors may change again, and after `deliver` the rows are on the host. It
    takes at most half of a device's free memory. What does not fit goes to the host before `wait`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._held: dict[torch.device, list[tuple[Tensor, Tensor]]] = {}
        self._room: dict[torch.device, int] = {}

    def add_rows(self, tensor: Tensor, ids: Ids | range, out: Tensor) -> None:
        device = tensor.device
        if device not in self._room:
            self._room[device] = runtime.free_bytes(device) // 2
        self._devices.add(device)
        if out.nbytes <= self._room[device]:
            with contextlib.suppress(torch.OutOfMemoryError):
                rows = _rows(tensor, ids)
                if isinstance(ids, range):
                    rows = rows.clone(memory_format=torch.contiguous_format)
                self._held.setdefault(device, []).append((rows, out))
                self._room[device] -= out.nbytes
                return
        super().add_rows(tensor, ids, out)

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


def _rows(tensor: Tensor, ids: Ids | range) -> Tensor:
    if isinstance(ids, range):
        return tensor[ids.start : ids.stop]
    return tensor.index_select(0, upload(ids, tensor.device))
