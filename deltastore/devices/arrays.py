"""Between torch's tensors and NumPy's arrays, which share their memory on the CPU."""

import functools

import numpy as np
import torch
from torch import Tensor

from deltastore.storage import Array, numpy_dtype, stored_name

Values = Array | Tensor
"""Live memory, as `reachable` gives it: an array on the CPU, and a tensor on a device."""


def reachable(tensor: Tensor) -> Values:
    return to_numpy(tensor) if tensor.is_cpu else tensor.detach()


def dtype_name(values: Values) -> str:
    return _name_of(values.dtype)


@functools.cache  # NumPy takes microseconds to name a dtype.
def _name_of(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def to_numpy(values: Values) -> Array:
    """Copies only what is on a device."""
    if isinstance(values, np.ndarray):
        return values
    name = dtype_name(values)
    if stored_name(name) != name:
        return to_numpy(values.detach().view(getattr(torch, stored_name(name)))).view(
            numpy_dtype(name)
        )
    return (values if values.is_cpu else values.cpu()).numpy(force=True)


def to_torch(array: Array) -> Tensor:
    name, array = dtype_name(array), array if array.flags.writeable else array.copy()
    return torch.from_numpy(array.view(stored_name(name))).view(getattr(torch, name))
