"""Gives an export its final name only once it is whole."""

import contextlib
import os
import uuid
from collections.abc import Iterator

from deltastore.errors import ConflictError, DeltaStoreError
from deltastore.storage import Folder, temporary_name
from deltastore.store.format import IDENTITY

PARQUET_MARKER = "_deltastore.json"  # Readers of a folder of Parquet skip names like this.


@contextlib.contextmanager
def destination(out: Folder, store: Folder, force: bool) -> Iterator[tuple[Folder, str]]:
    """Yields the folder above `out` and a free name in it, to write a file or a folder under."""
    parent, name = out.split()
    if out.holds(store) or store.holds(out):
        raise ConflictError(f"{out} and the store {store} overlap. Export to another place.")
    _is_taken(out, force)
    temporary, old = temporary_name(), f"{name}.old-{uuid.uuid4().hex[:8]}"
    replacing = False
    try:
        yield parent, temporary
        if _is_taken(out, force):
            parent.move(name, old)
            replacing = True
        else:
            parent.remove(name)  # An empty folder, if anything.
        parent.move(temporary, name)
    except BaseException:
        with contextlib.suppress(DeltaStoreError):
            parent.remove(temporary)
            if replacing:
                parent.move(old, name)
        raise
    if replacing:
        parent.remove(old)


def _is_taken(out: Folder, force: bool) -> bool:
    """Raises unless what is there may be replaced: with `force`, a file or an earlier export."""
    (parent, name), path = out.split(), out.local_path
    plain = path and not os.path.islink(path) and (os.path.isfile(path) or os.path.isdir(path))
    if path and os.path.lexists(path) and not plain:
        raise ConflictError(f"{out} is a link or a special file. Name a plain path.")
    names = parent.names(name, may_be_file=True)
    objects = parent.sizes(name) if names else {}
    if not (names if path else objects):  # Some S3 servers list folders that hold nothing.
        return False
    if any(each.endswith(f"/{IDENTITY}") for each in objects):
        raise ConflictError(f"{out} holds a store, and not even --force replaces one.")
    if name not in objects and not {"zarr.json", ".metadata", PARQUET_MARKER} & set(names):
        raise ConflictError(f"{out} is a folder that holds no export. Name a path inside it.")
    if not force:
        raise ConflictError(f"{out} already exists. Choose another name, or pass --force.")
    return True
