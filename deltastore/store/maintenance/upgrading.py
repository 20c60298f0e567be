"""Moves a store to the newest format."""

from msgspec.structs import replace

from deltastore.store.format import FORMAT, IDENTITY, with_checksum
from deltastore.store.read import History


def upgrade_store(history: History) -> bool:
    """One atomic write. A format only adds to the one before, so the layers stay as they are."""
    history.check_identity()
    if history.identity.format == FORMAT:
        return False
    upgraded = replace(history.identity, format=FORMAT)
    history.folder.replace(IDENTITY, with_checksum(upgraded))
    history.folder.sync([IDENTITY])  # Before any layer of the new format can be committed.
    history.identity = upgraded
    return True
