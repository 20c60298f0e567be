"""Work on the CPU while training stands still, on the threads that training would have."""

import contextlib
from collections import deque
from collections.abc import Callable, Sequence

import torch

from deltastore.storage import thread_pool

Task = tuple[int, Callable[[], object]]
"""How many bytes it handles, and a function that spends its time outside the GIL."""

_WORTH_A_THREAD = 256 << 10  # Smaller tasks would only take turns with the GIL.


def run_on_cores(tasks: Sequence[Task]) -> None:
    """The caller is one of the threads. The largest tasks go first."""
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
