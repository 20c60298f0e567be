"""The one way to write a layer, and to make it a version.

    with Transaction(folder, draft) as transaction:
        transaction.writer.append(...)
        transaction.commit(committer, step=step, extra=extra)

With several ranks, each opens a transaction on the same draft and calls `writer.finish()`. The
leader collects their results, and passes them to `commit`.
"""

import contextlib
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from msgspec.structs import replace

from deltastore.errors import ConflictError, DeltaStoreError, UnsupportedError
from deltastore.storage import Folder, run_all
from deltastore.store.format import (
    MAX_MANIFEST_BYTES,
    Compacted,
    LayerRef,
    Manifest,
    Part,
    Record,
    TableEntry,
    check_whole,
    covers,
    group_documents,
    root_document,
    with_checksum,
    written_rows,
)
from deltastore.store.write.committer import Committer
from deltastore.store.write.draft import Draft
from deltastore.store.write.layer_writer import LayerWriter, Share


class OutdatedError(DeltaStoreError):
    """Rows were erased while a layer was being made from others."""


class Transaction:
    """A layer in the making. No reader sees any of it before the commit.

    Leaving the `with` block by an exception removes the layer, unless a record may point to it.
    `rank` is for one of several. Only rank 0 removes anything: another cannot know whether the
    commit happened.
    """

    def __init__(self, folder: Folder, draft: Draft, rank: int | None = None) -> None:
        self._folder, self.draft = folder, draft
        self.writer = LayerWriter(folder, draft, rank)
        self._removable = rank in (None, 0)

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
        path = self.draft.path
        root = root_document(_manifest(self.draft, shares), self.draft.format)
        parts = [named for share in shares for named in share.parts]
        packs = [pack for share in shares for pack in share.packs]
        if len(root) > MAX_MANIFEST_BYTES:
            raise UnsupportedError("The layer's index would pass 1 GiB. Raise chunk_bytes.")
        documents = {**group_documents(path, parts, packs), f"{path}/zarr.json": root}
        run_all(lambda item: self._folder.put(*item), documents.items())
        self._folder.sync(list(documents))
        return LayerRef(
            name=path.rpartition("/")[2],
            sha256=hashlib.sha256(root).hexdigest(),
            manifest_bytes=len(root),
            rows=written_rows(part for _, part in parts),
            bytes=sum(share.bytes for share in shares) + sum(map(len, documents.values())),
            objects=sum(share.objects for share in shares) + len(documents),
            dense_bytes=sum(sum(pack.object_sizes) for pack in packs),
        )

    def commit(
        self,
        committer: Committer,
        *,
        step: int,
        extra: Any,
        shares: Sequence[Share] | None = None,
        notes: Callable[[], Mapping[str, Any]] = dict,
    ) -> Record:
        """Seals the layer, and makes it the store's next version.

        `extra` is tagged JSON. `notes` gives more fields of the record, at the last moment.
        """
        record = committer.next_record(self.seal(shares), self.draft, step=step, extra=extra)
        record = replace(record, **notes())
        self._removable = False  # From here on, the record may exist even if we hear an error.
        try:
            committer.append(record)
        except ConflictError:
            self._removable = True  # Another record has that number.
            raise
        return record

    def commit_for(self, record: Record, path: str, is_current: Callable[[], bool]) -> LayerRef:
        """Seals a compacted or merged layer that serves that version, and creates its marker.

        Raises OutdatedError unless what it was made from `is_current`, before and after that.
        """
        ref = self.seal()
        if not is_current():
            raise OutdatedError
        self._removable = False
        if not self._folder.create(path, with_checksum(Compacted(record.store, record.id, ref))):
            self._folder.remove(self.draft.path)  # Someone else was faster.
        elif not is_current() and not self._folder.get(
            f"{self.draft.path}/zarr.json", ref.manifest_bytes * 4 + (1 << 20)
        ):
            self._folder.remove(path)  # An erasure has deleted it just before the marker came.
            self._removable = True
            raise OutdatedError
        return ref


def _manifest(draft: Draft, shares: Sequence[Share]) -> Manifest:
    parts: dict[str, list[Part]] = {name: [] for name in draft.tables}
    for share in shares:
        for name, part in share.parts:
            parts[name].append(part)
    indexes, entries = [share.index for share in shares if share.index], {}
    for name, schema in draft.tables.items():
        whole = name in draft.whole or covers(schema, parts[name])
        entries[name] = TableEntry(schema, whole, [] if indexes else parts[name])
        check_whole(entries[name], parts[name])
    return Manifest(
        codec=draft.encoding.codec,
        tables=entries,
        packs=[] if indexes else [pack for share in shares for pack in share.packs],
        ranks=draft.ranks,
        varying=sorted({key for share in shares for key in share.varying}),
        chunk_bytes=draft.encoding.chunk_bytes,
        bundles={name: stamp for share in shares for name, stamp in share.bundles.items()},
        indexes=indexes,
    )
