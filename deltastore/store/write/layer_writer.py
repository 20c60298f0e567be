"""Writes one process's share of a new layer."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from msgspec.structs import replace

from deltastore.errors import InvalidInputError
from deltastore.storage.arrays import Encoding, Stamp, ZarrArray, group_metadata, stamp_of
from deltastore.storage.dtypes import Array, Ids
from deltastore.storage.folder import Folder
from deltastore.storage.parallel import thread_pool
from deltastore.store.format.manifest import (
    DELETED,
    DENSE,
    IDS,
    MAX_HEADER_BYTES,
    Block,
    Pack,
    Part,
    part_array,
    part_documents,
)
from deltastore.store.format.schema import Column, Span, Table
from deltastore.store.selection import Selection, as_ids

T = TypeVar("T")

_UNSYNCED = 192  # Each is an open file.


@dataclass
class Share:
    """What one process wrote of a layer. All of it is durable."""

    parts: list[tuple[str, Part]]
    packs: list[Pack]
    bytes: int
    objects: int


@dataclass(frozen=True, eq=False)
class PartPlan:
    """A part before its rows are written: no blocks, and `part.rows` is only an estimate."""

    table: str
    schema: Table
    part: Part


def plan_part(
    encoding: Encoding,
    table: str,
    schema: Table,
    rows: int,
    *,
    ids: bool,
    group: str = "",
    spans: Mapping[str, Span | None] | None = None,
) -> PartPlan:
    """`spans` names the columns that the part holds. The default is all of every column."""
    spans = dict.fromkeys(schema.columns) if spans is None else spans
    columns = ((schema.columns[name], span) for name, span in spans.items())
    widths = [Column(column.dtype, column.shape_within(span)).row_bytes for column, span in columns]
    chunk_rows = encoding.chunk_rows(rows, max([8, *widths]))
    named = {IDS: None, **spans} if ids else spans
    arrays = {name: named[name] for name in sorted(named)}  # Not every parser keeps JSON's order.
    return PartPlan(table, schema, Part(group, rows, chunk_rows, arrays, []))


@dataclass
class _Growing:
    rows: int = 0
    blocks: list[Block | Future[Block]] = field(default_factory=list)


class LayerWriter:
    """Encodes and writes in the background. Arrays handed in must not change before `drain`.

    Use it as a context manager, from one thread at a time.
    """

    def __init__(self, folder: Folder, path: str, encoding: Encoding) -> None:
        self._folder, self._path, self._encoding = folder, path, encoding
        self._pool = thread_pool(local=folder.local_path is not None)
        self._pending: list[Future[Any]] = []
        self._sizes: dict[str, int] = {}
        self._parts: dict[PartPlan, _Growing] = {}
        self._packs: list[tuple[Pack, list[Future[Stamp]]]] = []
        # They wait for the disk, or for a small object's request, while the others encode.
        self._waiters = thread_pool()
        self._documents: list[Future[None]] = []
        self._room = threading.Semaphore(_UNSYNCED)
        self._sync_failure: BaseException | None = None
        self._adopted: list[Share] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        for future in self._documents:
            future.cancel()
        self._waiters.shutdown()  # The syncs run even after a failure, which closes their files.

    def append(
        self, plan: PartPlan, ids: Selection, columns: Mapping[str, Array], *, after: int = 0
    ) -> None:
        """Adds rows to a part. Every call but the last must bring whole chunks.

        `after` counts the part's earlier rows that other writers are writing.
        """
        step = plan.part.chunk_rows
        for start in range(0, len(ids), step):
            growing = self._parts.setdefault(plan, _Growing())
            index, unaligned = divmod(after + growing.rows, step)
            assert not unaligned
            rows = slice(start, start + step)
            values = {name: column[rows] for name, column in columns.items()}
            growing.blocks.append(self._submit(self._write_block, plan, index, ids[rows], values))
            growing.rows += len(ids[rows])

    def adopt(self, plan: PartPlan, fragment: Share) -> None:
        """Adds the next rows of a part, which another writer has written."""
        self._adopted.append(fragment)
        for _, part in fragment.parts:
            growing = self._parts.setdefault(plan, _Growing())
            growing.rows += part.rows
            growing.blocks.extend(part.blocks)

    def delete(self, table: str, schema: Table, ids: Ids, group: str = "") -> None:
        part = Part(group, len(ids), self._encoding.chunk_rows(len(ids), 8), {DELETED: None}, [])
        self.append(PartPlan(table, schema, part), ids, {})

    def add_pack(
        self, rank: int, size: int, header: dict[str, Any], read: Callable[[int, int], Array]
    ) -> None:
        """`read(start, stop)` returns that range of the pack's bytes, on any thread."""
        step = self._encoding.chunk_rows(size, 1)
        step += -step % 4  # Keeps floats aligned for the shuffle.
        path = f"{self._path}/{DENSE}/{rank}"
        array = ZarrArray(path, "uint8", (size,), step, self._encoding.codec)
        document = array.metadata(header)
        if len(document) > MAX_HEADER_BYTES:
            raise InvalidInputError("Dense state takes over 256 MiB of JSON. Use arrays for lists.")
        self._add_document(array.metadata_path, document)
        if not rank:
            self._add_document(f"{self._path}/{DENSE}/zarr.json", group_metadata())

        def write(start: int) -> Stamp:
            return self._write_chunk(array, start // step, read(start, min(start + step, size)))

        stamps = [self._submit(write, start) for start in range(0, size, step)]
        self._packs.append(
            (Pack(rank, size, step, stamp_of(document), [(0, 0)] * len(stamps)), stamps)
        )

    def drain(self) -> None:
        """Waits for everything handed in so far, and raises the first failure."""
        pending, self._pending = self._pending, []
        for future in pending:
            future.result()

    def finish(self, *, fragment: bool = False) -> Share:
        """A fragment has no metadata yet: the writer that adopts it adds that."""
        for plan, growing in () if fragment else self._parts.items():
            part = replace(plan.part, rows=growing.rows)
            documents = part_documents(
                self._path, self._encoding.codec, plan.table, plan.schema, part
            )
            for path, document in documents.items():
                self._add_document(path, document)
        self.drain()
        for future in self._documents:
            future.result()
        self._waiters.shutdown()
        self._check_syncs()
        self._folder.sync(list(self._sizes))
        parts = []
        for plan, growing in self._parts.items():
            blocks = [b if isinstance(b, Block) else b.result() for b in growing.blocks]
            parts.append((plan.table, replace(plan.part, rows=growing.rows, blocks=blocks)))
        return Share(
            parts,
            [replace(pack, stamps=[s.result() for s in stamps]) for pack, stamps in self._packs],
            sum(self._sizes.values()) + sum(share.bytes for share in self._adopted),
            len(self._sizes) + sum(share.objects for share in self._adopted),
        )

    def _submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        future = self._pool.submit(function, *arguments)
        self._pending.append(future)
        return future

    def _put(self, path: str, *pieces: bytes) -> None:
        self._check_syncs()
        finish = self._folder.start_put(path, *pieces)
        self._room.acquire()
        self._waiters.submit(self._sync, finish)

    def _sync(self, finish: Callable[[], None]) -> None:
        try:
            finish()
        except BaseException as error:
            self._sync_failure = error
        finally:
            self._room.release()

    def _check_syncs(self) -> None:
        if self._sync_failure is not None:
            raise self._sync_failure

    def _add_document(self, path: str, document: bytes) -> None:
        if path not in self._sizes:  # Rows and tombstones share their shard's group.
            self._sizes[path] = len(document)
            self._documents.append(self._waiters.submit(self._folder.put, path, document))

    def _write_block(
        self, plan: PartPlan, index: int, ids: Selection, columns: Mapping[str, Array]
    ) -> Block:
        stamps = []
        for name in plan.part.arrays:
            codec = self._encoding.codec
            array = part_array(self._path, codec, plan.table, plan.schema, plan.part, name)
            values = as_ids(ids) if name in (IDS, DELETED) else columns[name]
            stamps.append(self._write_chunk(array, index, values))
        return Block(int(ids[0]), int(ids[-1]), stamps)

    def _write_chunk(self, array: ZarrArray, index: int, values: Array) -> Stamp:
        stamp = array.write(self._put, index, values)
        self._sizes[array.chunk_path(index)] = stamp[0]
        return stamp
