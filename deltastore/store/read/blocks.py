"""Copies rows out of one stored block, into the arrays that a reader has asked to have filled."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from deltastore.storage import Array
from deltastore.store.format import DELETED, IDS, Part, Span
from deltastore.store.read.chunk_cache import ChunkCache
from deltastore.store.read.layer import Layer
from deltastore.store.selection import Positions, Selection, assign, common_ids

PendingWrite = tuple[Array, Positions, Array]
"""The arguments of `assign`: an array, positions in it, and their values."""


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

    def ids(self, *, keep_cached: bool = False) -> Selection:
        """Consecutive ones cost no request."""
        if self.part.is_consecutive(self.index):
            return range(self.first, self.last + 1)
        name = DELETED if self.holds_tombstones else IDS
        ids = self.chunk(name, keep_cached=keep_cached)[: self.rows]
        if (ids[0], ids[-1]) != (self.first, self.last) or (ids[1:] <= ids[:-1]).any():
            path = self.layer.array(self.table, self.part, name).chunk_path(self.index)
            raise self.layer.folder.damaged(path, "holds ids that its index does not")
        return ids

    def chunk(self, name: str, out: Array | None = None, *, keep_cached: bool = False) -> Array:
        """One array's whole chunk, decoded into `out` if that is given."""
        array = self.layer.array(self.table, self.part, name)
        stamp = self.part.stamp(self.index, name)
        read = partial(array.read, self.layer.folder, self.index, stamp, out)
        if out is not None:
            return read()
        return self.cache.get(array.chunk_path(self.index), read, keep_cached=keep_cached)


def load_block(request: RowRequest, block: StoredBlock, only_layer: bool) -> list[PendingWrite]:
    """Fetches the requested rows that a block holds. Many calls may run at once.

    A block of a table's oldest layer writes its rows at once. Any other returns them, for the
    caller to write in order, so that newer values end up on top.
    """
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
