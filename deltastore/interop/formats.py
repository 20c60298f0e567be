"""Exports a version to, and starts a store from, each of the four formats."""

import difflib
import importlib
import posixpath
from collections.abc import Sequence
from types import ModuleType

from deltastore.errors import InvalidInputError
from deltastore.interop.destination import destination
from deltastore.storage import Encoding, Folder
from deltastore.store import Progress, Version, to_integer
from deltastore.store.format import IDENTITY
from deltastore.store.read import Snapshot
from deltastore.store.write import Committer, Draft, Transaction, commit_copy

FORMATS = ("zarr", "safetensors", "torch", "dcp")
_SUFFIXES = {
    **{name: name for name in FORMATS},
    **dict.fromkeys(["pt", "pth", "bin", "ckpt"], "torch"),
}


def format_by_name(name: str) -> str:
    suffix = posixpath.splitext(name.rstrip("/"))[1][1:].lower()
    meant = difflib.get_close_matches(suffix, _SUFFIXES, n=1, cutoff=0.8)
    if meant and suffix not in _SUFFIXES:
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
    own = zarr_format.open_own_export(folder, name) if form == "zarr" else None
    if own is not None:
        kind, snapshot = own
        step = to_integer(snapshot.record.step if step is None else step, "step")
        committer = Committer.of_new_store(store, kind)
        return commit_copy(snapshot, committer, progress, step=step).version()
    with _module(form).read(folder, name, allow_pickle) as foreign:
        if step is None:
            step = foreign.step if type(foreign.step) is int else 0
        step, committer = to_integer(step, "step"), Committer.of_new_store(store, "checkpoints")
        model = importing.ImportedModel.of(foreign, tables)
        path = committer.next_layer_path()
        draft = Draft.of_full_layer(path, committer.format, Encoding(), model.schemas)
        with Transaction(store, draft) as transaction:
            model.write(transaction.writer, progress)
            return transaction.commit(committer, step=step, extra=None).version()


def _detect(folder: Folder, name: str) -> str:
    contents = folder.names(name)
    if not contents:
        raise InvalidInputError(f"There is nothing at {folder}/{name}. Check the path.")
    if IDENTITY in contents:
        raise InvalidInputError(f"{name} is already a store. Use `deltastore copy`.")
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
