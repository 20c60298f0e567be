"""Starts a store from a checkpoint in another format."""

import fnmatch
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from deltastore.errors import InvalidInputError
from deltastore.interop.foreign import Foreign, Path, Source
from deltastore.storage.arrays import Encoding
from deltastore.storage.dtypes import Array, Ids
from deltastore.storage.folder import Folder
from deltastore.store.arguments import to_ids
from deltastore.store.format import tagged_json as tree
from deltastore.store.format.records import LayerRef
from deltastore.store.format.schema import (
    FUSED_STATE_KEYS,
    IDENTITIES,
    WEIGHT,
    Column,
    Slots,
    Table,
    column_key,
)
from deltastore.store.format.tagged_json import Tagged
from deltastore.store.progress import Progress
from deltastore.store.read import dense
from deltastore.store.read.dense import ALIAS, SORTED, TENSOR
from deltastore.store.read.layer import build_manifest, seal_layer
from deltastore.store.read.pack import write_pack
from deltastore.store.selection import Selection
from deltastore.store.write.layer_writer import LayerWriter, plan_part
from deltastore.store.write.rewriting import WINDOW_BYTES

log = logging.getLogger("deltastore")

_CONTAINERS = ("model", "state_dict", "model_state_dict", "module")
_TORCHREC_TABLE = re.compile(r"(.*\.)?(embedding_bags|embeddings)\.[^.]+")
_MANAGED = re.compile(r"(.*)_embedding_module\.\w+\.([^.]+)")


@dataclass
class _Table:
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


