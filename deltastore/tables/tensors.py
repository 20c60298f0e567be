"""Between torch tensors, sharded or not, and what a store holds."""

import functools
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from deltastore.devices import dtype_name, reachable, to_torch
from deltastore.errors import MismatchError, UnsupportedError
from deltastore.storage import DTYPE_NAMES, Array, is_float
from deltastore.store.format import (
    TENSOR,
    Encoded,
    FutureArray,
    Tagged,
    encode_pieces,
    encode_tagged,
)
from deltastore.store.read import DenseState

_LIBRARIES = ("torch", "torchrec", "fbgemm_gpu")

Action = Callable[[], object]
"""A write to a model that has been checked and fetched, and waits to be carried out."""


def is_a(value: object, *names: str) -> bool:
    """Like `isinstance`, for classes of torch, TorchRec and FBGEMM by name. It imports none."""
    return _is_a(cast(Any, type(value)), names)


@functools.lru_cache(maxsize=4096)
def _is_a(kind: type, names: tuple[str, ...]) -> bool:
    return any(
        base.__name__ in names and base.__module__.partition(".")[0] in _LIBRARIES
        for base in kind.__mro__
    )


def is_sharded(value: Any) -> bool:
    return is_a(value, "ShardedTensor", "DTensor")


def is_dense_tensor(value: Any) -> bool:
    return is_sharded(value) or (isinstance(value, Tensor) and value.layout == torch.strided)


def memory_order(tensor: Tensor) -> list[int] | None:
    """The dimensions from the outermost in memory to the innermost. None if it is contiguous.

    Results of matrix products can depend on it in their last bits, so it is part of the state.
    """
    if is_sharded(tensor) or tensor.is_contiguous():
        return None
    return sorted(range(tensor.ndim), key=tensor.stride, reverse=True)


def local_pieces(tensor: Any, name: str) -> list[tuple[tuple[int, ...], Tensor]]:
    """This rank's live pieces of a tensor, each with its offsets in the whole."""
    if is_a(tensor, "ShardedTensor"):
        return [(tuple(s.metadata.shard_offsets), s.tensor.detach()) for s in tensor.local_shards()]
    if not is_a(tensor, "DTensor"):
        return [((0,) * tensor.ndim, tensor.detach())]
    local = tensor._local_tensor
    if is_a(local, "LocalShardsWrapper"):
        pieces = zip(local.local_offsets(), local.local_shards(), strict=False)  # May have none.
        return [(tuple(offsets), piece.detach()) for offsets, piece in pieces]
    if any(type(place).__name__ not in ("Shard", "Replicate") for place in tensor.placements):
        raise UnsupportedError(
            f"{name} has placements {tensor.placements}. Use Shard or Replicate."
        )
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    _, offsets = compute_local_shape_and_global_offset(
        tensor.shape, tensor.device_mesh, tensor.placements
    )
    return [(tuple(offsets), local.detach())] if local.numel() else []


def check_readable(tensor: Tensor, name: str) -> None:
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        raise UnsupportedError(f"{name} has no values yet. Materialise or shard the model first.")
    if dtype_name(tensor) not in DTYPE_NAMES:
        raise UnsupportedError(f"{name} has dtype {tensor.dtype}, which cannot be stored.")
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise UnsupportedError(f"The memory of {name} is stashed away. Bring it back first.")


def encode_value(value: Any, where: str, other: Callable[[Any], Any] | None = None) -> Encoded:
    """It copies nothing, and does not wait for a device. `other` may convert what is unknown."""
    return encode_tagged(value, where, partial(_convert, where, other))


def _convert(where: str, other: Callable[[Any], Any] | None, value: Any) -> Any:
    if isinstance(value, torch.Size):
        return Tagged("size", list(value))
    if isinstance(value, torch.dtype | torch.device):
        return Tagged(type(value).__name__, str(value))
    if not isinstance(value, Tensor):
        return value if other is None else other(value)
    if is_sharded(value):
        return value
    if value.is_sparse:
        parts = [value._indices(), value._values(), value.shape, value.is_coalesced()]
        return Tagged("sparse", parts)
    if value.layout != torch.strided:
        return value
    check_readable(value, f"A tensor in {where}")
    order = memory_order(value)
    return Tagged(TENSOR, FutureArray(reachable(value)), {"order": order} if order else {})


def encode_tensor(value: Any, where: str) -> Encoded:
    """Like `encode_value`, but takes a sharded tensor too. Only its first replica has pieces."""
    if not is_sharded(value):
        return encode_value(value, where)
    pieces = [(offsets, reachable(piece)) for offsets, piece in local_pieces(value, where)]
    own = [] if _is_later_replica(value) else pieces
    return encode_pieces(dtype_name(value), value.size(), own)


def _is_later_replica(tensor: Any) -> bool:
    if not is_a(tensor, "DTensor") or type(tensor._local_tensor) is not Tensor:
        return False
    coordinates = zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=False)
    return any(placement.is_replicate() and index > 0 for placement, index in coordinates)


def revive(tag: str, value: Any, hints: Mapping[str, Any]) -> Any:
    """Rebuilds the torch values that `encode_value` tagged."""
    if tag == TENSOR:
        order = hints.get("order", range(value.ndim))
        in_memory = value.transpose(order).copy()
        return to_torch(in_memory).permute(np.argsort(order).tolist())
    match tag:
        case "sparse":
            *parts, coalesced = value
            return torch.sparse_coo_tensor(
                *parts, device="cpu", is_coalesced=coalesced, check_invariants=True
            )
        case "size":
            return torch.Size(value)
        case "device":
            return torch.device(value)
        case "dtype":
            dtype = vars(torch)[value.removeprefix("torch.")]
            if isinstance(dtype, torch.dtype):
                return dtype
    return Tagged(tag, value, hints)


def tensor_mismatch(dense: DenseState, key: str, live: Any, *, cast: bool = False) -> str | None:
    """Why a stored tensor does not fit `live`, if it does not. With `cast`, any floats do."""
    stored, dtype, shape = dense.tensor_type(key), dtype_name(live), tuple(live.size())
    if stored is None:
        return f"is {dtype}{list(shape)} in the model, but no tensor in the store"
    stored_dtype, stored_shape = stored
    castable = cast and is_float(stored_dtype) and is_float(dtype)
    if stored_shape == shape and (stored_dtype == dtype or castable):
        return None
    return (
        f"is {dtype}{list(shape)} in the model, but {stored_dtype}{list(stored_shape)} in the store"
    )


def plan_copy(dense: DenseState, key: str, live: Any, name: str, *, cast: bool = False) -> Action:
    """Checks and fetches a stored tensor, to be written over this rank's pieces of `live`."""
    mismatch = tensor_mismatch(dense, key, live, cast=cast)
    if mismatch:
        raise MismatchError(f"{name} {mismatch}. Build the model as it was saved.")
    pieces = [(piece, dense.region(key, at, piece.shape)) for at, piece in local_pieces(live, name)]
    return partial(copy_pieces, pieces)


def copy_pieces(pieces: Iterable[tuple[Tensor, Array]]) -> None:
    for piece, values in pieces:
        piece.copy_(to_torch(values))
