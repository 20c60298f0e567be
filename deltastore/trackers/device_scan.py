"""Fingerprints of rows on a device. `kernels/fingerprints.py` defines them.

On CUDA a Triton kernel computes them. The plain torch version here serves all other devices, and is
what the tests hold both kernels to. Neither makes the host wait.
"""

import functools
import logging
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from deltastore.devices import upload
from deltastore.kernels import MULTIPLIERS, fingerprint_keys

log = logging.getLogger("deltastore")

Kernel = Callable[[Sequence[Tensor], Tensor, Tensor | None], None]
"""Takes columns, `prints` and `flags`. With flags, it sets those of the rows that differ from their
prints, and clears the others. Without, it writes the prints.
"""

_WORD = (1 << 32) - 1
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


def scan_in_torch(columns: Sequence[Tensor], prints: Tensor, flags: Tensor | None) -> None:
    now = fingerprints_in_torch(columns)
    if flags is None:
        prints.copy_(now)
    else:
        flags.copy_(now != prints)


def fingerprints_in_torch(columns: Sequence[Tensor]) -> Tensor:
    rows, device = len(columns[0]), columns[0].device
    totals = torch.zeros(2, rows, dtype=torch.int64, device=device)
    for position, column in enumerate(columns):
        width = column[:1].nbytes
        padded = torch.zeros(rows, width + -width % 8, dtype=torch.uint8, device=device)
        flat = column.new_empty(column.numel())
        flat.view(column.shape).copy_(column)
        padded[:, :width] = flat.view(torch.uint8).view(rows, width)
        words = padded.view(torch.int32).to(torch.int64)
        for half, keys in enumerate(device_keys(position, width, device)):
            keyed = (words + keys[: words.shape[1]]) & _WORD
            totals[half] += (keyed[:, 0::2] * keyed[:, 1::2]).sum(1)
    low, high = (total * multiplier for total, multiplier in zip(totals, MULTIPLIERS, strict=True))
    prints: Tensor = (low >> 32) & _WORD | high & ~_WORD
    return prints


@functools.lru_cache(maxsize=256)
def device_keys(position: int, width: int, device: torch.device) -> Tensor:
    """For each half, an int32 for each word of the column, and some to spare."""
    by_half = fingerprint_keys(position, width).transpose(1, 0, 2).reshape(2, -1)
    with torch.inference_mode(False):
        return upload(by_half.astype(np.int32), device)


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
