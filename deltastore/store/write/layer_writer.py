"""Writes one process's share of a new layer: encodes chunks, and sees them onto the disk."""

import bisect
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np
from msgspec.structs import replace

from deltastore.errors import InvalidInputError
from deltastore.storage import (
    Array,
    Folder,
    Ids,
    Stamp,
    ZarrArray,
    as_bytes,
    group_metadata,
    stamp_of,
    thread_pool,
)
from deltastore.store.format import (
    DELETED,
    DENSE,
    IDS,
    MAX_HEADER_BYTES,
    Block,
    Encoded,
    Pack,
    Part,
    part_array,
    part_documents,
)
from deltastore.store.selection import Selection, as_ids
from deltastore.store.write.draft import Draft, PartPlan

T = TypeVar("T")

_MOST_UNSYNCED = 192  # Each is an open file.
_ALIGNMENT = 16


@dataclass
class Share:
    """What one process wrote of a layer. All of it is durable."""

    parts: list[tuple[str, Part]]
    packs: list[Pack]
    varying: list[str]
    bytes: int
    objects: int


@dataclass
class _OpenPart:
    rows: int = 0
    blocks: list[Block | Future[Block]] = field(default_factory=list)


class LayerWriter:
    """Encodes and writes on threads of its own. Call it from one thread at a time.

    Arrays that are handed in are not copied, so they must not change before `drain` or `finish`.
    """

    def __init__(self, folder: Folder, draft: Draft) -> None:
        self.folder, self.draft = folder, draft
        self._encoders = thread_pool(local=folder.local_path is not None)
        self._encoding: list[Future[Any]] = []
        # These threads wait for the disk, or for a small object's request, while the others encode.
        self._waiters = thread_pool()
        self._documents: list[Future[None]] = []
        self._unsynced = threading.Semaphore(_MOST_UNSYNCED)
        self._sync_failure: BaseException | None = None
        self._sizes: dict[str, int] = {}
        self._parts: dict[PartPlan, _OpenPart] = {}
        self._packs: list[tuple[Pack, list[Future[Stamp]]]] = []
        self._adopted: list[Share] = []
        self.varying: list[str] = []
        """The dense entries that are not the same on all ranks. The caller adds to it."""

    def append(
        self, plan: PartPlan, ids: Selection, columns: Mapping[str, Array], *, after: int = 0
    ) -> None:
        """Adds rows to a part, in order of id. Every call but the last must bring whole chunks.

        `after` counts the part's earlier rows that other processes are writing.
        """
        for start in range(0, len(ids), plan.chunk_rows):
            part = self._parts.setdefault(plan, _OpenPart())
            index, unaligned = divmod(after + part.rows, plan.chunk_rows)
            assert not unaligned
            rows = slice(start, start + plan.chunk_rows)
            values = {name: column[rows] for name, column in columns.items()}
            part.blocks.append(self._submit(self._write_block, plan, index, ids[rows], values))
            part.rows += len(ids[rows])

    def delete(self, table: str, ids: Ids, group: str = "") -> None:
        """Adds tombstones for sorted ids of a keyed table."""
        if len(ids):
            self.append(self.draft.plan_tombstones(table, len(ids), group), ids, {})

    def add_dense(self, rank: int, entries: Mapping[str, Encoded]) -> None:
        """Lays a rank's dense entries out in one byte array, and writes that as its pack."""
        starts: list[int] = []
        arrays: list[Array] = []
        header: dict[str, Any] = {}
        size = 0
        for key, entry in entries.items():
            header[key] = {"value": entry.node}
            for array in entry.arrays:
                size += -size % _ALIGNMENT
                header[key].setdefault("arrays", []).append([size, array.dtype.name, array.shape])
                starts.append(size)
                arrays.append(as_bytes(array))
                size += array.nbytes
        self.add_pack(rank, size, {"entries": header}, partial(_joined_range, starts, arrays))

    def add_pack(
        self, rank: int, size: int, header: dict[str, Any], read: Callable[[int, int], Array]
    ) -> None:
        """`read(start, stop)` returns that range of the pack's bytes, on any thread."""
        step = self.draft.encoding.chunk_rows(size, 1)
        step += -step % 4  # Keeps floats aligned for the shuffle.
        group = f"{self.draft.path}/{DENSE}"
        array = ZarrArray(f"{group}/{rank}", "uint8", (size,), step, self.draft.encoding.codec)
        document = array.metadata(header)
        if len(document) > MAX_HEADER_BYTES:
            raise InvalidInputError("Dense state takes over 256 MiB of JSON. Use arrays for lists.")
        self._add_document(array.metadata_path, document)
        if rank == 0:
            self._add_document(f"{group}/zarr.json", group_metadata())

        def write(start: int) -> Stamp:
            return self._write_chunk(array, start // step, read(start, min(start + step, size)))

        stamps = [self._submit(write, start) for start in range(0, size, step)]
        unstamped = Pack(rank, size, step, stamp_of(document), [(0, 0)] * len(stamps))
        self._packs.append((unstamped, stamps))

    def adopt(self, plan: PartPlan, fragment: Share) -> None:
        """Adds the next rows of a part, which another process has written."""
        self._adopted.append(fragment)
        for _, written in fragment.parts:
            part = self._parts.setdefault(plan, _OpenPart())
            part.rows += written.rows
            part.blocks.extend(written.blocks)

    def drain(self) -> None:
        """Waits until the arrays handed in so far have been read, and raises the first failure."""
        pending, self._encoding = self._encoding, []
        for future in pending:
            future.result()

    def finish(self) -> Share:
        """Adds the parts' Zarr metadata, and waits until everything is durable."""
        path, codec = self.draft.path, self.draft.encoding.codec
        for plan, open_part in self._parts.items():
            part = replace(plan.part, rows=open_part.rows)
            for name, data in part_documents(path, codec, plan.table, plan.schema, part).items():
                self._add_document(name, data)
        return self.finish_fragment()

    def finish_fragment(self) -> Share:
        """Like `finish`, but leaves the metadata to the writer that will `adopt` these rows."""
        self.drain()
        for future in self._documents:
            future.result()
        self._waiters.shutdown()
        self._raise_sync_failure()
        self.folder.sync(list(self._sizes))
        parts = []
        for plan, part in self._parts.items():
            blocks = [b if isinstance(b, Block) else b.result() for b in part.blocks]
            parts.append((plan.table, replace(plan.part, rows=part.rows, blocks=blocks)))
        packs = [
            replace(pack, stamps=[stamp.result() for stamp in stamps])
            for pack, stamps in self._packs
        ]
        size = sum(self._sizes.values()) + sum(share.bytes for share in self._adopted)
        objects = len(self._sizes) + sum(share.objects for share in self._adopted)
        return Share(parts, packs, self.varying, size, objects)

    def close(self) -> None:
        """Drops the work that has not started, and waits for the rest. It may be called twice."""
        self._encoders.shutdown(cancel_futures=True)
        for future in self._documents:
            future.cancel()
        self._waiters.shutdown()  # The syncs run even after a failure, which closes their files.

    def _submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        future = self._encoders.submit(function, *arguments)
        self._encoding.append(future)
        return future

    def _add_document(self, path: str, document: bytes) -> None:
        if path not in self._sizes:  # Rows and tombstones share their shard's group.
            self._sizes[path] = len(document)
            self._documents.append(self._waiters.submit(self.folder.put, path, document))

    def _write_block(
        self, plan: PartPlan, index: int, ids: Selection, columns: Mapping[str, Array]
    ) -> Block:
        path, codec, stamps = self.draft.path, self.draft.encoding.codec, []
        for name in plan.part.arrays:
            array = part_array(path, codec, plan.table, plan.schema, plan.part, name)
            values = as_ids(ids) if name in (IDS, DELETED) else columns[name]
            stamps.append(self._write_chunk(array, index, values))
        return Block(int(ids[0]), int(ids[-1]), stamps)

    def _write_chunk(self, array: ZarrArray, index: int, values: Array) -> Stamp:
        stamp = array.write(self._put, index, values)
        self._sizes[array.chunk_path(index)] = stamp[0]
        return stamp

    def _put(self, path: str, *pieces: bytes) -> None:
        self._raise_sync_failure()
        wait_until_durable = self.folder.start_put(path, *pieces)
        self._unsynced.acquire()
        self._waiters.submit(self._sync, wait_until_durable)

    def _sync(self, wait_until_durable: Callable[[], None]) -> None:
        try:
            wait_until_durable()
        except BaseException as error:
            self._sync_failure = error
        finally:
            self._unsynced.release()

    def _raise_sync_failure(self) -> None:
        if self._sync_failure is not None:
            raise self._sync_failure


def _joined_range(starts: Sequence[int], arrays: Sequence[Array], start: int, stop: int) -> Array:
    """A range of the bytes that `arrays` make, each at its start and with zeros between them."""
    out = np.zeros(stop - start, np.uint8)
    first, end = bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop)
    for offset, array in zip(starts[first:end], arrays[first:end], strict=True):
        piece = array[max(start - offset, 0) : stop - offset]
        at = max(offset - start, 0)
        out[at : at + len(piece)] = piece
    return out
