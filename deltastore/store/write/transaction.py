"""The one way to write a layer, and to make it a version.

    with Transaction(folder, draft) as transaction:
        transaction.writer.append(...)
        transaction.commit(committer, step=step, extra=extra)

With several ranks, each opens a transaction on the same draft and calls `finish`. The leader
collects their results, and passes them to `commit`.
"""

import contextlib
import hashlib
from collections.abc import Sequence
from typing import Any, Self

import msgspec

from deltastore.errors import ConflictError, DeltaStoreError, UnsupportedError
from deltastore.storage import Folder, group_metadata, run_all
from deltastore.store.format import (
    FULL,
    MAX_MANIFEST_BYTES,
    Compacted,
    LayerRef,
    Manifest,
    Part,
    Record,
    TableEntry,
    covers,
    group_documents,
    numbered,
    with_checksum,
)
from deltastore.store.write.committer import Committer
from deltastore.store.write.draft import Draft
from deltastore.store.write.layer_writer import LayerWriter, Share


class Transaction:
    """A layer in the making. No reader sees any of it before the commit.

    Leaving the `with` block by an exception removes the layer, unless a record may point to it.
    Only the `leader` removes anything: another rank cannot know whether the commit happened.
    """

    def __init__(self, folder: Folder, draft: Draft, *, leader: bool = True) -> None:
        self._folder, self.draft = folder, draft
        self.writer = LayerWriter(folder, draft)
        self._removable = leader

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.writer.close()
        if kind is not None and self._removable:
            with contextlib.suppress(DeltaStoreError):  # What is left, a prune will sweep.
                self._folder.remove(self.draft.path)

    def seal(self, shares: Sequence[Share] | None = None) -> LayerRef:
        """Completes the layer, durably, by writing its manifest.

        `shares` are the results of every rank's `writer.finish()`. With one process, leave it out.
        """
        if shares is None:
            shares = [self.writer.finish()]
        path, manifest = self.draft.path, _build_manifest(self.draft, shares)
        root = group_metadata(msgspec.json.encode(manifest))
        if len(root) > MAX_MANIFEST_BYTES:
            raise UnsupportedError("The layer's index would pass 1 GiB. Raise chunk_bytes.")
        documents = {**group_documents(path, manifest), f"{path}/zarr.json": root}
        run_all(lambda item: self._folder.put(*item), documents.items())
        self._folder.sync(list(documents))
        return LayerRef(
            name=path.rpartition("/")[2],
            sha256=hashlib.sha256(root).hexdigest(),
            manifest_bytes=len(root),
            rows=sum(entry.rows for entry in manifest.tables.values()),
            bytes=sum(share.bytes for share in shares) + sum(map(len, documents.values())),
            objects=sum(share.objects for share in shares) + len(documents),
            dense_bytes=sum(sum(pack.object_sizes) for pack in manifest.packs),
        )

    def commit(
        self,
        committer: Committer,
        *,
        step: int,
        extra: Any,
        restored_from: int | None = None,
        shares: Sequence[Share] | None = None,
    ) -> Record:
        """Seals the layer, and makes it the store's next version. `extra` is tagged JSON."""
        record = committer.next_record(
            self.seal(shares),
            full=self.draft.full,
            step=step,
            extra=extra,
            restored_from=restored_from,
        )
        self._removable = False  # From here on, the record may exist even if we hear an error.
        try:
            committer.append(record)
        except ConflictError:
            self._removable = True  # Another record has that number.
            raise
        return record

    def commit_compaction(self, record: Record) -> None:
        """Seals the layer, and makes it the full layer of a version that exists."""
        marker = with_checksum(Compacted(record.store, record.id, self.seal()))
        self._removable = False
        if not self._folder.create(numbered(FULL, record.number), marker):
            self._folder.remove(self.draft.path)  # Another compaction was faster.


def _build_manifest(draft: Draft, shares: Sequence[Share]) -> Manifest:
    parts: dict[str, list[Part]] = {name: [] for name in draft.tables}
    for share in shares:
        for name, part in share.parts:
            parts[name].append(part)
    entries = {
        name: TableEntry(schema, name in draft.whole or covers(schema, parts[name]), parts[name])
        for name, schema in draft.tables.items()
    }
    packs = [pack for share in shares for pack in share.packs]
    varying = sorted({key for share in shares for key in share.varying})
    encoding = draft.encoding
    return Manifest(encoding.codec, entries, packs, draft.ranks, varying, encoding.chunk_bytes)
