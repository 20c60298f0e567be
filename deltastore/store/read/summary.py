"""What a version holds, and what it costs to restore."""

from dataclasses import dataclass
from functools import partial

from deltastore.store.format import Table
from deltastore.store.read.snapshot import Snapshot
from deltastore.store.read.standing import describe
from deltastore.store.version import Version


@dataclass(frozen=True)
class TableSummary:
    """`bytes` is the size in memory, and `stored_bytes` what a restore reads for it."""

    schema: Table
    rows: int
    bytes: int
    stored_bytes: int


@dataclass(frozen=True)
class Summary:
    kind: str
    version: Version
    tables: dict[str, TableSummary]
    dense_bytes: int
    layers: int
    requests: int
    stored_bytes: int


def summarize(snapshot: Snapshot) -> Summary:
    return snapshot.retrying(partial(_summarize, snapshot))


def _summarize(snapshot: Snapshot) -> Summary:
    last = snapshot.layers[-1]
    last.indexes(last.manifest.indexes)  # All at once.
    packs = [last.pack(rank) for rank in last.pack_ranks]
    sizes = [layer.ref.manifest_bytes for layer in snapshot.layers]
    sizes += [index.size for layer in snapshot.layers for index in layer.manifest.indexes]
    sizes += [size for pack in packs for size in (*pack.object_sizes, *pack.inherits.values())]
    tables = {}
    for name, schema in snapshot.tables.items():
        parts = [p for layer in snapshot.layers_of(name) for p in layer.parts(name)]
        chunks = [size for part in parts for block in part.blocks for size, _ in block.stamps]
        rows = snapshot.count(name)
        tables[name] = TableSummary(schema, rows, rows * schema.row_bytes, sum(chunks))
        sizes += chunks
    assert snapshot.history is not None
    return Summary(
        kind=snapshot.history.identity.kind,
        version=describe(snapshot.history, [snapshot.record])[0],
        tables=tables,
        dense_bytes=sum(pack.size + sum(pack.inherits.values()) for pack in packs),
        layers=len(snapshot.layers),
        requests=len(sizes),
        stored_bytes=sum(sizes),
    )
