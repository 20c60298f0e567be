"""Describes versions for users: their tags, whether they are abandoned, their tables and sizes."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from deltastore.errors import DamagedStoreError
from deltastore.store.format import MODEL, WEIGHT, ArrayType, Record, Table, weight_key
from deltastore.store.read.history import History
from deltastore.store.read.snapshot import Snapshot
from deltastore.store.results import ColumnInfo, TableInfo, Version

log = logging.getLogger("deltastore")


def not_abandoned(history: History, records: Sequence[Record]) -> set[int]:
    """The numbers of those that lead up to the last. Only a full version starts a new branch."""
    known = {record.number: record for record in records}
    found, oldest, last = set[int](), min(known), records[-1].number
    while last >= oldest:
        base = (known.get(last) or history.record(last)).base
        found.update(range(max(base, oldest), last + 1))
        if base <= oldest:
            break
        restored_from = (known.get(base) or history.record(base)).restored_from
        last = base - 1 if restored_from is None else restored_from
    return found & known.keys()


def describe(history: History, records: Sequence[Record]) -> list[Version]:
    """Damage elsewhere in the store must not keep a sound version from being listed or loaded."""
    if not records:
        return []
    try:
        tags = history.tags() if history.identity.format > 1 else None
        newest = history.newest(records[-1])
        live = not_abandoned(history, [*records, newest or records[-1]])
    except DamagedStoreError as error:
        log.warning("Tags and rollbacks are not shown, because %s", error)
        return [record.version() for record in records]
    return [
        dataclasses.replace(
            record.version(),
            abandoned=record.number not in live,
            tags=tags.of(record.number) if tags else (),
        )
        for record in records
    ]


def describe_table(table: Table) -> TableInfo:
    columns = {name: column.logical for name, column in table.columns.items()}
    return TableInfo(table.rows, {n: ColumnInfo(c.dtype, c.shape) for n, c in columns.items()})


def dense_tensors(snapshot: Snapshot) -> dict[str, ArrayType]:
    """Those of the model, by their keys in its `state_dict`."""
    dense = snapshot.dense()
    types = {key.removeprefix(MODEL): dense.tensor_type(key) for key in dense.keys(MODEL)}
    return {key: found for key, found in types.items() if found}


def model_shape(tables: Mapping[str, Table], dense: Mapping[str, ArrayType]) -> dict[str, object]:
    """What a server must know of a model to serve it. Precision and optimizers are not among it."""
    weights = {name: table.columns.get(WEIGHT) for name, table in tables.items()}
    shapes: dict[str, object] = {
        weight_key(name): (tables[name].rows, weight and weight.logical.shape)
        for name, weight in weights.items()
    }
    return shapes | {key: shape for key, (_, shape) in dense.items()}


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
    dense: dict[str, ArrayType]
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
        dense=dense_tensors(snapshot),
        dense_bytes=sum(pack.size + sum(pack.inherits.values()) for pack in packs),
        layers=len(snapshot.layers),
        requests=len(sizes),
        stored_bytes=sum(sizes),
    )
