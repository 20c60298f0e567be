"""Gives an export its final name only once it is whole."""

import contextlib
from collections.abc import Iterator

from deltastore.errors import ConflictError, DeltaStoreError
from deltastore.storage.backend import temporary_name
from deltastore.storage.folder import Folder
from deltastore.store.history import IDENTITY


@contextlib.contextmanager
def destination(out: Folder, store: Folder, force: bool) -> Iterator[tuple[Folder, str]]:
    """Yields the folder above `out` and a free name in it, to write a file or a folder under."""
    parent, name = out.split()
    if out.holds(store) or store.holds(out):
        raise ConflictError(f"{out} and the store {store} overlap. Export to another place.")
    contents = parent.sizes(name) if parent.names(name) else {}
    if contents and not force:
        raise ConflictError(f"{out} already exists. Choose another name, or pass --force.")
    if any(path.endswith(f"/{IDENTITY}") for path in contents):
        raise ConflictError(f"{out} holds a store, and not even --force replaces one.")
    temporary, old = temporary_name(), temporary_name()
    try:
        yield parent, temporary
        if parent.names(name) and parent.sizes(name):
            if not force:
                raise ConflictError(f"{out} appeared during the export. Choose another name.")
            parent.move(name, old)
        else:
            parent.remove(name)  # An empty folder.
        parent.move(temporary, name)
    except BaseException:
        with contextlib.suppress(DeltaStoreError):
            parent.remove(temporary)
        raise
    parent.remove(old)
