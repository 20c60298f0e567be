"""All that deltastore asks of a device's runtime. Tests without a GPU replace these functions."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor


def wait_for_device(device: torch.device) -> None:
    """Returns once every stream has done what is queued on it."""
    torch.accelerator.synchronize(device)


def record_event(device: torch.device) -> torch.Event:
    """Marks the end of what is queued on the current stream."""
    return torch.accelerator.current_stream(device).record_event()


def queue_behind(stream: torch.Stream, device: torch.device) -> None:
    """Makes the current stream wait for another one. The host does not wait."""
    torch.accelerator.current_stream(device).wait_stream(stream)


@contextlib.contextmanager
def on_side_stream(device: torch.device) -> Iterator[None]:
    # Left to itself, the stream would switch a new thread back to device 0, and take memory there.
    with torch.accelerator.device_index(device.index), torch.Stream(device):
        yield


def pinned_bytes(size: int) -> Tensor:
    """Host memory that a device can copy to and from while the host goes on."""
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


def free_bytes(device: torch.device) -> int:
    """Does not count torch's cached blocks, which the next training step will want again."""
    free, _ = torch.get_device_module(device).mem_get_info(device)
    return int(free)
