"""safetensors: a length, a JSON header, then raw tensors.
Its own library writes only from memory, and reads only local files.
"""

import contextlib
import json
import logging
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from deltastore.errors import InvalidInputError, UnsupportedError
from deltastore.interop.foreign import STEP_KEYS, Contents, Foreign, Path, Source
from deltastore.interop.state_dict import model_sources, other_values, with_progress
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
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_OTHER_METADATA = ("format", *STEP_KEYS)
_MAX_HEADER_BYTES = 100_000_000


def export(snapshot: Snapshot, folder: Folder, path: str, progress: Progress | None) -> None:
    dense = snapshot.dense(prefetch=MODEL)
    streams = with_progress(model_sources(snapshot, dense), progress)
    left_out = other_values(dense, streams)
    if left_out:
        log.warning("safetensors holds only tensors, so %s are left out.", left_out)
    # The widest elements first, so that every tensor is aligned for a reader that maps the file.
    keys = sorted(streams, key=lambda key: -numpy_dtype(streams[key].dtype).itemsize)
    contents = Contents.of(snapshot)
    about = {"format": "pt", "step": str(contents.step), "tables": json.dumps(contents.tables)}
    header: dict[str, object] = {"__metadata__": about | {"deltastore": str(contents)}}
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
            for piece in streams[key].pieces(streams[key].rows):
                file.write(as_bytes(piece).data)


@contextlib.contextmanager
def read(folder: Folder, path: str, allow_pickle: bool) -> Iterator[Foreign]:
    total = folder.sizes(path).get(path, 0)
    with folder.open(path, "rb") as file:
        size = int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(size) if size <= min(total, _MAX_HEADER_BYTES) else b"")
            about = dict(header.pop("__metadata__", None) or {})
            tensors: dict[Path, Source] = {}
            for key, entry in header.items():
                if entry["dtype"] not in _DTYPES:
                    raise UnsupportedError(
                        f"{key!r} has dtype {entry['dtype']}, which cannot be stored. Convert it."
                    )
                dtype, shape = _DTYPES[entry["dtype"]], tuple(map(int, entry["shape"]))
                start, stop = (8 + size + int(offset) for offset in entry["data_offsets"])
                length = math.prod(shape) * numpy_dtype(dtype).itemsize
                inside_file = size < start and stop <= total
                if min(shape, default=0) < 0 or stop - start != length or not inside_file:
                    raise ValueError
                tensors[key,] = Source.reading(
                    dtype, shape, partial(_rows, file, start, dtype, shape)
                )
        except (*MALFORMED, AttributeError):
            raise InvalidInputError(f"{path} is truncated, or not a safetensors file.") from None
        for name, kept in about.items():  # That is how `save_model` notes a tied tensor.
            if isinstance(kept, str) and kept in header and name not in _OTHER_METADATA:
                tensors.setdefault((name,), tensors[kept,])
        steps = [str(about.get(key)) for key in STEP_KEYS]
        step = next((int(text) for text in steps if text.isdecimal()), None)
        yield Foreign(tensors, step=step, contents=_contents(about))


def _contents(about: dict[str, Any]) -> Contents | None:
    if about.keys() == {"format", "step", "tables"}:  # As release 0.1 wrote it.
        step, tables = about["step"], about["tables"]
        return Contents.parse(f'{{"step": {step}, "tables": {tables}, "keyed": {tables}}}')
    return Contents.parse(about.get("deltastore"))


def _rows(
    file: BinaryIO, at: int, dtype: str, shape: tuple[int, ...], start: int, stop: int
) -> Array:
    row_bytes = math.prod(shape[1:]) * numpy_dtype(dtype).itemsize
    file.seek(at + start * row_bytes)
    values = np.frombuffer(file.read((stop - start) * row_bytes), numpy_dtype(dtype))
    return values.reshape((stop - start, *shape[1:]) if shape else ())
