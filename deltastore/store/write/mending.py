"""A long-running process remembers documents that never change, and can write them again."""

import logging
from typing import Any

from deltastore.errors import DamagedStoreError, UnsupportedError
from deltastore.storage import Folder
from deltastore.store.format import (
    HEAD,
    IDENTITY,
    MAX_RECORD_BYTES,
    VERSIONS,
    Compacted,
    Identity,
    LayerRef,
    Record,
    Tags,
    number_of_layer,
    numbered,
    with_checksum,
)
from deltastore.store.read import History

log = logging.getLogger("deltastore")

_MOST_REMEMBERED = 4096


class MendingHistory(History):
    """Mends each document that it has once seen sound, when it finds that altered."""

    def __init__(self, folder: Folder, identity: Identity) -> None:
        super().__init__(folder, identity)
        self.seen: dict[str, Record | Compacted | Tags] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return History, (self.folder, self.identity)  # A worker only reads.

    def document(self, path: str, kind: Any) -> Any:
        try:
            found = super().document(path, kind)
        except DamagedStoreError as error:
            if path not in self.seen:
                raise
            self._write_again(error, self.seen[path])
            return self.seen[path]
        if isinstance(found, Record | Compacted | Tags):
            self.remember(path, found)
        return found

    def remember(self, path: str, document: Record | Compacted | Tags) -> None:
        if len(self.seen) >= _MOST_REMEMBERED:
            self.seen = dict(list(self.seen.items())[_MOST_REMEMBERED // 2 :])
        self.seen[path] = document

    def reread(self, record: Record, *, mend_if_missing: bool) -> Record:
        """What the store now has under the number of a record that it once had."""
        path = numbered(VERSIONS, record.number)
        self.remember(path, record)
        try:
            return self.find_record(record.number) or self._required_record(record.number)
        except DamagedStoreError as error:
            if not mend_if_missing:
                raise
            self._write_again(error, record)
            return record

    def check_documents_of(self, ref: LayerRef) -> None:
        """Reads again what points to a layer, whatever is in the cache."""
        if ref.merge:
            self.merged(ref.merge, None)
        else:
            record = self.reread(self.record(number_of_layer(ref.name)), mend_if_missing=True)
            if record.layer != ref:
                self.compacted(record)

    def check_identity(self) -> None:
        try:
            super().check_identity()
        except (DamagedStoreError, UnsupportedError) as error:
            stored, head = (
                self.folder.get(each, MAX_RECORD_BYTES) or b"" for each in (IDENTITY, HEAD)
            )
            # An altered digit may look like a later format, but that would have another checksum.
            altered = stored.endswith(with_checksum(self.identity)[-64:])
            if self.identity.id.encode() not in head or not (
                altered or isinstance(error, DamagedStoreError)
            ):
                raise
            self._write_again(self.folder.damaged(IDENTITY, "is damaged"), self.identity)

    def _write_again(
        self, error: DamagedStoreError, document: Record | Compacted | Tags | Identity
    ) -> None:
        self.folder.replace(error.path, with_checksum(document))
        self.folder.sync([error.path])
        log.warning(
            "%s in %s %s. It has been written again.", error.path, self.folder, error.reason
        )
