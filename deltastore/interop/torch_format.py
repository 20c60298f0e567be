"""One file of `torch.save`, which needs the whole `state_dict` in memory to write."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from deltastore.devices import dtype_name, to_numpy, to_torch
from deltastore.errors import InvalidInputError, StorageError, UnsupportedError
from deltastore.interop.foreign import EXTRA_STATE, STEP_KEYS, Contents, Foreign, Path, Source
from deltastore.interop.state_dict import model_sources, other_values, with_progress
from deltastore.interop.unpickling import Inert, load
from deltastore.storage import DTYPE_NAMES, Folder
from deltastore.store import Progress
from deltastore.store.format import MODEL, Encoded
from deltastore.store.read import Snapshot
from deltastore.tables import check_readable, encode_value, is_sharded, revive

_OURS = "@deltastore"  # A key of `_metadata`, where `load_state_dict` looks up modules by name.


def state_dict(snapshot: Snapshot, progress: Progress | None = None) -> dict[str, Any]:
    dense = snapshot.dense(prefetch=MODEL)
    streams = with_progress(model_sources(snapshot, dense), progress)
    state = {key: to_torch(stream.whole()) for key, stream in streams.items()}
    return state | {key: dense.value(MODEL + key, revive) for key in other_values(dense, streams)}


def export(snapshot: Snapshot, folder: Folder, path: str, progress: Progress | None) -> None:
    state: Any = OrderedDict(state_dict(snapshot, progress))
    state._metadata = {_OURS: {"contents": str(Contents.of(snapshot))}}
    with folder.open(path, "wb") as file:
        try:
            torch.save(state, file)
        except RuntimeError:  # torch hides the filesystem's own error.
            raise StorageError(f"Cannot write to {folder}. Check that it has room.") from None


@contextlib.contextmanager
def read(folder: Folder, path: str, allow_pickle: bool) -> Iterator[Foreign]:
    with folder.open(path, "rb") as file:
        mapped = folder.local_path is not None and file.read(2) == b"PK"
        file.seek(0)
        state = load(f"{folder.local_path}/{path}" if mapped else file, path, allow_pickle, mapped)
    if isinstance(state, torch.nn.Module):
        state = state.state_dict()
    if not isinstance(state, Mapping):
        raise InvalidInputError(f"{path} holds a {type(state).__name__}, and not a state_dict.")
    if {"deltastore", "pytorch-lightning_version"} <= state.keys():
        raise InvalidInputError(
            f"{path} only points to a version of the store beside it. Use `deltastore copy "
            "--version` on that."
        )
    tensors, values, ignored = {}, {}, []
    for key, value in _leaves(state, ()):
        name = ".".join(key)
        if is_sharded(value):
            raise UnsupportedError(f"{name} is one rank's shard. Import a DCP checkpoint.")
        is_tensor = isinstance(value, torch.Tensor)
        if is_tensor and value.layout == torch.strided and dtype_name(value) in DTYPE_NAMES:
            check_readable(value, name)
            tensors[key] = Source.of(to_numpy(value))
        elif is_tensor or name.endswith(EXTRA_STATE) or _is_parameter_as_array(key, value):
            values[key] = partial(encode, value, name)
        else:
            ignored.append(key)
    step = next((state[key] for key in STEP_KEYS if key in state), None)
    contents = getattr(state, "_metadata", {}).get(_OURS, {}).get("contents")
    yield Foreign(tensors, values, ignored, step, Contents.parse(contents))


def encode(value: Any, name: str) -> Encoded:
    if isinstance(value, torch.Tensor) and value.is_quantized:
        raise UnsupportedError(f"{name} is quantized. Import the model from before it was.")
    if isinstance(value, Inert | np.ndarray) and not name.endswith(EXTRA_STATE):
        raise UnsupportedError(f"{name} is no torch tensor. Convert it, and save the file again.")
    captured = encode_value(value, name)
    return Encoded(captured.node, [np.asarray(array) for array in captured.arrays])


def _is_parameter_as_array(key: Path, value: Any) -> bool:
    return isinstance(value, Inert | np.ndarray) and key[-1].endswith(("weight", "bias"))


def _leaves(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    items: Any = None
    if isinstance(value, torch.nn.Module):
        items = value.state_dict().items()
    elif isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, list | tuple) and any(map(_may_hold_tensors, value)):
        items = enumerate(value)
    if items is None or (path and path[-1].endswith(EXTRA_STATE)):
        yield path, value
        return
    for key, item in items:
        yield from _leaves(item, (*path, str(key)))


def _may_hold_tensors(value: Any) -> bool:
    """As in a list of `state_dict`s, or a quantized layer's packed parameters."""
    return isinstance(value, Mapping) or (isinstance(value, torch.Tensor) and value.ndim > 1)
