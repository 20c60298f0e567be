"""A Lightning checkpoint whose weights and optimizer state lie in a version of a store."""

import io
import os
import posixpath
import tempfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, TypeVar

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import TorchCheckpointIO
from torch import Tensor

from deltastore.errors import NotFoundError, UnsupportedError, noting
from deltastore.interop import read_state_dict, state_dict_keys
from deltastore.storage import Folder, Url
from deltastore.store.read import History, Snapshot

M = TypeVar("M", bound=LightningModule)

POINTER = "deltastore"
"""The key of the checkpoint's entry that names the version. Its own keys are stored.

    store           The store's path, from the folder of the checkpoint.
    version, id     The version's number, and the id of its record.
    optimizers      Whether the version's optimizer state belongs to the checkpoint.
    keys            All keys of the `state_dict`, in order.
    values          Those values that are not the version's, because a hook has replaced them.
    metadata        The `state_dict`'s `_metadata`.
"""


class NeedsDeltaCheckpoint(Mapping[str, Any]):
    """Takes the place of a pointer's `state_dict`, so that no other loader takes that for empty.

    Pointers hold this class's module and name, so neither may change.
    """

    def _refuse(self) -> NoReturn:
        raise UnsupportedError(
            "This checkpoint only points to its weights. Give the Trainer a DeltaCheckpoint, or "
            "use deltastore.lightning.load_from_checkpoint(YourModule, path)."
        )

    def __getitem__(self, key: str) -> Any:
        self._refuse()

    def __iter__(self) -> Iterator[str]:
        self._refuse()

    def __len__(self) -> int:
        self._refuse()


torch.serialization.add_safe_globals([NeedsDeltaCheckpoint])


def write_pointer(
    checkpoint: Mapping[str, Any], live: Mapping[str, Any], path: str, store: str, version: int
) -> None:
    """Atomic and durable. `live` is the `state_dict` that was saved as that version."""
    snapshot, state = _open(store, version), checkpoint["state_dict"]
    stored = state_dict_keys(snapshot)
    own = {
        key: value
        for key, value in state.items()
        if _stored_key(key) not in stored or not _is_same(value, live.get(key))
    }
    pointer = {**checkpoint, "state_dict": NeedsDeltaCheckpoint()}
    if "optimizer_states" in pointer:
        pointer["optimizer_states"] = []
    pointer[POINTER] = {
        "store": posixpath.relpath(store, posixpath.dirname(path)),
        "version": version,
        "id": snapshot.record.id,
        "optimizers": bool(checkpoint.get("optimizer_states")),
        "keys": list(state),
        "values": own,
        "metadata": getattr(state, "_metadata", None),
    }
    buffer = io.BytesIO()
    torch.save(pointer, buffer)
    folder, name = Folder(path).split()
    folder.replace(name, buffer.getvalue())
    folder.sync([name])


def follow_pointer(checkpoint: dict[str, Any], path: Url) -> tuple[str, int]:
    """Puts the weights back into a checkpoint. Returns the store and the version that had them."""
    pointer = checkpoint.pop(POINTER)
    store = _beside(path, pointer["store"])
    hint = f"{Folder(path)} points to version {pointer['version']} of {Folder(store)}."
    with noting(f"{hint} Keep the two together, and tag a version to keep it."):
        snapshot = _open(store, pointer["version"])
        if snapshot.record.id != pointer["id"]:
            raise NotFoundError("The version of that number is another run's.")
    stored, own = read_state_dict(snapshot), pointer["values"]
    state: Any = OrderedDict(
        (key, own[key] if key in own else stored[_stored_key(key)]) for key in pointer["keys"]
    )
    if pointer["metadata"] is not None:
        state._metadata = pointer["metadata"]
    checkpoint["state_dict"] = state
    return store, pointer["version"]


def load_from_checkpoint(cls: type[M], path: Url, **options: Any) -> M:
    """`cls.load_from_checkpoint(path, **options)`, for a pointer as for any other checkpoint."""
    reading = {key: options[key] for key in options.keys() & {"weights_only"}}
    checkpoint = TorchCheckpointIO().load_checkpoint(os.fspath(path), **reading)
    if POINTER not in checkpoint:
        return cls.load_from_checkpoint(os.fspath(path), **options)
    follow_pointer(checkpoint, path)
    with tempfile.TemporaryFile() as file:
        torch.save(checkpoint, file)
        del checkpoint
        file.seek(0)
        return cls.load_from_checkpoint(file, **options)


def _open(store: str, version: int) -> Snapshot:
    history = History.open(Folder(store))
    return Snapshot.open(history, history.resolve(version))


def _beside(path: Url, relative: str) -> str:
    local = Folder(path).local_path
    protocol, separator, rest = (os.path.realpath(local) if local else str(path)).rpartition("://")
    return protocol + separator + posixpath.normpath(f"{posixpath.dirname(rest)}/{relative}")


def _stored_key(key: str) -> str:
    return key.replace("_orig_mod.", "")  # A store has no trace of `torch.compile`.


def _is_same(value: Any, live: Any) -> bool:
    if not (isinstance(value, Tensor) and isinstance(live, Tensor)):
        return False
    views = [(each.data_ptr(), each.dtype, each.shape, each.stride()) for each in (value, live)]
    return views[0] == views[1]
