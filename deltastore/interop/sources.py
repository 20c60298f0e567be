"""Finds all the files of the checkpoint that a path names, and tells their format."""

import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from deltastore.errors import InvalidInputError
from deltastore.interop.foreign import Foreign
from deltastore.interop.weights import brief
from deltastore.storage import Folder
from deltastore.store.format import IDENTITY, MALFORMED

_INDEX = ".index.json"
_MAX_INDEX_BYTES = 256 << 20
_MARKERS = {".metadata": "dcp", "zarr.json": "zarr", ".zgroup": "zarr"}
_NUMBERED = re.compile(r"(.*-)(\d{1,6})(-of-(\d{1,6})\..*)")
# What the trainers of Accelerate and Transformers save beside a model.
_NO_MODEL = re.compile(r"(optimizer|scheduler|scaler|sampler|rng_state|training_args)(_\d+)?")


@dataclass(frozen=True)
class Files:
    """`names` lie in `folder`. An index says that they hold the `keys`."""

    folder: Folder
    names: Sequence[str]
    keys: Sequence[str] = field(default_factory=list)

    def detect_format(self) -> str:
        name = self.names[0]
        contents = self.folder.names(name, may_be_file=True)
        for marker, form in _MARKERS.items():
            if marker in contents:
                return form
        with self.folder.open(name, "rb") as file:
            return "safetensors" if file.read(9)[8:] == b"{" else "torch"

    def merge(self, parts: Sequence[Foreign]) -> Foreign:
        """`parts` are what each file holds."""
        tensors = {path: each for part in parts for path, each in part.tensors.items()}
        values = {path: each for part in parts for path, each in part.values.items()}
        if len(tensors) < sum(len(part.tensors) for part in parts):
            raise InvalidInputError(
                f"{brief(self.names)} repeat some keys, so they are no one model."
            )
        absent = [key for key in self.keys if (key,) not in tensors and (key,) not in values]
        if absent:
            raise InvalidInputError(f"The index lists {brief(absent)}, which no file holds.")
        ignored = [path for part in parts for path in part.ignored]
        return Foreign(tensors, values, ignored, parts[0].step, parts[0].contents)


def find_files(source: Folder) -> Files:
    """The path may name a checkpoint's folder, its index, or any one of its files."""
    folder, name = source.split()
    contents = folder.names(name, may_be_file=True)
    if not contents:
        raise InvalidInputError(f"There is nothing at {source}. Check the path.")
    if IDENTITY in contents:
        raise InvalidInputError(f"{name} is already a store. Use `deltastore copy`.")
    if not _MARKERS.keys().isdisjoint(contents):
        return Files(folder, [name])
    if name not in folder.sizes(name):
        return _with_siblings(source, _main_file(source, contents))
    if name == ".metadata" or name.endswith(".distcp"):
        above, name = folder.split()
        return Files(above, [name])
    return _with_siblings(folder, name)


def _main_file(folder: Folder, names: Sequence[str]) -> str:
    """Where a model is there in two formats, safetensors comes first."""
    models: dict[str, str] = {}  # Each model's name without number and suffix, and its best file.
    for ending in (f".safetensors{_INDEX}", _INDEX, ".safetensors", ".bin", ".pt", ".pth"):
        for name in sorted(each for each in names if each.endswith(ending)):
            stem = re.sub(r"(-\d+-of-\d+)?(\.safetensors|\.bin)?$", "", name.removesuffix(ending))
            models.setdefault(stem.removeprefix("pytorch_"), name)
    found = sorted(name for stem, name in models.items() if not _NO_MODEL.fullmatch(stem))
    if len(found) > 1:
        raise InvalidInputError(f"{folder} holds {brief(found)}. Name one of them.")
    if found:
        return found[0]
    raise InvalidInputError(f"{folder} is a folder with no checkpoint in it. Name the file.")


def _with_siblings(folder: Folder, name: str) -> Files:
    present = folder.names()
    files = _read_index(folder, name) if name.endswith(_INDEX) else _set_of(folder, name, present)
    missing = sorted(set(files.names) - set(present))
    if missing:
        raise InvalidInputError(f"The checkpoint in {folder} lacks its files {brief(missing)}.")
    return files


def _set_of(folder: Folder, name: str, present: Sequence[str]) -> Files:
    for index in (each for each in present if each.endswith(_INDEX)):
        with contextlib.suppress(InvalidInputError):  # It may be another program's file.
            files = _read_index(folder, index)
            if name in files.names:
                return files
    numbered = _NUMBERED.fullmatch(name)
    if numbered is None:
        return Files(folder, [name])
    start, digits, end, count = numbered.groups()
    first = 0 if f"{start}{0:0{len(digits)}}{end}" in present else 1
    numbers = range(first, first + max(1, int(count)))
    expected = {f"{start}{number:0{len(digits)}}{end}" for number in numbers}
    alike = {each for each in present if _NUMBERED.sub(r"\1\3", each) == start + end}
    return Files(folder, sorted(expected | alike | {name}))


def _read_index(folder: Folder, name: str) -> Files:
    data = folder.require(name, _MAX_INDEX_BYTES)
    try:
        file_of = json.loads(data)["weight_map"]
        names = sorted(set(file_of.values()))
        if names and all(isinstance(each, str) for each in names):
            return Files(folder, names, list(file_of))
    except (*MALFORMED, AttributeError):
        pass
    raise InvalidInputError(f"{name} is no index of a checkpoint: it has no readable weight_map.")
