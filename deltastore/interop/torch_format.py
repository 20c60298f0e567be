"""One file of `torch.save`, which needs the whole `state_dict` in memory to write."""

import contextlib
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from deltastore.errors import InvalidInputError, StorageError, UnsupportedError
from deltastore.interop.foreign import Foreign, Path, Source
from deltastore.interop.state_dict import model_streams, other_values, with_progress
from deltastore.storage import DTYPE_NAMES, Folder
from deltastore.store import Progress
from deltastore.store.format import MODEL
from deltastore.store.read import Snapshot
from deltastore.tables import check_readable, dtype_name, is_sharded, revive, to_numpy, to_torch


def export(snapshot: Snapshot, folder: Folder, path: str, progress: Progress | None) -> None:
    dense = snapshot.dense(prefetch=MODEL)
    streams = with_progress(model_streams(snapshot, dense), progress)
    state = {key: to_torch(stream.whole()) for key, stream in streams.items()}
    state |= {key: dense.value(MODEL + key, revive) for key in other_values(dense, streams)}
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
    tensors, ignored = {}, []
    for key, value in _leaves(state, ()):
        if is_sharded(value):
            raise UnsupportedError(f"{'.'.join(key)} is one rank's shard. Import a DCP checkpoint.")
        if (
            isinstance(value, torch.Tensor)
            and value.layout == torch.strided
            and dtype_name(value) in DTYPE_NAMES
        ):
            check_readable(value, ".".join(key))
            tensors[key] = Source.of(to_numpy(value))
        else:
            ignored.append(key)
    yield Foreign(tensors, step=state.get("step"), ignored=ignored)


def load(file: Any, name: str, allow_pickle: bool, mapped: bool = False) -> Any:
    try:
        return torch.load(file, "cpu", weights_only=not allow_pickle, mmap=mapped)
    except pickle.UnpicklingError as error:
        if "GLOBAL" in str(error) and not allow_pickle:
            raise needs_pickle(name) from None
        problem: Exception = error
    except Exception as error:
        problem = error
    reason = f"{type(problem).__name__}: {str(problem).partition('.')[0][:200]}"
    raise InvalidInputError(f"{name} cannot be read as a torch checkpoint ({reason}).")


def needs_pickle(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} holds objects whose loading could run any code. If you trust the file, pass "
        "--allow-pickle."
    )


def _leaves(state: Mapping[Any, Any], above: Path) -> Iterator[tuple[Path, Any]]:
    for key, value in state.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, (*above, str(key)))
        else:
            yield (*above, str(key)), value
