"""Copies rows out of stored blocks, into the arrays that a reader has asked to have filled.

A chain of many small tables has many thousands of blocks, so the work for each is kept small.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import numpy as np

from deltastore.storage import (
    Array,
    ChunkError,
    Folder,
    Ids,
    Place,
    decode_chunk,
    numpy_dtype,
    run_in_stages,
)
from deltastore.store.format import DELETED, IDS, Part, Span, bundle_path
from deltastore.store.read.fetching import RUN_BYTES, ChunkCache, Run, are_worth_joining, runs_in
from deltastore.store.read.layer import Layer
from deltastore.store.selection import Positions, Selection, assign, common_ids

T = TypeVar("T")


@dataclass(frozen=True)
class RowRequest:
    """Asks for some rows of a table. `out` has one array per wanted column, and a row per id.

    `spans` says which part of a column is wanted, where that is not all of it.
    """

    table: str
    ids: Selection
    out: Mapping[str, Array]
    spans: Mapping[str, Span | None] = field(default_factory=dict)


@dataclass(slots=True)
class StoredBlock:
    """Block number `index` of a part. `keep_cached` is for a chunk that will soon be reread.

    `at_hand` is a range of its bundle that has been fetched, with its offset.
    """

    layer: Layer
    table: str
    part: Part
    index: int
    cache: ChunkCache
    at_hand: tuple[int, bytes] | None = None

    @property
    def first(self) -> int:
        return self.part.blocks[self.index].first

    @property
    def last(self) -> int:
        return self.part.blocks[self.index].last

    @property
    def rows(self) -> int:
        return self.part.rows_in(self.index)

    @property
    def holds_tombstones(self) -> bool:
        return DELETED in self.part.arrays

    def place(self, name: str) -> Place:
        return self.layer.place(self.table, self.part, name, self.index)

    def extent(self, columns: Collection[str]) -> tuple[int, int] | None:
        """Where its ids and those columns start and stop in its bundle, if small and close."""
        part, start, stop, sizes = self.part, 1 << 62, 0, list[int]()
        block, listed = part.blocks[self.index], not part.is_consecutive(self.index)
        for name, (size, _), offset in zip(part.arrays, block.stamps, block.offsets, strict=False):
            is_wanted = listed if name in (IDS, DELETED) else name in columns
            if is_wanted and self._key(name) not in self.cache:
                start, stop = min(start, offset), max(stop, offset + size)
                sizes.append(size)
        return (start, stop) if are_worth_joining(sizes, stop - start, self.layer.folder) else None

    def ids(self, *, keep_cached: bool = False) -> Selection:
        """Consecutive ones cost no request."""
        if self.part.is_consecutive(self.index):
            return range(self.first, self.last + 1)
        name = DELETED if self.holds_tombstones else IDS
        try:
            return checked_ids(self.part, self.index, self.chunk(name, keep_cached=keep_cached))
        except ChunkError as error:
            raise self.place(name).damaged(self.layer.folder, str(error)) from None

    def chunk(self, name: str, out: Array | None = None, *, keep_cached: bool = False) -> Array:
        """One array's whole chunk, decoded into `out` if that is given."""
        if out is not None:
            return self._read(name, out)
        return self.cache.get(self._key(name), partial(self._read, name), keep_cached=keep_cached)

    def _key(self, name: str) -> Hashable:
        return self.layer.path, self.layer.root, self.table, self.part.group, name, self.index

    def _read(self, name: str, out: Array | None = None) -> Array:
        part, manifest, stored = self.part, self.layer.manifest, b""
        block, position = part.blocks[self.index], list(part.arrays).index(name)
        stamp = block.stamps[position]
        if self.at_hand is not None and (start := block.offsets[position] - self.at_hand[0]) >= 0:
            stored = self.at_hand[1][start : start + stamp[0]]
        if len(stored) != stamp[0]:
            stored = self.place(name).fetch(self.layer.folder)
        dtype, shape = numpy_dtype("int64"), tuple[int, ...]()
        if name not in (IDS, DELETED):
            column = manifest.tables[self.table].schema.columns[name]
            dtype, shape = numpy_dtype(column.dtype), column.shape_within(part.arrays[name])
        try:
            return decode_chunk(
                stored, stamp, manifest.codec, dtype, (part.chunk_rows, *shape), out
            )
        except ChunkError as error:
            raise self.place(name).damaged(self.layer.folder, str(error)) from None


def checked_ids(part: Part, index: int, chunk: Array) -> Ids:
    """The ids of a part's block, from their decoded chunk."""
    ids, block = chunk[: part.rows_in(index)], part.blocks[index]
    if ids[0] != block.first or ids[-1] != block.last or np.count_nonzero(ids[1:] <= ids[:-1]):
        raise ChunkError("holds ids that its index does not")
    return ids


Wanted = tuple[StoredBlock, Collection[str], T]
"""A block, the columns to fetch with its ids, and what it is wanted for."""
_Writes = list[tuple[Array, Positions, Array]]


