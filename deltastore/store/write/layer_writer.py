"""Writes one process's share of a new layer: encodes its chunks, and keeps their index."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from deltastore.errors import InvalidInputError
from deltastore.storage import Array, Folder, Ids, Stamp, ZarrArray, ceil_div, stamp_of, thread_pool
from deltastore.store.format import (
    DELETED,
    IDENTITIES,
    IDS,
    MAX_HEADER_BYTES,
    WEIGHT,
    Block,
    Encoded,
    IndexRef,
    Pack,
    Part,
    Patched,
    RankIndex,
    group_documents,
    id_ranges_of,
    index_path,
    pack_array,
    part_array,
    part_documents,
)
from deltastore.store.selection import Selection, as_ids
from deltastore.store.write.bundle import Bundle
from deltastore.store.write.draft import Draft, PartPlan
from deltastore.store.write.output import Output
from deltastore.store.write.pack_layout import PackLayout, pack_of

T = TypeVar("T")

_SERVED = (IDS, IDENTITIES, WEIGHT)  # These come first, so that a follower can skip the rest.
RowValues = Mapping[str, Array] | Callable[[slice], Mapping[str, Array]]
"""The columns of some ids, or a function that gives those at a range of positions among the ids.

The function is called for each block, on the thread that encodes it.
"""


@dataclass
class Share:
    """What one process wrote of a layer. All of it is durable.

    With an `index`, the parts' blocks are in that and not here.
    """

    parts: list[tuple[str, Part]]
    packs: list[Pack]
    varying: list[str]
    bundles: dict[str, Stamp]
    index: IndexRef | None
    bytes: int
    objects: int


class LayerWriter:
    """Encodes and writes on threads of its own. Call it from one thread at a time.

    Arrays that are handed in are not copied, so they must not change before `drain` or `finish`.
    `rank` is for one of several writers.
    """

    def __init__(self, folder: Folder, draft: Draft, rank: int | None = None) -> None:
        self.folder, self.draft, self._rank = folder, draft, rank
        self._encoders = thread_pool(local=folder.is_local)
        self._encoding: list[Future[Any]] = []
        self._output = Output(folder)
        self._parts: list[PartPlan] = []
        self._packs: list[tuple[Pack, list[Future[tuple[Stamp, int]]]]] = []
        self._open_bundles: list[Bundle] = []
        self._bundle_stamps: dict[str, Stamp] = {}
        self._adopted: list[Share] = []
        self._included: list[Share] = []
        self.bundle_prefix = rank or 0
        """It keeps the bundles of a layer's writers apart."""
        self.varying: list[str] = []
        """The dense entries that are not the same on all ranks. The caller adds to it."""

    def append(self, plan: PartPlan, ids: Selection, values: RowValues, *, after: int = 0) -> None:
        """Adds rows to a part, in order of id. Every call but the last must bring whole chunks.

        `after` counts the part's earlier rows that other processes are writing.
        """
        if len(ids) and not plan.rows:
            plan.bundle = self._bundle_for(plan.size)
            self._parts.append(plan)
        for start in range(0, len(ids), plan.chunk_rows):
            rows = slice(start, start + plan.chunk_rows)
            index, unaligned = divmod(after + plan.rows, plan.chunk_rows)
            assert not unaligned and after + plan.rows + len(ids[rows]) <= plan.part.rows
            plan.blocks.append(self._submit(self._write_block, plan, index, ids, values, rows))
            plan.rows += len(ids[rows])

    def delete(self, table: str, ids: Ids, group: str = "") -> None:
        """Adds tombstones for sorted ids of a keyed table."""
        self.append(self.draft.plan_tombstones(table, len(ids), group), ids, {})

    def add_dense(self, rank: int, entries: Mapping[str, Encoded | Patched]) -> None:
        self.add_pack(rank, *pack_of(entries))

    def add_pack(self, rank: int, layout: PackLayout, read: Callable[[int, int], Array]) -> None:
        """`read(start, stop)` returns that range of the pack's bytes, on any thread."""
        draft, size = self.draft, layout.size
        step = draft.encoding.chunk_rows(size, 1)
        step += -step % 4  # Keeps floats aligned for the shuffle.
        pack = Pack(rank, size, step, (0, 0), [(0, 0)] * ceil_div(size, step))
        pack = replace(
            pack, chunks_per_object=draft.chunks_per_object(size), inherits=dict(layout.inherits)
        )
        array = pack_array(draft.path, draft.encoding.codec, pack)
        header = array.metadata({"entries": layout.header})
        if len(header) > MAX_HEADER_BYTES:
            raise InvalidInputError("Dense state takes over 256 MiB of JSON. Use arrays for lists.")
        bundle = self._bundle_for(size)
        if bundle is None:
            self._output.put_document(array.metadata_path, header)
        else:
            offsets = [bundle.add(array.metadata_path, header), *[0] * len(pack.stamps)]
            pack = replace(pack, bundle=bundle.name, offsets=offsets)

        def write(start: int) -> tuple[Stamp, int]:
            values = read(start, min(start + step, size))
            return self._write_chunk(array, bundle, start // step, values)

        chunks = [self._submit(write, start) for start in range(0, size, step)]
        self._packs.append((replace(pack, header=stamp_of(header)), chunks))

    def adopt(self, plan: PartPlan, fragment: Share) -> None:
        """Adds the next rows of a part that is in no bundle, which another process has written."""
        self._adopted.append(fragment)
        for _, written in fragment.parts:
            if not plan.rows:
                self._parts.append(plan)
            plan.rows += written.rows
            plan.blocks += written.blocks

    def include(self, share: Share) -> None:
        """Adds whole parts, in bundles that another process has written."""
        self._adopted.append(share)
        self._included.append(share)

    def drain(self) -> None:
        """Waits until the arrays handed in so far have been read, and raises the first failure."""
        pending, self._encoding = self._encoding, []
        for future in pending:
            future.result()

    def finish(self) -> Share:
        """Adds the parts' Zarr metadata, and waits until everything is durable."""
        for path, document in self._part_documents(None).items():
            self._output.put_document(path, document)
        self._close_bundles(self._open_bundles)
        return self.finish_fragment()

    def finish_fragment(self) -> Share:
        """Like `finish`, but leaves the metadata to the writer that will `adopt` these rows."""
        self.drain()
        parts = [(plan.table, plan.written()) for plan in self._parts]
        packs, index = [_stamped(pack, chunks) for pack, chunks in self._packs], None
        if self._rank is not None and self.draft.format > 1 and (parts or packs):
            index = self._write_index(self._rank, parts, packs)
            parts = [(table, replace(part, blocks=[])) for table, part in parts]
        self._output.finish()
        bundles = dict(self._bundle_stamps)
        for share in self._included:
            parts += share.parts
            bundles |= share.bundles
        size = sum(self._output.sizes.values()) + sum(share.bytes for share in self._adopted)
        objects = len(self._output.sizes) + sum(share.objects for share in self._adopted)
        return Share(parts, packs, self.varying, bundles, index, size, objects)

    def close(self) -> None:
        """Drops the work that has not started, and waits for the rest. It may be called twice."""
        self._encoders.shutdown(cancel_futures=True)
        self._output.close()
        self._open_bundles = []

    def _submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        future = self._encoders.submit(function, *arguments)
        self._encoding.append(future)
        return future

    def _bundle_for(self, size: int) -> Bundle | None:
        """Before it starts another bundle, it writes those that have all their rows."""
        if not self.draft.bundles(size):
            return None
        if not self._open_bundles or not self.draft.bundles(self._open_bundles[-1].planned + size):
            name = f"{self.bundle_prefix}-{len(self._open_bundles) + len(self._bundle_stamps)}"
            waiting = [plan.bundle for plan in self._parts if plan.rows < plan.part.rows]
            self._close_bundles([bundle for bundle in self._open_bundles if bundle not in waiting])
            self._open_bundles.append(Bundle(self.draft.path, name, self._output))
        self._open_bundles[-1].planned += size
        return self._open_bundles[-1]

    def _close_bundles(self, bundles: Iterable[Bundle]) -> None:
        for bundle in list(bundles):
            documents = self._part_documents(bundle)
            self.drain()
            parts = [(p.table, p.written()) for p in self._plans_in(bundle)]
            packs = [pack for pack, _ in self._packs]
            documents |= group_documents(self.draft.path, parts, packs, bundle.name)
            self._bundle_stamps[bundle.name] = bundle.finish(documents)
            self._open_bundles.remove(bundle)

    def _plans_in(self, bundle: Bundle | None) -> list[PartPlan]:
        return [plan for plan in self._parts if plan.bundle is bundle]

    def _part_documents(self, bundle: Bundle | None) -> dict[str, bytes]:
        path, codec, documents = self.draft.path, self.draft.encoding.codec, {}
        for plan in self._plans_in(bundle):
            part = replace(plan.part, rows=plan.rows)
            documents.update(part_documents(path, codec, plan.table, plan.schema, part))
        return documents

    def _write_index(self, rank: int, parts: list[tuple[str, Part]], packs: list[Pack]) -> IndexRef:
        by_table: dict[str, list[Part]] = {}
        for table, part in parts:
            by_table.setdefault(table, []).append(part)
        ranges = id_ranges_of(by_table, sorted(self.draft.tables))
        data = msgspec.json.encode(RankIndex(by_table, packs))
        self._output.put_document(index_path(self.draft.path, rank), data)
        return IndexRef(rank, len(data), hashlib.sha256(data).hexdigest(), bool(packs), ranges)

    def _write_block(
        self, plan: PartPlan, index: int, ids: Selection, source: RowValues, rows: slice
    ) -> Block:
        ids, bundle = ids[rows], plan.bundle
        columns = source(rows) if callable(source) else {n: c[rows] for n, c in source.items()}
        path, codec, stamps, members = self.draft.path, self.draft.encoding.codec, {}, {}
        names = sorted(plan.part.arrays, key=lambda name: name not in _SERVED)
        for name in names:
            array = part_array(path, codec, plan.table, plan.schema, plan.part, name)
            pieces, stamps[name] = array.encode(
                as_ids(ids) if name in (IDS, DELETED) else columns[name]
            )
            if bundle is None:
                self._output.put_chunk(array, index, pieces)
            else:
                members[array.chunk_path(index)] = pieces
        offsets = dict(zip(names, bundle.add_together(members), strict=True)) if bundle else {}
        in_order = [offsets[name] for name in plan.part.arrays if bundle]
        return Block(int(ids[0]), int(ids[-1]), [stamps[n] for n in plan.part.arrays], in_order)

    def _write_chunk(
        self, array: ZarrArray, bundle: Bundle | None, index: int, values: Array
    ) -> tuple[Stamp, int]:
        """Returns its stamp, and its offset in the bundle."""
        pieces, stamp = array.encode(values)
        if bundle is not None:
            return stamp, bundle.add(array.chunk_path(index), *pieces)
        self._output.put_chunk(array, index, pieces)
        return stamp, 0


def _stamped(pack: Pack, chunks: list[Future[tuple[Stamp, int]]]) -> Pack:
    written = [chunk.result() for chunk in chunks]
    offsets = [pack.offsets[0], *(offset for _, offset in written)] if pack.bundle else []
    return replace(pack, stamps=[stamp for stamp, _ in written], offsets=offsets)
