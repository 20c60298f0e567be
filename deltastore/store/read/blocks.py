"""Copies the wanted rows of one block to where they are wanted."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from deltastore.storage.dtypes import Array
from deltastore.store.format.manifest import DELETED, IDS, Part
from deltastore.store.format.schema import Span
from deltastore.store.read.chunk_cache import ChunkCache
from deltastore.store.read.layer import Layer
from deltastore.store.selection import Positions, Selection, assign, match


@dataclass(frozen=True)
class Target:
    """Asks for some rows of a table. `out` has one array per wanted column, and a row per id."""

    table: str
    ids: Selection
    out: Mapping[str, Array]
    spans: Mapping[str, Span | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Source:
    """One block of one layer."""

    layer: Layer
    table: str
    part: Part
    index: int
    cache: ChunkCache

    def ids(self, *, again: bool = False) -> Selection:
        """Consecutive ones cost no request."""
        block, rows = self.part.blocks[self.index], self.part.rows_in(self.index)
        if self.part.is_consecutive(self.index):
            return range(block.first, block.last + 1)
        name = DELETED if DELETED in self.part.arrays else IDS
        ids = self.chunk(name, again=again)[:rows]
        if (ids[0], ids[-1]) != (block.first, block.last) or (ids[1:] <= ids[:-1]).any():
            path = self.layer.array(self.table, self.part, name).chunk_path(self.index)
            raise self.layer.folder.damaged(path, "holds ids that its index does not")
        return ids

    def chunk(self, name: str, out: Array | None = None, *, again: bool = False) -> Array:
        """One array's whole chunk. `again` says that it will soon be wanted once more."""
        array = self.layer.array(self.table, self.part, name)
        stamp = self.part.stamp(self.index, name)
        read = partial(array.read, self.layer.folder, self.index, stamp, out)
        if out is not None:
            return read()
        return self.cache.get(array.chunk_path(self.index), read, again=again)


def load_block(target: Target, source: Source, alone: bool) -> list[tuple[Array, Positions, Array]]:
    """Fetches one block. Returns the writes that must wait for those of older layers."""
    layer, part, index = source.layer, source.part, source.index
    entry = layer.manifest.tables[source.table]
    first, wanted = entry.whole or alone, {}
    for name, out in target.out.items():
        if name in part.arrays:
            column = entry.schema.columns[name]
            width = (0, sum(column.shape[:1]))
            have, want = part.arrays[name] or width, target.spans.get(name) or width
            if have == want or max(have[0], want[0]) < min(have[1], want[1]):
                wanted[name] = (out, have, want)
    if not wanted:
        return []
    again = part.blocks[index].last > target.ids[-1]  # The next window goes on from there.
    taken, at, count = match(source.ids(again=again), target.ids)
    writes = []
    for name, (out, have, want) in wanted.items() if count else ():
        in_place = first and have == want and count == part.chunk_rows
        if in_place and isinstance(at, slice) and out[at].flags.c_contiguous:
            source.chunk(name, out[at])
            continue
        values = source.chunk(name, again=again)[taken]
        if have != want:
            start, stop = max(have[0], want[0]), min(have[1], want[1])
            values = values[:, start - have[0] : stop - have[0]]
            out = out[:, start - want[0] : stop - want[0]]
        if first:
            assign(out, at, values)
        else:
            writes.append((out, at, values))
    return writes
