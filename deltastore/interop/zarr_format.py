"""A version as one Zarr group: `<table>/<column>`, and `@model/<key>` for each dense tensor.

An export is a full layer, index included, so it imports again exactly and with every byte checked.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import unquote

import msgspec
import numpy as np

from deltastore.errors import InvalidInputError
from deltastore.interop.foreign import Foreign, Path, Source
from deltastore.storage import dtypes
from deltastore.storage.arrays import Encoding, ZarrArray, group_metadata
from deltastore.storage.dtypes import Array
from deltastore.storage.folder import Folder
from deltastore.storage.names import segment
from deltastore.storage.parallel import stream
from deltastore.store.format.records import (
    MAX_RECORD_BYTES,
    Kind,
    LayerRef,
    Record,
    parse,
    seal,
    unseal,
)
from deltastore.store.format.schema import FUSED_STATE_KEYS, WEIGHT, column_key
from deltastore.store.progress import Progress
from deltastore.store.read.dense import MODEL
from deltastore.store.read.layer import Layer
from deltastore.store.read.snapshot import Snapshot
from deltastore.store.write.rewriting import write_whole

_MODEL_GROUP = "@model"


class _Origin(msgspec.Struct):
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
    layer = write_whole(snapshot, folder, path, encoding, progress)
    dense = snapshot.dense(MODEL)
    tensors = (
        (f"{path}/{_MODEL_GROUP}/{segment(key.removeprefix(MODEL))}", dense.tensor(key))
        for key in dense.keys(MODEL)
        if dense.tensor_type(key)
    )
    written = list(stream(lambda item: _write_array(folder, *item, encoding), tensors))
    assert snapshot.history is not None
    layer = msgspec.structs.replace(layer, name=record.layer.name)
    origin = _Origin(snapshot.history.identity.kind, msgspec.structs.replace(record, layer=layer))
    about = _About(record.number, record.step, record.extra, msgspec.Raw(seal(origin).strip()))
    group = f"{path}/{_MODEL_GROUP}/zarr.json"
    folder.put(group, group_metadata(msgspec.json.encode(about)))
    folder.sync([*written, group])


def _write_array(folder: Folder, path: str, values: Array, encoding: Encoding) -> str:
    rows = values if values.ndim else values[None]
    step = encoding.chunk_rows(len(rows), rows[:1].nbytes)
    array = ZarrArray(path, values.dtype.name, values.shape, step, encoding.codec)
    for start in range(0, len(rows) if values.size else 0, step):
        array.write(folder.put, start // step, rows[start : start + step])
    folder.put(array.metadata_path, array.metadata())
    return array.metadata_path


@dataclass(frozen=True)
class OwnExport:
    kind: Kind
    step: int
    extra: Any
    snapshot: Snapshot

    def copy(self, store: Folder, path: str, progress: Progress | None) -> LayerRef:
        return write_whole(self.snapshot, store, path, Encoding(), progress)


def open_own_export(folder: Folder, path: str) -> OwnExport | None:
    group = f"{path}/{_MODEL_GROUP}/zarr.json"
    if (data := folder.get(group, 3 * MAX_RECORD_BYTES)) is None:
        return None
    sealed = bytes(parse(folder, group, data, _Group).attributes.origin) + b"\n"
    origin = unseal(folder, group, sealed, _Origin)
    record = origin.record
    snapshot = Snapshot(record, [Layer.open(folder, record.layer, path)])
    return OwnExport(origin.kind, record.step, record.extra, snapshot)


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
        if dtype not in dtypes.NAMES or dtypes.stored_name(dtype) != array.dtype.name:
            raise InvalidInputError(f"{name} in {path} has dtype {dtype}, which is not numeric.")
        group, _, column = unquote(name).rpartition("/")
        table = group.replace("/", ".")
        key: Path = (column_key(table, "weight_id" if column == "ids" else column),)
        if column in FUSED_STATE_KEYS:
            state = f"{table.rpartition('.')[2]}.{FUSED_STATE_KEYS[column]}"
            key = ("state", column_key(table, WEIGHT), state)
        tensors[key] = Source(dtype, array.shape, partial(_rows, array, dtype))
    yield Foreign(tensors)


def _rows(array: Any, dtype: str, start: int, stop: int) -> Array:
    values = np.asarray(array[start:stop] if array.ndim else array[...])
    return dtypes.native(values).view(dtypes.numpy_dtype(dtype))
