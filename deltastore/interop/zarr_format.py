"""A version as one Zarr group: `<table>/<column>`, and `@model/<key>` for each dense tensor.

An export is a full layer, index included, so it imports again exactly and with every byte checked.
"""

import contextlib
import logging
import math
import operator
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any
from urllib.parse import unquote

import msgspec
import numpy as np

from deltastore.errors import InvalidInputError
from deltastore.interop.foreign import Foreign, Path, Source
from deltastore.storage import (
    DTYPE_NAMES,
    MAX_CHUNK_BYTES,
    Array,
    Encoding,
    Folder,
    ZarrArray,
    ceil_div,
    group_metadata,
    in_native_order,
    map_in_threads,
    numpy_dtype,
    path_segment,
    stored_name,
)
from deltastore.store import Progress
from deltastore.store.format import (
    FUSED_STATE_KEYS,
    MAX_MANIFEST_BYTES,
    MAX_RECORD_BYTES,
    MODEL,
    WEIGHT,
    Kind,
    Record,
    column_key,
    parse_checked,
    parse_document,
    with_checksum,
)
from deltastore.store.read import Snapshot
from deltastore.store.write import Transaction, copy_version, draft_of_copy

log = logging.getLogger("deltastore")

_MODEL_GROUP = "@model"
_ROOT_OF_EXPORT = re.compile(
    rb'\{"zarr_format":3,"node_type":"group","attributes":\{"codec":"\w+","tables"'
)
_MOST_FILLED_BYTES = 4 << 30


class _Origin(msgspec.Struct):
    """Where an export came from. `record.layer` describes the export itself."""

    kind: Kind
    record: Record


class _About(msgspec.Struct):
    version: int
    step: int
    extra: Any
    origin: msgspec.Raw


class _Group(msgspec.Struct):
    attributes: _About


def export(snapshot: Snapshot, folder: Folder, path: str, progress: Progress | None) -> None:
    encoding, record = Encoding(), snapshot.record
    draft = draft_of_copy(snapshot, path, encoding, format=1)  # Plain arrays, for any reader.
    with Transaction(folder, draft) as transaction:
        copy_version(snapshot, transaction.writer, progress)
        layer = transaction.seal()
    dense = snapshot.dense(prefetch=MODEL)
    tensors = (
        (f"{path}/{_MODEL_GROUP}/{path_segment(key.removeprefix(MODEL))}", dense.tensor(key))
        for key in dense.keys(MODEL)
        if dense.tensor_type(key)
    )
    written = list(map_in_threads(lambda item: _write_array(folder, *item, encoding), tensors))
    assert snapshot.history is not None
    layer = msgspec.structs.replace(layer, name=record.layer.name)
    origin = _Origin(snapshot.history.identity.kind, msgspec.structs.replace(record, layer=layer))
    about = _About(
        record.number, record.step, record.extra, msgspec.Raw(with_checksum(origin).strip())
    )
    group = f"{path}/{_MODEL_GROUP}/zarr.json"
    folder.put(group, group_metadata(msgspec.json.encode(about)))
    folder.sync([*written, group])


