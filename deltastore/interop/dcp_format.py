"""`torch.distributed.checkpoint` (DCP), piece by piece. Its own writer wants whole tensors."""

import contextlib
import io
import pickle
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from deltastore.errors import DeltaStoreError, InvalidInputError, UnsupportedError
from deltastore.interop import torch_format
from deltastore.interop.foreign import Foreign, Path, Source
from deltastore.interop.state_dict import (
    Stream,
    column_stream,
    model_streams,
    other_values,
    with_progress,
)
from deltastore.storage import Array, Folder, numpy_dtype
from deltastore.store import Progress
from deltastore.store.format import FUSED_STATE_KEYS, MODEL, WEIGHT, column_key
from deltastore.store.read import Snapshot
from deltastore.tables import revive, to_numpy, to_torch

_METADATA = ".metadata"
_MAX_METADATA_BYTES = 1 << 30
_SAFE = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "BytesStorageMetadata", "ChunkStorageMetadata"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, v in vars(torch).items() if isinstance(v, torch.dtype))},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
    "collections": {"OrderedDict"},
}


def export(snapshot: Snapshot, folder: Folder, path: str, progress: Progress | None) -> None:
    dense = snapshot.dense(prefetch=MODEL)
    model = model_streams(snapshot, dense)
    nested = {("model", key): stream for key, stream in model.items()} | _optimizer(snapshot)
    others = {
        ("model", key): dense.value(MODEL + key, revive) for key in other_values(dense, model)
    }
    paths = {".".join(key): key for key in [*nested, *others]}
    metadata = dcp.Metadata({}, planner_data=paths, storage_data={}, version="1.0.0")
    streams = with_progress({".".join(key): stream for key, stream in nested.items()}, progress)
    with folder.open(f"{path}/__0_0.distcp", "wb") as file:
        end = 0

        def write(index: dcp.MetadataIndex, value: Any) -> None:
            nonlocal end
            buffer = io.BytesIO()
            torch.save(value, buffer)
            file.write(buffer.getbuffer())
            metadata.storage_data[index] = _StorageInfo("__0_0.distcp", end, buffer.tell())
            end += buffer.tell()

        for key, stream in streams.items():
            chunks, row = [], 0
            for piece in stream.pieces():
                offsets = torch.Size([row, *[0] * piece.ndim][: piece.ndim])
                chunks.append(dcp.ChunkStorageMetadata(offsets, torch.Size(piece.shape)))
                write(dcp.MetadataIndex(key, offsets), to_torch(np.array(piece)))
                row += len(piece) if piece.ndim else 0
            properties = dcp.TensorProperties(getattr(torch, stream.dtype))
            entry = dcp.TensorStorageMetadata(properties, torch.Size(stream.shape), chunks)
            metadata.state_dict_metadata[key] = entry
        for nested_key, value in others.items():
            metadata.state_dict_metadata[".".join(nested_key)] = dcp.BytesStorageMetadata()
            write(dcp.MetadataIndex(".".join(nested_key)), value)
    folder.put(f"{path}/{_METADATA}", pickle.dumps(metadata))
    folder.sync([f"{path}/{_METADATA}"])


def _optimizer(snapshot: Snapshot) -> dict[Path, Stream]:
    """As `fused_optimizer.state_dict()` has it: a column shard's row-wise state after another's."""

    def split_pieces(stream: Stream) -> Iterator[Array]:
        return (piece[:, at] for at in range(stream.shape[1]) for piece in stream.pieces())

    streams: dict[Path, Stream] = {}
    for table, schema in snapshot.tables.items():
        for name in schema.columns.keys() & FUSED_STATE_KEYS.keys():
            stream = column_stream(snapshot, table, name)
            if schema.columns[name].splits:
                shape = (stream.shape[0] * stream.shape[1],)
                stream = Stream(stream.dtype, shape, partial(split_pieces, stream))
            key = f"{table.rpartition('.')[2]}.{FUSED_STATE_KEYS[name]}"
            streams["optimizer", "state", column_key(table, WEIGHT), key] = stream
    return streams


@contextlib.contextmanager
def read(folder: Folder, path: str, allow_pickle: bool) -> Iterator[Foreign]:
    data = folder.get(f"{path}/{_METADATA}", _MAX_METADATA_BYTES)
    try:
        unpickler = pickle.Unpickler if allow_pickle else _Restricted
        metadata = unpickler(io.BytesIO(data or b"")).load()
        entries, paths = metadata.state_dict_metadata.items(), metadata.planner_data or {}
    except DeltaStoreError:
        raise
    except Exception:
        raise InvalidInputError(f"{path} has no readable {_METADATA}. Is it DCP's?") from None
    reader = _Reader(folder, path, metadata.storage_data, allow_pickle)
    tensors, ignored, step = {}, [], None
    for key, entry in entries:
        nested = tuple(map(str, paths.get(key, [key])))
        if isinstance(entry, dcp.TensorStorageMetadata):
            dtype = str(entry.properties.dtype).removeprefix("torch.")
            tensors[nested] = Source(
                dtype, tuple(entry.size), partial(reader.rows, key, entry, dtype)
            )
        elif key == "step":
            step = reader.load(dcp.MetadataIndex(key))
        else:
            ignored.append(nested)
    yield Foreign(tensors, step=step, ignored=ignored)


class _Restricted(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _SAFE.get(module, ()):
            raise torch_format.needs_pickle(_METADATA)
        return super().find_class(module, name)


class _Reader:
    """Holds the pieces that the last range of rows touched: DCP can only read a piece whole."""

    def __init__(self, folder: Folder, path: str, places: Any, allow_pickle: bool) -> None:
        self._folder, self._path, self._places, self._allow = folder, path, places, allow_pickle
        self._held: dict[dcp.MetadataIndex, Array] = {}

    def rows(self, key: str, entry: Any, dtype: str, start: int, stop: int) -> Array:
        if not entry.size:
            return to_numpy(self.load(dcp.MetadataIndex(key, [])))
        chunks = {
            dcp.MetadataIndex(key, chunk.offsets): chunk
            for chunk in entry.chunks
            if max(start, chunk.offsets[0]) < min(stop, chunk.offsets[0] + chunk.sizes[0])
        }
        self._held = {index: piece for index, piece in self._held.items() if index in chunks}
        out, filled = np.empty((stop - start, *entry.size[1:]), numpy_dtype(dtype)), 0
        for index, chunk in chunks.items():
            if index not in self._held:
                self._held[index] = to_numpy(self.load(index))
            top, *corner = chunk.offsets
            piece = self._held[index][max(start - top, 0) : stop - top]
            box = zip([max(top - start, 0), *corner], piece.shape, strict=True)
            out[tuple(slice(at, at + size) for at, size in box)] = piece
            filled += piece.size
        if filled != out.size:
            raise InvalidInputError(f"{self._path} lacks some shards of {key!r}.")
        return out

    def load(self, index: dcp.MetadataIndex) -> Any:
        place = self._places[index]
        if "/" in place.relative_path or getattr(place, "transform_descriptors", None):
            raise UnsupportedError(f"{self._path} uses DCP extensions. Save it without them.")
        with self._folder.open(f"{self._path}/{place.relative_path}", "rb") as file:
            file.seek(place.offset)
            data = io.BytesIO(file.read(place.length))
        return torch_format.load(data, f"{index.fqn} in {place.relative_path}", self._allow)
