"""Exports a version to each format, and starts a store from one."""

import contextlib
import difflib
import importlib
import logging
import operator
import posixpath
import time
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any, cast

import numpy as np

from deltastore.errors import InvalidInputError
from deltastore.interop.destination import destination
from deltastore.interop.foreign import Foreign
from deltastore.interop.sources import find_files
from deltastore.storage import RETRY_DELAYS, BrokenUploadError, Encoding, Folder
from deltastore.store import Progress, Version, to_integer
from deltastore.store.format import IDENTITIES
from deltastore.store.read import Snapshot, changed_rows, raw_ids_in
from deltastore.store.write import Committer, Draft, Transaction, commit_copy

log = logging.getLogger("deltastore")

IMPORT_FORMATS = ("zarr", "safetensors", "torch", "dcp")
EXPORT_FORMATS = (*IMPORT_FORMATS, "parquet")
_SUFFIXES = {
    **{name: name for name in EXPORT_FORMATS},
    **dict.fromkeys(["pt", "pth", "bin", "ckpt"], "torch"),
    "distcp": "dcp",
    "pq": "parquet",
    "sft": "safetensors",
}


def format_by_name(name: str) -> str:
    # By an old habit, a file of torch's may end in .pth.tar.
    suffix = posixpath.splitext(name.rstrip("/").lower().removesuffix(".tar"))[1][1:]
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
    _export(out, store, force, lambda *at: _module(form).export(snapshot, *at, progress))


def export_changes(old: Snapshot, new: Snapshot, store: Folder, out: Folder, force: bool) -> None:
    _export(out, store, force, partial(_module("parquet").export_changes, old, new))


def export_ids(
    old: Snapshot,
    new: Snapshot,
    table: str,
    top: Sequence[tuple[int, float]] | None,
    store: Folder,
    out: Folder,
    force: bool,
) -> None:
    """Those of `top`, or else all that differ. A ZCH table's slots come with their raw ids."""
    changed = (np.concatenate([rows.ids, rows.deleted]) for rows in changed_rows(old, new, table))
    slots = new.tables[table].slots if table in new.tables else None

    def write(folder: Folder, name: str) -> None:
        with folder.open(name, "wb") as file:
            file.write(b"id,raw_id\n" if slots else b"id\n")
            for ids in batches:
                lines = map(str, ids.tolist())
                if slots is not None:
                    raw_ids, used = raw_ids_in(
                        new.read(table, new.present(table, ids), [IDENTITIES]), slots
                    )
                    lines = map("{},{}".format, new.present(table, ids)[used], raw_ids[used])
                file.write("".join(f"{line}\n" for line in lines).encode())

    batches = list(changed) if top is None else [np.array(sorted(key for key, _ in top), np.int64)]
    _export(out, store, force, write)


def _export(out: Folder, store: Folder, force: bool, write: Callable[[Folder, str], None]) -> None:
    for delay in (*RETRY_DELAYS, None):
        try:
            with destination(out, store, force) as (folder, name):
                return write(folder, name)
        except BrokenUploadError as error:
            if delay is None:
                raise
            log.warning("Starting again after this: %s", error)
            time.sleep(delay)


def read_state_dict(snapshot: Snapshot) -> dict[str, Any]:
    """The model's whole `state_dict`, as torch tensors."""
    return cast(dict[str, Any], _module("torch").state_dict(snapshot))


def import_checkpoint(
    source: Folder,
    store: Folder,
    form: str | None,
    *,
    step: int | None,
    key: str | None,
    tables: Sequence[str],
    allow_pickle: bool,
    progress: Progress | None,
) -> Version:
    from deltastore.interop import importing, zarr_format

    files = find_files(source)
    folder, name, form = files.folder, files.names[0], form or files.detect_format()
    if source.holds(store):
        raise InvalidInputError(f"{store} lies inside {source}. Put the store elsewhere.")
    own = zarr_format.open_own_export(folder, name) if form == "zarr" else None
    if own is not None:
        kind, snapshot = own
        step = to_integer(snapshot.record.step if step is None else step, "step")
        committer = Committer.of_new_store(store, kind)
        return commit_copy(snapshot, committer, progress, step=step).version()
    with contextlib.ExitStack() as stack:
        readers = (_module(form).read(folder, each, allow_pickle) for each in files.names)
        foreign = files.merge([stack.enter_context(reader) for reader in readers])
        step = to_integer(_step_of(foreign) if step is None else step, "step")
        committer = Committer.of_new_store(store, "checkpoints")
        model = importing.ImportedModel.of(foreign, key, tables)
        path = committer.next_layer_path()
        draft = Draft.of_full_layer(path, committer.format, Encoding(), model.schemas)
        with Transaction(store, draft) as transaction:
            model.write(transaction.writer, progress)
            return transaction.commit(committer, step=step, extra=None).version()


def _step_of(foreign: Foreign) -> int:
    if foreign.contents is not None:
        return foreign.contents.step
    try:
        return operator.index(foreign.step)
    except TypeError:
        return 0


def _module(form: str) -> ModuleType:
    """Imported on demand, because some need torch."""
    return importlib.import_module(f"deltastore.interop.{form}_format")
