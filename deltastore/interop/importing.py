"""Finds the tables, their row state and the dense state in another tool's checkpoint."""

import fnmatch
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from deltastore.errors import InvalidInputError
from deltastore.interop.foreign import Foreign, Path, Source
from deltastore.interop.weights import brief, common_start, find_weights
from deltastore.storage import Array, Ids
from deltastore.store import Progress, Selection, between, distinct, in_batches, to_ids
from deltastore.store.format import (
    ALIAS,
    FUSED_STATE_KEYS,
    IDENTITIES,
    MODEL,
    SORTED,
    TENSOR,
    WEIGHT,
    Column,
    Encoded,
    Slots,
    Table,
    Tagged,
    column_key,
    encode_tagged,
    weight_key,
)
from deltastore.store.write import LayerWriter, RowBuffer, TableWriter, window_rows

log = logging.getLogger("deltastore")

_TORCHREC_TABLE = re.compile(r"(.*\.)?(embedding_bags|embeddings)\.[^.]+")
_MANAGED = re.compile(r"(.*)_embedding_module\.\w+\.([^.]+)")


@dataclass
class _Table:
    """`keys` are the ids of a keyed table's rows. `splits` and `slots` are as in the schema."""

    columns: dict[str, Source]
    splits: dict[str, tuple[int, ...]] = field(default_factory=dict)
    keys: Ids | None = None
    slots: Slots | None = None

    @property
    def rows(self) -> int:
        return self.columns[WEIGHT].shape[0]

    @property
    def schema(self) -> Table:
        columns = {
            n: Column(s.dtype, s.shape[1:], self.splits.get(n, ())) for n, s in self.columns.items()
        }
        return Table(self.rows if self.keys is None else None, columns, self.slots)


@dataclass(frozen=True)
class ImportedModel:
    """`others` are the rest of the `state_dict`: what is no plain tensor, or is now a column."""

    tables: dict[str, _Table]
    dense: dict[str, Source]
    others: dict[str, Encoded]

    @staticmethod
    def of(foreign: Foreign, key: str | None, patterns: Sequence[str]) -> "ImportedModel":
        """`key` names the `state_dict` and `patterns` its tables, in place of a guess."""
        unused, values = dict(foreign.tensors), dict(foreign.values)  # Less what has been taken.
        paths = find_weights(unused, list(values), key)
        others = {name: values.pop(path)() for name, path in paths.items() if path in values}
        model = {name: unused.pop(path) for name, path in paths.items() if path in unused}
        keyed = foreign.contents.keyed if foreign.contents else []
        tables = {
            name: _Table({WEIGHT: model.pop(weight_key(name))})
            for name in _table_names(model, foreign, patterns)
        }
        for name, table in tables.items():
            ids = column_key(name, "ids" if name in keyed else "weight_id")
            if ids in model and model[ids].shape in ((table.rows,), (table.rows, 1)):
                table.keys = to_ids(model.pop(ids).whole().reshape(-1), ids)
            _take_momentum(name, table, _nearest_state(paths[weight_key(name)], foreign), unused)
            aliases = _take_identities(name, table, model)
            others |= {each: encode_tagged(alias, each) for each, alias in aliases.items()}
        ignored = [".".join(path) for path in [*unused, *values, *foreign.ignored]]
        if ignored:
            log.warning("Not imported, being neither model nor row state: %s", brief(ignored))
        return ImportedModel(tables, model, others)

    @property
    def schemas(self) -> dict[str, Table]:
        return {name: table.schema for name, table in self.tables.items()}

    def write(self, writer: LayerWriter, progress: Progress | None) -> None:
        total = sum(table.rows * table.schema.row_bytes for table in self.tables.values())
        out = TableWriter(writer, progress, total)
        for name, table in self.tables.items():
            _write_table(out, name, table)
        values = {key: Tagged(TENSOR, source.whole()) for key, source in self.dense.items()}
        encoded = {key: encode_tagged(value, key) for key, value in values.items()} | self.others
        writer.add_dense(0, {MODEL + key: value for key, value in encoded.items()})


def _table_names(model: dict[str, Source], foreign: Foreign, patterns: Sequence[str]) -> list[str]:
    """A wrong guess costs nothing: a model loads its tensors from either place."""
    matrices = [
        key.removesuffix(WEIGHT).removesuffix(".")
        for key, source in model.items()
        if key.rpartition(".")[2] == WEIGHT and len(source.shape) == 2 and source.shape[1]
    ]
    for pattern in patterns:
        if not fnmatch.filter(matrices, pattern):
            raise InvalidInputError(f"No table matches {pattern!r}. There are {brief(matrices)}.")
    if patterns:
        return [name for name in matrices if any(fnmatch.fnmatchcase(name, p) for p in patterns)]
    if foreign.contents is not None:
        return [name for name in matrices if name in foreign.contents.tables]
    return [name for name in matrices if _TORCHREC_TABLE.fullmatch(name)] or [
        name for name in matrices if column_key(name, "bias") not in model
    ]


