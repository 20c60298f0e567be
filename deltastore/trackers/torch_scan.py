"""The scan in plain torch, for devices with no kernel. The tests hold both kernels to it."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from deltastore.devices import upload
from deltastore.kernels import MULTIPLIERS, fingerprint_keys

_WORD = (1 << 32) - 1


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
