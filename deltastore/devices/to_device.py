"""Copies from the host to a device."""

from collections.abc import Iterator

import torch
from torch import Tensor

from deltastore.devices import runtime
from deltastore.storage import Ids

PIECE_BYTES = 16 << 20
"""Rows that pass through a device's memory do so at most this many bytes at a time."""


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


def pieces(rows: Tensor) -> Iterator[slice]:
    step = max(1, PIECE_BYTES * len(rows) // max(1, rows.nbytes))
    return (slice(start, start + step) for start in range(0, len(rows), step))


def pinned_like(tensor: Tensor) -> Tensor:
    memory = runtime.pinned_bytes(max(tensor.nbytes, tensor.itemsize))
    return memory.view(tensor.dtype)[: tensor.numel()].view(tensor.shape)