def for_each_block(
    wanted: Iterable[Wanted[T]], prepare: Callable[[StoredBlock, T], _Writes]
) -> None:
    """Calls `prepare` for each block, and makes the writes that it returns, layer after layer.

    Large blocks are prepared on threads. Small ones that lie together share a request, and are
    then prepared by one thread, since more would only take turns with the GIL.
    """
    layers: dict[int, list[Wanted[T]]] = {}
    for each in wanted:
        layers.setdefault(each[0].layer.number, []).append(each)
    if not layers:
        return
    folder = next(iter(layers.values()))[0][0].layer.folder

    def start(task: Wanted[T] | list[Run[Wanted[T]]]) -> Callable[[], None]:
        if not isinstance(task, list):
            return partial(_write, prepare(task[0], task[2]))
        fetched = folder.map(lambda run: folder.require_range(run.path, run.start, run.size), task)
        return partial(finish, task, fetched)

    def finish(runs: list[Run[Wanted[T]]], fetched: list[bytes]) -> None:
        for run, data in zip(runs, fetched, strict=True):
            for block, _, purpose in run.items:
                block.at_hand = run.start, data
                _write(prepare(block, purpose))
                block.at_hand = None

    stages: list[list[Wanted[T] | list[Run[Wanted[T]]]]] = []
    together, size = list[Run[Wanted[T]]](), 0  # Runs of consecutive layers, as one task.
    for number in sorted(layers):
        alone, runs = _split(layers[number], folder)
        size += sum(run.size for run in runs)
        if together and not alone and size <= RUN_BYTES:
            together += runs
            continue
        size = sum(run.size for run in runs)
        together = runs if not alone and size <= RUN_BYTES else []
        stages.append([together] if together else [*alone, *([run] for run in runs)])
    run_in_stages(start, stages, local=folder.is_local)


def _split(wanted: list[Wanted[T]], folder: Folder) -> tuple[list[Wanted[T]], list[Run[Wanted[T]]]]:
    """One layer's blocks that are fetched alone, and the runs of the others."""
    alone, bundles = list[Wanted[T]](), dict[str, list[tuple[int, int, Wanted[T]]]]()
    for each in wanted:
        block, columns, _ = each
        extent = block.extent(columns)
        if extent is not None:
            bundles.setdefault(block.part.bundle, []).append((*extent, each))
        else:
            alone.append(each)
    layer = wanted[0][0].layer.path
    return alone, [
        run for name, some in bundles.items() for run in runs_in(bundle_path(layer, name), some)
    ]


def ids_of(blocks: Sequence[StoredBlock], *, keep_cached: bool = False) -> list[Selection]:
    found: list[Selection] = [range(0)] * len(blocks)

    def read(block: StoredBlock, at: int) -> _Writes:
        found[at] = block.ids(keep_cached=keep_cached)
        return []

    for_each_block(((block, (), at) for at, block in enumerate(blocks)), read)
    return found


def _write(pending: _Writes) -> None:
    for out, positions, values in pending:
        assign(out, positions, values)


def load_block(block: StoredBlock, request: RowRequest, *, only_layer: bool) -> _Writes:
    """Fetches the requested rows that a block holds. Many calls may run at once.

    A block of a table's oldest layer writes its rows at once. Any other returns the writes, so that
    newer values can end up on top.
    """
    wanted, ids = overlapping_spans(request, block), request.ids
    if not wanted:
        return []
    keep_cached = block.last > ids[-1]  # A reader's next window goes on from there.
    have = block.ids(keep_cached=keep_cached)
    in_block: Positions
    in_out: Positions
    if (
        isinstance(ids, range)
        and not isinstance(have, range)
        and ids.start == 0 <= block.first
        and not keep_cached
    ):
        in_block, in_out, count = slice(len(have)), have, len(have)
    else:
        in_block, in_out, count = common_ids(have, ids)
    if not count:
        return []
    oldest = only_layer or block.layer.manifest.tables[block.table].whole
    fills_chunk = isinstance(in_out, slice) and count == block.part.chunk_rows
    pending = []
    for name, (held, want) in wanted.items():
        out = request.out[name]
        if oldest and fills_chunk and held == want and out[in_out].flags.c_contiguous:
            block.chunk(name, out[in_out])  # Decodes straight into place, with no copy.
            continue
        values = block.chunk(name, keep_cached=keep_cached)[in_block]
        if held != want:
            start, stop = max(held[0], want[0]), min(held[1], want[1])
            values = values[:, start - held[0] : stop - held[0]]
            out = out[:, start - want[0] : stop - want[0]]
        if oldest:
            assign(out, in_out, values)
        else:
            pending.append((out, in_out, values))
    return pending


def overlapping_spans(request: RowRequest, block: StoredBlock) -> dict[str, tuple[Span, Span]]:
    """For each requested column that the block has some of: the span it has, and that wanted."""
    columns, found = block.layer.manifest.tables[block.table].schema.columns, {}
    for name in request.out:
        if name in block.part.arrays:
            everything = (0, columns[name].width)
            have = block.part.arrays[name] or everything
            want = request.spans.get(name) or everything
            if have == want or max(have[0], want[0]) < min(have[1], want[1]):
                found[name] = (have, want)
    return found
