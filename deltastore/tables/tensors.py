"""Between torch tensors, sharded or not, and what a store holds."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deltastore.errors import MismatchError, UnsupportedError
from deltastore.storage import dtypes
from deltastore.storage.dtypes import Array, is_float
from deltastore.store.format import tagged_json as tree
from deltastore.store.format.tagged_json import Encoded, Tagged
from deltastore.store.read.dense import TENSOR, DenseState, encode_pieces
from deltastore.tables.classes import is_a

Action = Callable[[], object]
"""A write to a model that has been checked and fetched, and waits to be carried out."""


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def to_numpy(tensor: Tensor) -> Array:
    """Shares memory with a CPU tensor."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    name = dtype_name(tensor)
    if (stored := dtypes.stored_name(name)) == name:
        return tensor.numpy()
    return tensor.view(getattr(torch, stored)).numpy().view(dtypes.numpy_dtype(name))


def to_torch(array: Array) -> Tensor:
    """Shares memory with the array."""
    name, array = array.dtype.name, array if array.flags.writeable else array.copy()
    return torch.from_numpy(array.view(dtypes.stored_name(name))).view(getattr(torch, name))


def is_sharded(value: Any) -> bool:
    return is_a(value, "ShardedTensor", "DTensor")


def is_dense_tensor(value: Any) -> bool:
    return is_sharded(value) or (isinstance(value, Tensor) and value.layout == torch.strided)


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
    if dtype_name(tensor) not in dtypes.NAMES:
        raise UnsupportedError(f"{name} has dtype {tensor.dtype}, which cannot be stored.")
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise UnsupportedError(f"The memory of {name} is stashed away. Bring it back first.")


def encode_value(value: Any, where: str) -> Encoded:
    """The result shares memory with the value's CPU tensors."""

    def convert(value: Any) -> Any:
        if isinstance(value, torch.Size):
            return Tagged("size", list(value))
        if isinstance(value, torch.dtype | torch.device):
            return Tagged(type(value).__name__, str(value))
        if not isinstance(value, Tensor) or is_sharded(value):
            return value
        if value.is_sparse:
            parts = [value._indices(), value._values(), value.shape, value.is_coalesced()]
            return Tagged("sparse", parts)
        if value.layout != torch.strided:
            return value
        check_readable(value, f"A tensor in {where}")
        return Tagged(TENSOR, to_numpy(value))

    return tree.encode(value, where, convert)


def encode_tensor(value: Any, where: str) -> Encoded:
    """Like `encode_value`, but takes a sharded tensor too. Only its first replica has pieces."""
    if not is_sharded(value):
        return encode_value(value, where)
    pieces = [(offsets, to_numpy(piece)) for offsets, piece in local_pieces(value, where)]
    if is_a(value, "DTensor"):
        position = zip(value.placements, value.device_mesh.get_coordinate() or (), strict=False)
        if type(value._local_tensor) is Tensor and any(
            p.is_replicate() and at for p, at in position
        ):
            pieces = []
    return encode_pieces(dtype_name(value), value.size(), pieces)


def revive(tag: str, value: Any) -> Any:
    if tag == TENSOR:
        return to_torch(np.array(value))
    match tag:
        case "sparse":
            return torch.sparse_coo_tensor(*value[:3], is_coalesced=value[3], check_invariants=True)
        case "size":
            return torch.Size(value)
        case "device":
            return torch.device(value)
        case "dtype" if isinstance(dtype := vars(torch)[value.removeprefix("torch.")], torch.dtype):
            return dtype
    return Tagged(tag, value)


def plan_copy(dense: DenseState, key: str, live: Any, name: str, *, cast: bool = False) -> Action:
    """Checks and fetches a stored tensor, to be written over this rank's pieces of `live`."""
    stored, own = dense.tensor_type(key), (dtype_name(live), tuple(live.size()))
    floats = stored is not None and stored[1] == own[1] and is_float(stored[0]) and is_float(own[0])
    if stored != own and not (cast and floats):
        was = f"{stored[0]}{list(stored[1])}" if stored else "no tensor"
        raise MismatchError(
            f"{name} is {own[0]}{list(own[1])} in the model, but {was} in the store. "
            "Build the model as it was saved."
        )
    pieces = [(piece, dense.region(key, at, piece.shape)) for at, piece in local_pieces(live, name)]
    return lambda: [piece.copy_(to_torch(values)) for piece, values in pieces]
