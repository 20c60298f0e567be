"""Copies from the host to a device."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from deltastore.devices import runtime
from deltastore.devices.arrays import Values
from deltastore.storage import Array, Ids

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


def upload_beside_training(tensor: Tensor, batches: Iterable[tuple[Ids | range, Array]]) -> None:
    """Like `upload_rows`, for a background thread and a tensor that training does not use."""
    with runtime.on_side_stream(tensor.device):
        for ids, rows in batches:
            upload_rows(tensor, ids, torch.from_numpy(rows))
        runtime.record_event(tensor.device).synchronize()


def pieces(rows: Values, size: int | None = None) -> Iterator[slice]:
    step = max(1, (size or PIECE_BYTES) * len(rows) // max(1, rows.nbytes))
    return (slice(start, start + step) for start in range(0, len(rows), step))


def pinned_like(tensor: Tensor) -> Tensor:
    memory = runtime.pinned_bytes(max(tensor.nbytes, tensor.itemsize))
    return memory.view(tensor.dtype)[: tensor.numel()].view(tensor.shape)
