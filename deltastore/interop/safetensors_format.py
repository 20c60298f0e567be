"""safetensors: a length, a JSON header, then raw tensors. Its own library cannot stream."""

import contextlib
import json
import logging
import math
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO

import numpy as np

from deltastore.errors import InvalidInputError, UnsupportedError
from deltastore.interop.foreign import Foreign, Source
from deltastore.interop.state_dict import model_streams, other_values, with_progress
from deltastore.storage import Array, Folder, as_bytes, numpy_dtype
from deltastore.store import Progress
from deltastore.store.format import MALFORMED, MODEL
from deltastore.store.read import Snapshot

log = logging.getLogger("deltastore")

_CODES = {
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}
_MAX_HEADER_BYTES = 100_000_000


def export(snapshot: Snapshot, folder: Folder, path: str, progress: Progress | None) -> None:
    dense = snapshot.dense(prefetch=MODEL)
    streams = with_progress(model_streams(snapshot, dense), progress)
    left_out = other_values(dense, streams)
    if left_out:
        log.warning("safetensors holds only tensors, so %s are left out.", left_out)
    # The widest elements first, so that every tensor is aligned for a reader that maps the file.
    keys = sorted(streams, key=lambda key: -numpy_dtype(streams[key].dtype).itemsize)
    about = {"format": "pt", "step": str(snapshot.record.step)}
    header: dict[str, object] = {
        "__metadata__": {**about, "tables": json.dumps(list(snapshot.tables))}
    }
    end = 0
    for key in keys:
        stream = streams[key]
        if stream.dtype not in _CODES:
            raise UnsupportedError(f"safetensors has no {stream.dtype}, for {key!r}. Use zarr.")
        offsets = [end, end + stream.bytes]
        end += stream.bytes
        header[key] = {
            "dtype": _CODES[stream.dtype],
            "shape": stream.shape,
            "data_offsets": offsets,
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with folder.open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for key in keys:
            for piece in streams[key].pieces():
                file.write(as_bytes(piece).data)


@contextlib.contextmanager
def read(folder: Folder, path: str, allow_pickle: bool) -> Iterator[Foreign]:
    total = folder.sizes(path).get(path, 0)
    with folder.open(path, "rb") as file:
        size = int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(size) if size <= min(total, _MAX_HEADER_BYTES) else b"")
            about, names = dict(header.pop("__metadata__", {})), {v: k for k, v in _CODES.items()}
            tensors = {}
            for key, entry in header.items():
                dtype, shape = names[entry["dtype"]], tuple(map(int, entry["shape"]))
                start, stop = (8 + size + int(offset) for offset in entry["data_offsets"])
                length = math.prod(shape) * numpy_dtype(dtype).itemsize
                inside_file = size < start and stop <= total
                if min(shape, default=0) < 0 or stop - start != length or not inside_file:
                    raise ValueError
                tensors[key,] = Source(dtype, shape, partial(_rows, file, start, dtype, shape))
            tables = list(json.loads(about["tables"])) if "tables" in about else None
        except (*MALFORMED, AttributeError):
            raise InvalidInputError(f"{path} is truncated, or not a safetensors file.") from None
        step = str(about.get("step"))
        yield Foreign(tensors, tables, int(step) if step.isdecimal() else None)  # type: ignore[arg-type]


def _rows(
    file: BinaryIO, at: int, dtype: str, shape: tuple[int, ...], start: int, stop: int
) -> Array:
    row_bytes = math.prod(shape[1:]) * numpy_dtype(dtype).itemsize
    file.seek(at + start * row_bytes)
    values = np.frombuffer(file.read((stop - start) * row_bytes), numpy_dtype(dtype))
    return values.reshape((stop - start, *shape[1:]) if shape else ())
