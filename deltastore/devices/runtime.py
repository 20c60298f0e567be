"""All that deltastore asks of a device's runtime, and of the CPU's cores.

Tests without a GPU replace the functions for devices.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from deltastore.storage import thread_pool

Task = tuple[int, Callable[[], object]]
"""How many bytes it handles, and a function that spends its time outside the GIL."""

_WORTH_A_THREAD = 256 << 10  # Smaller tasks would only take turns with the GIL.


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
    """Does not count torch's cached blocks, which the next training step will want again.

    A device that does not say, such as MPS, counts as full.
    """
    ask = getattr(torch.get_device_module(device), "mem_get_info", None)
    return int(ask(device)[0]) if ask else 0


def run_on_cores(tasks: Sequence[Task]) -> None:
    """Uses the threads that training would have, the caller's among them. Large tasks go first."""
    by_size = sorted(tasks, key=lambda task: -task[0])
    large = deque(run for size, run in by_size if size >= _WORTH_A_THREAD)
    small = [run for size, run in by_size if size < _WORTH_A_THREAD]

    def work() -> None:
        while large:
            run = None
            with contextlib.suppress(IndexError):  # Another thread has taken the last.
                run = large.popleft()
            if run is not None:
                run()

    count = min(torch.get_num_threads(), len(large)) - 1
    with thread_pool(threads=max(1, count)) as pool:
        try:
            helpers = [pool.submit(work) for _ in range(count)]
            for run in small:
                run()
            work()
        finally:
            large.clear()
        for helper in helpers:
            helper.result()
