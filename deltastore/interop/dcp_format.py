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
from torch.distributed.checkpoint._nested_dict import unflatten_state_dict
from torch.distributed.checkpoint.filesystem import _StorageInfo

from deltastore.devices import to_numpy, to_torch
from deltastore.errors import DeltaStoreError, InvalidInputError, UnsupportedError
from deltastore.interop import torch_format, unpickling
from deltastore.interop.dcp_entries import CONTENTS, Entries
from deltastore.interop.foreign import EXTRA_STATE, STEP_KEYS, Contents, Foreign, Path, Source
from deltastore.interop.state_dict import with_progress
from deltastore.storage import Array, Folder, numpy_dtype
from deltastore.store import Progress
from deltastore.store.format import MODEL, Encoded
from deltastore.store.read import Snapshot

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
    snapshot.dense(prefetch=MODEL)
    entries = Entries.of(snapshot)
    metadata = dcp.Metadata({}, planner_data=entries.paths, storage_data={}, version="1.0.0")
    streams = with_progress(entries.tensors, progress)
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
            for piece in stream.pieces(stream.rows):
                offsets = torch.Size([row, *[0] * piece.ndim][: piece.ndim])
                chunks.append(dcp.ChunkStorageMetadata(offsets, torch.Size(piece.shape)))
                write(dcp.MetadataIndex(key, offsets), to_torch(np.array(piece)))
                row += len(piece) if piece.ndim else 0
            properties = dcp.TensorProperties(getattr(torch, stream.dtype))
            entry = dcp.TensorStorageMetadata(properties, torch.Size(stream.shape), chunks)
            metadata.state_dict_metadata[key] = entry
        for key, value in entries.values.items():
            metadata.state_dict_metadata[key] = dcp.BytesStorageMetadata()
            write(dcp.MetadataIndex(key), value)
    folder.put(f"{path}/{_METADATA}", pickle.dumps(metadata))
    folder.sync([f"{path}/{_METADATA}"])


@contextlib.contextmanager
def read(folder: Folder, path: str, allow_pickle: bool) -> Iterator[Foreign]:
    data = folder.get(f"{path}/{_METADATA}", _MAX_METADATA_BYTES)
    try:
        unpickler = pickle.Unpickler if allow_pickle else _Restricted
        metadata = unpickler(io.BytesIO(data or b"")).load()
        entries, paths = dict(metadata.state_dict_metadata), metadata.planner_data or {}
    except DeltaStoreError:
        raise
    except Exception:
        raise InvalidInputError(f"{path} has no readable {_METADATA}. Is it DCP's?") from None
    reader = _Reader(folder, path, metadata.storage_data, allow_pickle)
    tensors: dict[Path, Source] = {}
    extra_states: dict[Path, dict[str, Any]] = {}  # Each one's flat keys, with their paths in it.
    ignored = []
    for key, entry in entries.items():
        nested = tuple(paths.get(key, [key]))
        names = tuple(map(str, nested))
        ends = [at for at, name in enumerate(names, 1) if name.endswith(EXTRA_STATE)]
        if ends:
            inside = (EXTRA_STATE, *nested[ends[0] :])
            extra_states.setdefault(names[: ends[0]], {})[key] = inside
        elif isinstance(entry, dcp.TensorStorageMetadata):
            tensors[names] = reader.source(key, entry)
        elif key not in (*STEP_KEYS, CONTENTS):
            ignored.append(names)

    def value(key: str) -> Any:
        if isinstance(entries[key], dcp.TensorStorageMetadata):
            return to_torch(reader.source(key, entries[key]).whole())
        return reader.load(dcp.MetadataIndex(key))

    def extra_state(path: Path) -> Encoded:
        flat = {key: value(key) for key in extra_states[path]}
        state = unflatten_state_dict(flat, extra_states[path])[EXTRA_STATE]
        return torch_format.encode(state, ".".join(path))

    values = {each: partial(extra_state, each) for each in extra_states}
    step = next((value(key) for key in STEP_KEYS if key in entries), None)
    contents = Contents.parse(value(CONTENTS)) if CONTENTS in entries else None
    yield Foreign(tensors, values, ignored, step, contents)


class _Restricted(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _SAFE.get(module, ()):
            raise unpickling.needs_pickle(_METADATA, f"{module}.{name}")
        return super().find_class(module, name)


class _Reader:
    """Holds the pieces that the last range of rows touched: DCP can only read a piece whole."""

    def __init__(self, folder: Folder, path: str, places: Any, allow_pickle: bool) -> None:
        self._folder, self._path, self._places, self._allow = folder, path, places, allow_pickle
        self._held: dict[dcp.MetadataIndex, Array] = {}

    def source(self, key: str, entry: Any) -> Source:
        dtype = str(entry.properties.dtype).removeprefix("torch.")
        return Source.reading(dtype, tuple(entry.size), partial(self._rows, key, entry, dtype))

    def _rows(self, key: str, entry: Any, dtype: str, start: int, stop: int) -> Array:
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
        return unpickling.load(data, f"{index.fqn} in {place.relative_path}", self._allow)