def write_foreign(
    foreign: Foreign, patterns: Sequence[str], folder: Folder, path: str, progress: Progress | None
) -> LayerRef:
    """Writes a full layer. `patterns` name the tables, in place of the format or a guess."""
    unused = dict(foreign.tensors)
    model = _take_model(unused)
    tables = {
        name: _Table({WEIGHT: model.pop(column_key(name, WEIGHT))})
        for name in _table_names(model, foreign, patterns)
    }
    aliases: dict[str, Tagged] = {}
    for name, table in tables.items():
        for key in (column_key(name, "weight_id"), column_key(name, "ids")):
            if key in model and model[key].shape in ((table.rows,), (table.rows, 1)):
                table.keys = to_ids(model.pop(key).whole().reshape(-1), key)
        _take_momentum(name, table, unused)
        aliases |= _take_identities(name, table, model)
    if not tables and (matrices := [key for key, s in unused.items() if len(s.shape) == 2]):
        raise InvalidInputError(
            f"Found no table, and no state_dict that holds {'.'.join(matrices[0])!r}. "
            'Save one flat state_dict, at the top or under "model".'
        )
    if ignored := [".".join(key) for key in [*unused, *foreign.ignored]]:
        log.warning("Not imported, being neither model nor row state: %s", _brief(ignored))
    encoding, done = Encoding(), 0
    total = sum(table.rows * table.schema.row_bytes for table in tables.values())
    with LayerWriter(folder, path, encoding) as writer:
        for name, table in tables.items():
            plan = plan_part(encoding, name, table.schema, table.rows, ids=table.keys is not None)
            chunks = max(1, WINDOW_BYTES // (plan.part.chunk_rows * table.schema.row_bytes))
            for ids, columns in _windows(name, table, chunks * plan.part.chunk_rows):
                writer.drain()
                writer.append(plan, ids, columns)
                done += len(ids) * table.schema.row_bytes
                if progress:
                    progress(done, total)
        values = {key: Tagged(TENSOR, source.whole()) for key, source in model.items()} | aliases
        write_pack(writer, 0, {dense.MODEL + k: tree.encode(v, k) for k, v in values.items()})
        shares = [writer.finish()]
    schemas = {name: table.schema for name, table in tables.items()}
    return seal_layer(
        folder, path, build_manifest(encoding.codec, schemas, schemas, shares), shares
    )


def _take_model(tensors: dict[Path, Source]) -> dict[str, Source]:
    parents = {key[:-1] for key in tensors}
    found = sorted(parent for parent in parents if parent and parent[-1] in _CONTAINERS)
    if len(found) > 1 or not (found or () in parents):
        raise InvalidInputError(
            f"Expected one state_dict, at the top or under one of {list(_CONTAINERS)}, but found "
            f"tensors under {_brief(sorted('.'.join(parent) for parent in parents))}."
        )
    keys = [key for key in tensors if key[:-1] == (found[0] if found else ())]
    model = {key[-1].replace("_orig_mod.", ""): tensors.pop(key) for key in keys}
    if all(key.startswith("module.") for key in model):
        model = {key.removeprefix("module."): source for key, source in model.items()}
    return model


def _table_names(model: dict[str, Source], foreign: Foreign, patterns: Sequence[str]) -> list[str]:
    """A wrong guess costs nothing: a model loads its tensors from either place."""
    matrices = [
        key.removesuffix(WEIGHT).removesuffix(".")
        for key, source in model.items()
        if key.rpartition(".")[2] == WEIGHT and len(source.shape) == 2 and source.shape[1]
    ]
    for pattern in patterns:
        if not fnmatch.filter(matrices, pattern):
            raise InvalidInputError(f"No table matches {pattern!r}. There are {_brief(matrices)}.")
    if patterns:
        return [name for name in matrices if any(fnmatch.fnmatchcase(name, p) for p in patterns)]
    if foreign.tables is not None:
        return [name for name in matrices if name in foreign.tables]
    return [name for name in matrices if _TORCHREC_TABLE.fullmatch(name)] or [
        name for name in matrices if column_key(name, "bias") not in model
    ]


def _take_momentum(name: str, table: _Table, tensors: dict[Path, Source]) -> None:
    rows, dim = table.columns[WEIGHT].shape
    for column, key in FUSED_STATE_KEYS.items():
        ending = ("state", column_key(name, WEIGHT), f"{name.rpartition('.')[2]}.{key}")
        for path in [path for path in tensors if path[-3:] == ending][:1]:
            source = tensors[path]
            shards, rest = divmod(sum(source.shape[:1]), rows or 1)
            if source.shape in ((rows,), (rows, dim)):
                table.columns[column] = tensors.pop(path)
            elif len(source.shape) == 1 and shards and not rest and not dim % shards:
                table.columns[column] = Source.of(tensors.pop(path).whole().reshape(shards, -1).T)
                table.splits[column] = tuple(range(0, dim + 1, dim // shards))


def _take_identities(name: str, table: _Table, model: dict[str, Source]) -> dict[str, Tagged]:
    """Turns a managed collision module's buffers into columns. Its input size is not recorded."""
    if (found := _MANAGED.fullmatch(name)) is None:
        return {}
    module = f"{found[1]}_managed_collision_collection._managed_collision_modules.{found[2]}."
    aliases = {}
    for column in (IDENTITIES, "metadata", "runtime_meta"):
        if (key := f"{module}_hash_zch_{column}") in model:
            table.columns[column], aliases[key] = model.pop(key), Tagged(ALIAS, [name, column])
    if aliases:
        stored = model.get(f"{module}_hash_zch_bucket")
        size = table.rows // int(stored.whole().item()) if stored else 0
        table.slots = Slots(tuple(range(0, table.rows + 1, size)) if size else (), -1, None)
    if (mapping := f"{module}_mch_remapped_ids_mapping") in model:
        order = np.argsort(model.pop(mapping).whole())
        aliases[mapping] = Tagged(SORTED, [name, None])
        for key in [key for key in model if key.startswith(f"{module}_mch_")]:
            column = key.removeprefix(f"{module}_mch_").replace("sorted_raw_ids", IDENTITIES)
            table.columns[column] = Source.of(model.pop(key).whole()[order])
            aliases[key] = Tagged(SORTED, [name, column])
        edges = model[f"{module}_output_segments_tensor"].whole()
        table.slots = Slots(tuple(edges[edges >= 0].tolist()), np.iinfo(np.int64).max, None)
    return aliases


def _windows(name: str, table: _Table, size: int) -> Iterator[tuple[Selection, dict[str, Array]]]:
    keys, columns = table.keys, table.columns
    if any(source.shape[:1] != (table.rows,) for source in columns.values()) or (
        keys is not None and len(np.unique(keys)) != table.rows
    ):
        raise InvalidInputError(f"The columns and ids of table {name!r} differ in length.")
    if keys is not None and (keys[1:] < keys[:-1]).any():  # Only this needs the table in memory.
        order = np.argsort(keys)
        keys, columns = keys[order], {n: Source.of(s.whole()[order]) for n, s in columns.items()}
    for start in range(0, table.rows, size):
        stop = min(start + size, table.rows)
        values = {column: source.read(start, stop) for column, source in columns.items()}
        yield range(start, stop) if keys is None else keys[start:stop], values


def _brief(names: Sequence[str]) -> str:
    return f"{list(names[:6])}" + (f" and {len(names) - 6} more" if len(names) > 6 else "")
