"""A version as one Zarr group: `<table>/<column>`, and `@model/<key>` for each dense tensor."""

import json

from deltastore.storage.arrays import Encoding, ZarrArray, group_metadata
from deltastore.storage.dtypes import Array
from deltastore.storage.folder import Folder
from deltastore.storage.names import segment
from deltastore.storage.parallel import stream
from deltastore.store.compaction import Progress, write_whole
from deltastore.store.dense import MODEL, DenseState
from deltastore.store.snapshot import Snapshot

_MODEL_GROUP = "@model"


def export_zarr(snapshot: Snapshot, folder: Folder, path: str, progress: Progress | None) -> None:
    encoding, record = Encoding(), snapshot.record
    write_whole(snapshot, folder, path, encoding, progress)
    dense = DenseState(snapshot.layers[-1])
    tensors = (
        (f"{path}/{_MODEL_GROUP}/{segment(key.removeprefix(MODEL))}", dense.tensor(key))
        for key in dense.keys(MODEL)
        if dense.tensor_type(key)
    )
    written = list(stream(lambda item: _write_array(folder, *item, encoding), tensors))
    about = {"version": record.number, "step": record.step, "extra": record.extra}
    group = f"{path}/{_MODEL_GROUP}/zarr.json"
    folder.put(group, group_metadata(json.dumps(about).encode()))
    folder.sync([*written, group])


def _write_array(folder: Folder, path: str, values: Array, encoding: Encoding) -> str:
    rows = values if values.ndim else values[None]
    step = encoding.chunk_rows(len(rows), rows[:1].nbytes)
    array = ZarrArray(path, values.dtype.name, values.shape, step, encoding.codec)
    for start in range(0, len(rows) if values.size else 0, step):
        array.write(folder, start // step, rows[start : start + step])
    folder.put(array.metadata_path, array.metadata())
    return array.metadata_path