def _nearest_state(weight: Path, foreign: Foreign) -> list[Path]:
    """The optimizer state that lies no nearer to another model's weight of the same name."""
    twins = [path for path in foreign.tensors if path[-1] == weight[-1] and path != weight]
    return [
        path
        for path in foreign.tensors
        if path[-3:-2] == ("state",)
        and all(len(common_start(path, weight)) >= len(common_start(path, each)) for each in twins)
    ]


def _take_momentum(
    name: str, table: _Table, candidates: Sequence[Path], tensors: dict[Path, Source]
) -> None:
    rows, dim = table.columns[WEIGHT].shape
    for column, key in FUSED_STATE_KEYS.items():
        ending = ("state", column_key(name, WEIGHT), f"{name.rpartition('.')[2]}.{key}")
        found = [path for path in candidates if path[-3:] == ending]
        if len(found) != 1:  # Of several, none is taken, and the warning lists them.
            continue
        (path,) = found
        shape = tensors[path].shape
        if shape in ((rows,), (rows, dim)):
            table.columns[column] = tensors.pop(path)
        elif len(shape) == 1:  # Row-wise state of a table that was sharded by columns?
            shards, rest = divmod(shape[0], rows or 1)
            if shards and not rest and not dim % shards:
                table.columns[column] = Source.of(tensors.pop(path).whole().reshape(shards, -1).T)
                table.splits[column] = tuple(range(0, dim + 1, dim // shards))


def _take_identities(name: str, table: _Table, model: dict[str, Source]) -> dict[str, Tagged]:
    """Turns a managed collision module's buffers into columns. Its input size is not recorded."""
    found = _MANAGED.fullmatch(name)
    if found is None:
        return {}
    module = f"{found[1]}_managed_collision_collection._managed_collision_modules.{found[2]}."
    aliases = {}
    for column in (IDENTITIES, "metadata", "runtime_meta"):
        key = f"{module}_hash_zch_{column}"
        if key in model:
            table.columns[column], aliases[key] = model.pop(key), Tagged(ALIAS, [name, column])
    if aliases:
        stored = model.get(f"{module}_hash_zch_bucket")
        size = table.rows // int(stored.whole().item()) if stored else 0
        table.slots = Slots(tuple(range(0, table.rows + 1, size)) if size else (), -1, None)
    mapping = f"{module}_mch_remapped_ids_mapping"
    if mapping in model:
        order = np.argsort(model.pop(mapping).whole())
        aliases[mapping] = Tagged(SORTED, [name, None])
        for key in [key for key in model if key.startswith(f"{module}_mch_")]:
            column = key.removeprefix(f"{module}_mch_").replace("sorted_raw_ids", IDENTITIES)
            table.columns[column] = Source.of(model.pop(key).whole()[order])
            aliases[key] = Tagged(SORTED, [name, column])
        edges = model[f"{module}_output_segments_tensor"].whole()
        table.slots = Slots(tuple(edges[edges >= 0].tolist()), np.iinfo(np.int64).max, None)
    return aliases


def _write_table(out: TableWriter, name: str, table: _Table) -> None:
    keys, columns = table.keys, table.columns
    if any(source.shape[:1] != (table.rows,) for source in columns.values()) or (
        keys is not None and len(distinct(keys)) != table.rows
    ):
        raise InvalidInputError(f"The columns and ids of table {name!r} differ in length.")
    if keys is not None and (keys[1:] < keys[:-1]).any():  # Only this needs the table in memory.
        order = np.argsort(keys)
        keys, columns = keys[order], {n: Source.of(s.whole()[order]) for n, s in columns.items()}
    ids = range(table.rows) if keys is None else keys

    def read(some: Selection, _: RowBuffer) -> dict[str, Array]:
        rows = range(table.rows)[between(ids, int(some[0]), int(some[-1]))]
        return {column: source.read(rows) for column, source in columns.items()}

    plan = out.writer.draft.plan_part(name, table.rows)
    out.write_part(plan, in_batches(ids, window_rows(plan.chunk_rows, plan.schema.row_bytes)), read)
