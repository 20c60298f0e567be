"""Eight bytes per row that change when any of the row's bits do."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_WORDS_AT_ONCE = {"cpu": 1 << 18}  # Small enough to stay in cache.


def fingerprints(columns: Sequence[Tensor]) -> Tensor:
    """A sum of each row's 16-bit words times random keys, modulo 2**64.

    Two different rows collide with a chance of 2**-49 at worst. The keys are the same everywhere,
    so that ranks can compare replicas.
    """
    rows, device = len(columns[0]), columns[0].device
    prints = torch.zeros(rows, dtype=torch.int64, device=device)
    for position, column in enumerate(columns if rows else ()):
        word = torch.int16 if column.element_size() > 1 else torch.uint8
        width = column[0].numel() * column.element_size() // word.itemsize
        keys = _keys(position, width).to(column.device)
        step = max(1, _WORDS_AT_ONCE.get(column.device.type, 1 << 24) // width)
        for start in range(0, rows, step):
            piece = column[start : start + step].reshape(-1).contiguous()
            words = piece.view(word).view(-1, width).to(torch.int64)
            prints[start : start + step] += words.mul_(keys).sum(1).to(device)
    return prints


@functools.cache
def _keys(position: int, width: int) -> Tensor:
    keys = np.random.default_rng(position).integers(1 << 64, size=width, dtype=np.uint64)
    return torch.from_numpy(keys.view(np.int64))
