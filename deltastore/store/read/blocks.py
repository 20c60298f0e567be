"""Copies rows out of one stored block, into the arrays that a reader has asked to have filled."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from deltastore.storage import Array, Folder, Ids, Place
from deltastore.store.format import DELETED, IDS, Part, Span, place_in_part
from deltastore.store.read.fetching import ChunkCache, Neighbours
from deltastore.store.read.layer import Layer
from deltastore.store.selection import Positions, Selection, assign, common_ids


@dataclass(frozen=True)
class RowRequest:
    """Asks for some rows of a table. `out` has one array per wanted column, and a row per id.

    `spans` says which part of a column is wanted, where that is not all of it.
    """

    table: str
    ids: Selection
    out: Mapping[str, Array]
    spans: Mapping[str, Span | None] = field(default_factory=dict)


@dataclass(frozen=True)
class StoredBlock:
    """Block number `index` of a part. `keep_cached` is for a chunk that will soon be reread."""

    layer: Layer
    table: str
    part: Part
    index: int
    cache: ChunkCache
    neighbours: Neighbours | None = None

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

    def places_to_fetch(self, columns: Iterable[str]) -> list[Place]:
        """For its ids and those columns."""
        names = {*columns} if self.part.is_consecutive(self.index) else {*columns, IDS, DELETED}
        places = map(self.place, names & self.part.arrays.keys())
        return [place for place in places if place not in self.cache]

    def ids(self, *, keep_cached: bool = False) -> Selection:
        """Consecutive ones cost no request."""
        if self.part.is_consecutive(self.index):
            return range(self.first, self.last + 1)
        name = DELETED if self.holds_tombstones else IDS
        chunk = self.chunk(name, keep_cached=keep_cached)
        return checked_ids(self.layer.folder, self.place(name), self.part, self.index, chunk)

    def chunk(self, name: str, out: Array | None = None, *, keep_cached: bool = False) -> Array:
        """One array's whole chunk, decoded into `out` if that is given."""
        array, folder = self.layer.array(self.table, self.part, name), self.layer.folder
        place = place_in_part(self.layer.path, array, self.part, name, self.index)

        def read() -> Array:
            stored = self.neighbours.fetch(place) if self.neighbours else place.fetch(folder)
            return array.decode(folder, place, stored, out)

        return self.cache.get(place, read, keep_cached=keep_cached) if out is None else read()


def checked_ids(folder: Folder, place: Place, part: Part, index: int, chunk: Array) -> Ids:
    """The ids of a part's block, from their decoded chunk."""
    ids, block = chunk[: part.rows_in(index)], part.blocks[index]
    if (ids[0], ids[-1]) != (block.first, block.last) or (ids[1:] <= ids[:-1]).any():
        raise place.damaged(folder, "holds ids that its index does not")
    return ids


def fetched_together(wanted: Sequence[tuple[StoredBlock, Iterable[str]]]) -> list[StoredBlock]:
    """The blocks, set to share requests for their ids and those columns. A disk gains nothing."""
    blocks = [block for block, _ in wanted]
    if not blocks or blocks[0].layer.folder.is_local:
        return blocks
    bundled = (block.places_to_fetch(columns) for block, columns in wanted if block.part.bundle)
    neighbours = Neighbours(blocks[0].layer.folder, itertools.chain(*bundled))
    return [replace(block, neighbours=neighbours) for block in blocks]


def load_block(request: RowRequest, block: StoredBlock, only_layer: bool) -> Callable[[], None]:
    """Fetches the requested rows that a block holds. Many calls may run at once.

    A block of a table's oldest layer writes its rows at once. Any other leaves that to the function
    that this returns, so that newer values can end up on top.
    """
    return partial(_write, _load(request, block, only_layer))


def _write(pending: Iterable[tuple[Array, Positions, Array]]) -> None:
    for out, positions, values in pending:
        assign(out, positions, values)


def _load(
    request: RowRequest, block: StoredBlock, only_layer: bool
) -> list[tuple[Array, Positions, Array]]:
    wanted = _overlapping_spans(request, block)
    if not wanted:
        return []
    keep_cached = block.last > request.ids[-1]  # A reader's next window goes on from there.
    in_block, in_out, count = common_ids(block.ids(keep_cached=keep_cached), request.ids)
    if not count:
        return []
    oldest = only_layer or block.layer.manifest.tables[block.table].whole
    fills_chunk = isinstance(in_out, slice) and count == block.part.chunk_rows
    pending = []
    for name, (have, want) in wanted.items():
        out = request.out[name]
        if oldest and fills_chunk and have == want and out[in_out].flags.c_contiguous:
            block.chunk(name, out[in_out])  # Decodes straight into place, with no copy.
            continue
        values = block.chunk(name, keep_cached=keep_cached)[in_block]
        if have != want:
            start, stop = max(have[0], want[0]), min(have[1], want[1])
            values = values[:, start - have[0] : stop - have[0]]
            out = out[:, start - want[0] : stop - want[0]]
        if oldest:
            assign(out, in_out, values)
        else:
            pending.append((out, in_out, values))
    return pending


def _overlapping_spans(request: RowRequest, block: StoredBlock) -> dict[str, tuple[Span, Span]]:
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