def _write_array(folder: Folder, path: str, values: Array, encoding: Encoding) -> str:
    rows = values if values.ndim else values[None]
    step = encoding.chunk_rows(len(rows), rows[:1].nbytes)
    array = ZarrArray(path, values.dtype.name, values.shape, step, encoding.codec)
    for start in range(0, len(rows) if values.size else 0, step):
        pieces, _ = array.encode(rows[start : start + step])
        folder.put(array.chunk_path(start // step), *pieces)
    folder.put(array.metadata_path, array.metadata())
    return array.metadata_path


def open_own_export(folder: Folder, path: str) -> tuple[Kind, Snapshot] | None:
    """The kind of store that an export came from, and its version. None for any other group."""
    group = f"{path}/{_MODEL_GROUP}/zarr.json"
    data = folder.get(group, 3 * MAX_RECORD_BYTES)
    if data is None:
        if _ROOT_OF_EXPORT.match(folder.get(f"{path}/zarr.json", MAX_MANIFEST_BYTES) or b""):
            raise InvalidInputError(
                f"{path} in {folder} is an export that lacks {group}. Copy all of it again."
            )
        return None
    sealed = bytes(parse_document(folder, group, data, _Group).attributes.origin) + b"\n"
    origin = parse_checked(folder, group, sealed, _Origin)
    return origin.kind, Snapshot.of_export(folder, path, origin.record)


@contextlib.contextmanager
def read(folder: Folder, path: str, allow_pickle: bool) -> Iterator[Foreign]:
    """Any other group. One that has a `weight` array is a table, and other arrays are dense."""
    import zarr

    try:
        url, options = folder.locate(path)
        members = zarr.open_group(url, mode="r", storage_options=options).members(max_depth=None)
        arrays = {name: node for name, node in members if isinstance(node, zarr.Array)}
    except (OSError, ValueError):
        raise InvalidInputError(f"{path} in {folder} cannot be read as a Zarr group.") from None
    tensors: dict[Path, Source] = {}
    _check_absent_chunks(folder, path, arrays)
    for name, array in arrays.items():
        dtype = str(array.attrs.get("dtype", array.dtype.name))
        if dtype not in DTYPE_NAMES or stored_name(dtype) != array.dtype.name:
            raise InvalidInputError(f"{name!r} in {path} has dtype {dtype}, which is not numeric.")
        group, _, column = unquote(name).rpartition("/")
        table = group.replace("/", ".")
        key: Path = (column_key(table, "weight_id" if column == "ids" else column),)
        if column in FUSED_STATE_KEYS:
            state = f"{table.rpartition('.')[2]}.{FUSED_STATE_KEYS[column]}"
            key = ("state", column_key(table, WEIGHT), state)
        tensors[key] = Source.reading(dtype, array.shape, partial(_rows, array, dtype))
    yield Foreign(tensors)


def _check_absent_chunks(folder: Folder, path: str, arrays: Mapping[str, Any]) -> None:
    """Zarr leaves out a chunk that has only the fill value. A copy that was cut looks the same."""
    filled = 0
    for name, array in arrays.items():
        shape, chunk, item = array.shape or (1,), array.chunks or (1,), array.dtype.itemsize
        if max(math.prod(shape[1:]), math.prod(chunk)) * item > MAX_CHUNK_BYTES:
            raise InvalidInputError(f"{name!r} in {path} has rows or chunks of over 1 GiB.")
        if not math.prod(shape):
            continue
        grid = list(map(ceil_div, shape, chunk))
        in_grid = (
            at
            for at in _stored_chunks(folder, f"{path}/{name}", array)
            if all(map(operator.lt, at, grid))
        )
        per_row = Counter(at[0] if at else 0 for at in in_grid)
        filled += min(array.nbytes, (math.prod(grid) - per_row.total()) * math.prod(chunk) * item)
        if filled > _MOST_FILLED_BYTES:
            raise InvalidInputError(
                f"{name!r} in {path} has the shape {list(shape)}, and lacks chunks for most of "
                "that. An import fills in at most 4 GiB."
            )
        whole = [at for at, count in per_row.items() if count == math.prod(grid[1:])]
        rows = shape[0] - sum(min(chunk[0], shape[0] - at * chunk[0]) for at in whole)
        if rows:
            log.warning(
                "%r lacks chunks, so %d of its %d rows get Zarr's fill value, %s.",
                *(name, rows, shape[0], array.fill_value),
            )


def _stored_chunks(folder: Folder, path: str, array: Any) -> Iterator[tuple[int, ...]]:
    """Their places in the grid of chunks. A shard's index says which of its own it has."""
    for key, size in folder.sizes(path).items():
        found = re.fullmatch(r"c?([\d./]*)", key.removeprefix(f"{path}/"))
        at = tuple(map(int, re.findall(r"\d+", found[1]))) if found else None
        if at is None or len(at) not in (array.ndim, array.ndim or 1):
            continue
        if not array.shards:
            yield at
            continue
        inner = list(map(ceil_div, array.shards, array.chunks))
        sharding = array.metadata.codecs[0].to_dict()["configuration"]  # As the Zarr spec has it.
        length = 16 * math.prod(inner)
        checksum = 4 * (len(sharding["index_codecs"]) > 1)
        start = 0 if sharding["index_location"] == "start" else max(0, size - length - checksum)
        index = folder.require_range(key, start, length)
        if len(index) != length:
            raise InvalidInputError(f"{key!r} in {folder} is truncated.")
        present = np.argwhere(np.frombuffer(index, "<i8")[::2].reshape(inner) != -1)
        yield from map(tuple, (present + np.multiply(at, inner)).tolist())


def _rows(array: Any, dtype: str, start: int, stop: int) -> Array:
    values = np.asarray(array[start:stop] if array.ndim else array[...])
    return in_native_order(values).view(numpy_dtype(dtype))
