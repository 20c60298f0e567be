"""Copies the wanted rows of one block to where they are wanted."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from deltastore.storage.dtypes import Array
from deltastore.store.layer import Layer
from deltastore.store.manifest import Part
from deltastore.store.schema import Span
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

    def ids(self) -> Selection:
        return self.layer.ids(self.table, self.part, self.index)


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
    taken, at, count = match(source.ids(), target.ids)
    writes = []
    for name, (out, have, want) in wanted.items() if count else ():
        array, stamp = layer.array(source.table, part, name), part.stamp(index, name)
        in_place = first and have == want and count == part.chunk_rows
        if in_place and isinstance(at, slice) and out[at].flags.c_contiguous:
            array.read(layer.folder, index, stamp, out[at])
            continue
        values = array.read(layer.folder, index, stamp)[taken]
        if have != want:
            start, stop = max(have[0], want[0]), min(have[1], want[1])
            values = values[:, start - have[0] : stop - have[0]]
            out = out[:, start - want[0] : stop - want[0]]
        if first:
            assign(out, at, values)
        else:
            writes.append((out, at, values))
    return writes
