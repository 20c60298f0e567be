"""A version as one Zarr group: `<table>/<column>`, and `@model/<key>` for each dense tensor.

An export is a full layer, index included, so it imports again exactly and with every byte checked.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any
from urllib.parse import unquote

import msgspec
import numpy as np

from deltastore.errors import InvalidInputError
from deltastore.interop.foreign import Foreign, Path, Source
from deltastore.storage import (
    DTYPE_NAMES,
    Array,
    Encoding,
    Folder,
    ZarrArray,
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

_MODEL_GROUP = "@model"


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
    for name, array in arrays.items():
        dtype = str(array.attrs.get("dtype", array.dtype.name))
        if dtype not in DTYPE_NAMES or stored_name(dtype) != array.dtype.name:
            raise InvalidInputError(f"{name} in {path} has dtype {dtype}, which is not numeric.")
        group, _, column = unquote(name).rpartition("/")
        table = group.replace("/", ".")
        key: Path = (column_key(table, "weight_id" if column == "ids" else column),)
        if column in FUSED_STATE_KEYS:
            state = f"{table.rpartition('.')[2]}.{FUSED_STATE_KEYS[column]}"
            key = ("state", column_key(table, WEIGHT), state)
        tensors[key] = Source.reading(dtype, array.shape, partial(_rows, array, dtype))
    yield Foreign(tensors)


def _rows(array: Any, dtype: str, start: int, stop: int) -> Array:
    values = np.asarray(array[start:stop] if array.ndim else array[...])
    return in_native_order(values).view(numpy_dtype(dtype))
