"""Fingerprints of rows on a device. `kernels/fingerprints.py` defines them.

Triton computes them on CUDA, and plain torch elsewhere. Neither makes the host wait.
"""

import functools
import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from deltastore.trackers.torch_scan import scan_in_torch

log = logging.getLogger("deltastore")

Kernel = Callable[[Sequence[Tensor], Tensor, Tensor | None], None]
"""Takes columns, `prints` and `flags`. With flags, it sets those of the rows that differ from their
prints, and clears the others. Without, it writes the prints.
"""

_PIECE_BYTES = 16 << 20  # The torch version takes about eight times as much memory.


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
