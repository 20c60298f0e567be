"""A Lightning checkpoint whose weights and optimizer state lie in a version of a store."""

import io
import logging
import os
import posixpath
import tempfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeVar, cast

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import TorchCheckpointIO
from torch.utils._pytree import TreeSpec, tree_flatten

from deltastore.errors import UnsupportedError
from deltastore.interop import read_state_dict
from deltastore.loading import load
from deltastore.model import LiveModel
from deltastore.storage import Folder, Url
from deltastore.store.format import weight_key
from deltastore.store.read import History, Snapshot
from deltastore.tables import is_dense_tensor, keyed_tables_in
from deltastore.training import follow, open_version, wait_for_all_pointers

log = logging.getLogger("deltastore")

M = TypeVar("M", bound=LightningModule)

POINTER = "deltastore"
"""The key of the checkpoint's entry that names the version. Its own keys are stored.

    store           The store's path, from the folder of the checkpoint.
    version, id     The version's number, and the id of its record.
    optimizers      Whether the version's optimizer state belongs to the checkpoint.
    groups          By an optimizer's position, its `param_groups`, if a hook has changed them.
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


class Unhooked:
    """What a version will hold, to tell it from what hooks have put into the checkpoint."""

    def __init__(self, weights: dict[str, Any]) -> None:
        self.weights = weights
        self._optimizers: dict[int, dict[str, tuple[list[Any], TreeSpec]]] = {}

    def note(self, optimizer: object, state: dict[str, Any]) -> dict[str, Any]:
        self._optimizers[id(optimizer)] = {key: tree_flatten(each) for key, each in state.items()}
        return state

    def changed_in(self, states: Sequence[Any]) -> list[set[str]] | None:
        """For each optimizer, the keys of its `state_dict` that differ. None if the list does."""
        if not states or len(states) != len(self._optimizers):
            return None
        return [
            {key for key, flat in noted.items() if not _is_same_tree(state.get(key), *flat)}
            for state, noted in zip(states, self._optimizers.values(), strict=True)
        ]


def draft_pointer(
    checkpoint: Mapping[str, Any], module: LightningModule, unhooked: Unhooked, *, in_place: bool
) -> bytes:
    """All but the version, as it is now. What a hook has changed lies in the pointer itself."""
    state, live = checkpoint["state_dict"], unhooked.weights
    if in_place and (list(state) != list(live) or any(state[k] is not live[k] for k in live)):
        raise UnsupportedError("A hook has changed the state_dict of a sharded model's checkpoint.")
    own = {}
    if not in_place:
        model = LiveModel(module)
        stored = {*model.dense, *map(weight_key, model.tables)}
        own = {
            key: value
            for key, value in state.items()
            if _stored_key(key) not in stored or not _is_same_tensor(value, live.get(key))
        }
    pointer = {**checkpoint, "state_dict": NeedsDeltaCheckpoint()}
    optimizers = checkpoint.get("optimizer_states") or []
    changed = unhooked.changed_in(optimizers)
    has_optimizers = changed is not None and all(keys <= {"param_groups"} for keys in changed)
    if has_optimizers:
        pointer["optimizer_states"] = []
    pointer[POINTER] = {
        "optimizers": has_optimizers,
        "groups": {
            at: optimizers[at]["param_groups"]
            for at, keys in enumerate(changed or ())
            if has_optimizers and keys
        },
        "keys": list(state),
        "values": own,
        "metadata": getattr(state, "_metadata", None),
    }
    torch.save(pointer, buffer := io.BytesIO())
    return buffer.getvalue()


def write_pointer(draft: bytes, path: str, store: str, version: int) -> None:
    """Atomic and durable."""
    pointer = torch.load(io.BytesIO(draft), "cpu", weights_only=False)
    pointer[POINTER] |= {
        "store": posixpath.relpath(store, posixpath.dirname(path)),
        "version": version,
        "id": open_version(store, version).record.id,
    }
    torch.save(pointer, buffer := io.BytesIO())
    folder, name = Folder(path).split()
    folder.replace(name, buffer.getvalue())
    folder.sync([name])


def version_of(checkpoint: Mapping[str, Any], path: Url) -> tuple[str, Snapshot]:
    """With its store."""
    pointer = checkpoint[POINTER]
    store = _beside(path, pointer["store"])
    snapshot = follow(path, store, pointer["version"], pointer["id"])
    own = set(map(_stored_key, pointer["values"]))
    copies = [name for name in snapshot.tables if weight_key(name) in own]
    copies += ["optimizer_states"] * bool(checkpoint.get("optimizer_states"))
    if copies and (
        snapshot.record.number != pointer["version"]
        or History.open(Folder(store)).erasures() != snapshot.record.erasures
    ):
        log.warning(
            "%s has its own copy of %s, from a hook or a callback. The reverts and erasures "
            "since have not reached that.",
            *(Folder(path), copies),
        )
    return store, snapshot


def state_dict_of(pointer: Mapping[str, Any], snapshot: Snapshot) -> dict[str, Any]:
    stored, own = read_state_dict(snapshot), pointer["values"]
    state: Any = OrderedDict()
    for key in pointer["keys"]:
        if key not in own and _stored_key(key) not in stored:
            raise UnsupportedError(f"{key!r} loads only through a Trainer, into a sharded model.")
        state[key] = own[key] if key in own else stored[_stored_key(key)]
    if pointer["metadata"] is not None:
        state._metadata = pointer["metadata"]
    return cast(dict[str, Any], state)


def load_from_checkpoint(cls: type[M], path: Url, **options: Any) -> M:
    """`cls.load_from_checkpoint(path, **options)`, for a pointer as for any other checkpoint."""
    wait_for_all_pointers()
    reading = {key: options[key] for key in options.keys() & {"weights_only"}}
    checkpoint = TorchCheckpointIO().load_checkpoint(os.fspath(path), **reading)
    if POINTER not in checkpoint:
        return cls.load_from_checkpoint(os.fspath(path), **options)
    store, snapshot = version_of(checkpoint, path)
    checkpoint["state_dict"] = state_dict_of(checkpoint.pop(POINTER), snapshot)
    with tempfile.TemporaryFile() as file:
        torch.save(checkpoint, file)
        del checkpoint
        file.seek(0)
        module = cls.load_from_checkpoint(file, **options)
    if keyed := keyed_tables_in(module):  # No `state_dict` has their rows.
        load(module, store, version=snapshot.record.number, tables=list(keyed))
    return module


def _beside(path: Url, relative: str) -> str:
    local = Folder(path).local_path
    protocol, separator, rest = (os.path.realpath(local) if local else str(path)).rpartition("://")
    return protocol + separator + posixpath.normpath(f"{posixpath.dirname(rest)}/{relative}")


def _stored_key(key: str) -> str:
    """A store has no trace of `torch.compile`."""
    return key.replace("_orig_mod.", "")


def _is_same_tree(value: Any, leaves: Sequence[Any], shape: TreeSpec) -> bool:
    own, own_shape = tree_flatten(value)
    return own_shape == shape and all(
        one is other or _is_same_tensor(one, other) for one, other in zip(own, leaves, strict=True)
    )


def _is_same_tensor(value: Any, live: Any) -> bool:
    """A hook may have made a copy, as on the CPU. Only then are the bits read."""
    if not (is_dense_tensor(value) and is_dense_tensor(live)):
        return False
    if (value.dtype, value.shape) != (live.dtype, live.shape):
        return False
    if (value.data_ptr(), value.stride()) == (live.data_ptr(), live.stride()):
        return True
    bits = (each.detach().cpu().contiguous().view(-1).view(torch.uint8) for each in (value, live))
    return torch.equal(*bits)
