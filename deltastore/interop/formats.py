"""Exports a version to, and starts a store from, each of the four formats."""

import difflib
import importlib
import posixpath
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from deltastore.errors import ConflictError, InvalidInputError
from deltastore.interop.destination import destination
from deltastore.storage.folder import Folder
from deltastore.store.arguments import to_integer
from deltastore.store.format.records import Kind, LayerRef
from deltastore.store.progress import Progress
from deltastore.store.read.history import IDENTITY
from deltastore.store.read.snapshot import Snapshot
from deltastore.store.version import Version
from deltastore.store.write.committer import Committer

FORMATS = ("zarr", "safetensors", "torch", "dcp")
_SUFFIXES = {
    **{name: name for name in FORMATS},
    **dict.fromkeys(["pt", "pth", "bin", "ckpt"], "torch"),
}


def format_by_name(name: str) -> str:
    suffix = posixpath.splitext(name.rstrip("/"))[1][1:].lower()
    if suffix not in _SUFFIXES and (meant := difflib.get_close_matches(suffix, _SUFFIXES, 1, 0.8)):
        raise InvalidInputError(f"Did you mean .{meant[0]}? To keep .{suffix}, pass --format.")
    return _SUFFIXES.get(suffix, "zarr")


def export_version(
    snapshot: Snapshot,
    store: Folder,
    out: Folder,
    form: str,
    force: bool,
    progress: Progress | None,
) -> None:
    with destination(out, store, force) as (folder, name):
        _module(form).export(snapshot, folder, name, progress)


def import_checkpoint(
    source: Folder,
    store: Folder,
    form: str | None,
    *,
    step: int | None,
    tables: Sequence[str],
    allow_pickle: bool,
    progress: Progress | None,
) -> Version:
    from deltastore.interop import importing, zarr_format

    folder, name = source.split()
    form = form or _detect(folder, name)
    if source.holds(store):
        raise InvalidInputError(f"{store} lies inside {source}. Put the store elsewhere.")
    if form == "zarr" and (own := zarr_format.open_own_export(folder, name)) is not None:
        step = own.step if step is None else step
        return _commit(
            store, own.kind, step, own.extra, lambda path: own.copy(store, path, progress)
        )
    with _module(form).read(folder, name, allow_pickle) as foreign:
        if step is None:
            step = foreign.step if type(foreign.step) is int else 0
        return _commit(
            store,
            "checkpoints",
            step,
            None,
            lambda path: importing.write_foreign(foreign, tables, store, path, progress),
        )


def _commit(
    store: Folder, kind: Kind, step: int, extra: Any, write: Callable[[str], LayerRef]
) -> Version:
    committer, step = Committer(store, kind), to_integer(step, "step")
    committer.sync()
    if committer.parent is not None:
        raise ConflictError(f"{store} already has versions. Import into a new store.")
    path = committer.begin()
    try:
        return committer.commit(write(path), full=True, step=step, extra=extra).version()
    except BaseException:
        committer.abandon(path)
        raise


def _detect(folder: Folder, name: str) -> str:
    contents = folder.names(name)
    if not contents:
        raise InvalidInputError(f"There is nothing at {folder}/{name}. Check the path.")
    if IDENTITY in contents:
        raise InvalidInputError(f"{name} is already a store. Copy its folder instead.")
    if contents == [name]:
        with folder.open(name, "rb") as file:
            return "safetensors" if file.read(9)[8:] == b"{" else "torch"
    for marker, form in ((".metadata", "dcp"), ("zarr.json", "zarr"), (".zgroup", "zarr")):
        if marker in contents:
            return form
    raise InvalidInputError(f"{name} is a folder, but neither DCP's nor Zarr's. Name the file.")


def _module(form: str) -> ModuleType:
    """Imported on demand, because two of them need torch."""
    return importlib.import_module(f"deltastore.interop.{form}_format")
