"""A `checkpoint-N` folder whose weights and optimizer state lie in a version of a store."""

import os
import shutil
from pathlib import Path

import msgspec

from deltastore.errors import InvalidInputError
from deltastore.storage import Folder
from deltastore.store import Version
from deltastore.training import drop_versions, follow, open_version, wait_for_all_pointers

# The Trainer pushes nothing to the Hub whose name starts with an underscore.
STORE, STAGING = "_deltastore", "_deltastore-staging"
POINTER = "deltastore-pointer.json"
_STORED = shutil.ignore_patterns(
    "model*.safetensors*", "pytorch_model*", "adapter_model.*", "optimizer.pt", "scheduler.pt"
)


class Pointer(msgspec.Struct):
    """`store` is a path from the folder. `id` is that of the version's record."""

    store: str
    version: int
    id: str
    optimizer: bool


def publish(staged: Path, version: Version, *, has_optimizer: bool) -> None:
    """Makes a folder in the staging area a checkpoint of the run, atomically and durably."""
    run = staged.parents[1]
    _take_over_files(run / staged.name, staged)
    record = open_version(str(run / STORE), version.number).record
    pointer = Pointer(f"../{STORE}", version.number, record.id, has_optimizer)
    (staged / POINTER).write_bytes(msgspec.json.encode(pointer))
    for path in filter(Path.is_file, staged.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
    Folder(staged).sync([POINTER])
    if (run / staged.name).exists():
        (run / staged.name).rename(staged.with_name("replaced"))
    staged.rename(run / staged.name)
    Folder(run).sync([staged.name])
    shutil.rmtree(staged.parent)


def read_pointer(folder: str) -> Pointer | None:
    """With the whole path of its store. It is None for an ordinary checkpoint."""
    wait_for_all_pointers()
    if not Path(folder, POINTER).exists():
        return None
    pointer = _parse(Path(folder, POINTER))
    pointer.store = os.path.normpath(Path(folder).resolve() / pointer.store)
    pointer.version = follow(folder, pointer.store, pointer.version, pointer.id).record.number
    return pointer


def drop_unused_versions(run: Path) -> None:
    if (run / STORE).exists():
        used = {_parse(path).version for path in run.glob(f"*/{POINTER}")}
        Folder(run).sync([STORE])  # Or a power cut could bring a folder back without its version.
        drop_versions(str(run / STORE), lambda version: version.number not in used)


def _take_over_files(old: Path, staged: Path) -> None:
    """Callbacks may have written to the folder. The weights of an ordinary checkpoint must go."""

    def copy_if_new(source: str, target: str) -> None:
        if not os.path.exists(target):
            shutil.copy2(source, target)

    if old.exists():
        shutil.copytree(old, staged, ignore=_STORED, copy_function=copy_if_new, dirs_exist_ok=True)


def _parse(path: Path) -> Pointer:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Pointer)
    except msgspec.DecodeError as error:
        raise InvalidInputError(f"{path} is damaged ({error}). Remove its folder.") from None
