"""Eight bytes per row that change when any of the row's bits do."""

import functools
import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from deltastore.storage import thread_pool

_BYTES_AT_ONCE = 16 << 20


def row_fingerprints(columns: Sequence[Tensor]) -> Tensor:
    """A sum of each row's 32-bit words times random 64-bit keys, modulo 2**64.

    Two different rows collide with a chance of 2**-64 if some word differs in its lowest bit. Each
    higher bit doubles that, up to 2**-33 if nothing but signs differ. Wider words would let two
    flipped signs cancel. The keys are the same everywhere, so that ranks can compare replicas.
    """
    rows, device = len(columns[0]), columns[0].device
    prints = torch.zeros(rows, dtype=torch.int64, device=device)
    row_bytes = sum(column[:1].nbytes for column in columns)
    step = max(1, _BYTES_AT_ONCE // max(1, row_bytes))

    def fill(start: int) -> None:
        for position, column in enumerate(columns):
            words = _words(column[start : start + step])
            keys = _keys(position, words.shape[1])
            if words.is_cpu and prints.is_cpu:  # Four times as fast as torch, which makes copies.
                sums = np.einsum("ij,j->i", words.numpy(), keys.numpy())
                prints.numpy()[start : start + step] += sums
            else:
                products = words.to(torch.int64).mul_(keys.to(words.device, non_blocking=True))
                prints[start : start + step] += products.sum(1).to(device)

    starts = range(0, rows, step)
    if len(starts) > 1 and all(column.is_cpu for column in columns):
        with thread_pool(local=True) as pool:
            list(pool.map(fill, starts))
    else:
        for start in starts:
            fill(start)
    return prints


def digest(prints: Tensor) -> bytes:
    """One value for all the fingerprints of a shard."""
    return hashlib.sha256(prints.cpu().numpy().data).digest()


def digest_of_rows(columns: Sequence[Tensor]) -> bytes:
    return digest(row_fingerprints(columns))


def _words(rows: Tensor) -> Tensor:
    """The rows' bits as integers, of 32 bits wherever their size and their place allow it."""
    raw = rows.reshape(-1).contiguous().view(torch.uint8).view(len(rows), -1)
    if raw.shape[1] % 4:
        return raw.view(torch.int16) if raw.shape[1] % 2 == 0 and rows.itemsize > 1 else raw
    return (raw.clone() if raw.storage_offset() % 4 else raw).view(torch.int32)


@functools.cache
def _keys(position: int, width: int) -> Tensor:
    keys = np.random.default_rng(position).integers(1 << 64, size=width, dtype=np.uint64)
    return torch.from_numpy(keys.view(np.int64))
