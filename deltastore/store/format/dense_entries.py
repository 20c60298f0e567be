"""Dense state on disk: everything that is not per row, as named entries of tagged JSON.

A rank's entries share one byte array, its *pack*, so that many small tensors cost few objects.
"""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct

from deltastore.storage import Array, Ids, as_bytes, ceil_div, numpy_dtype
from deltastore.store.format.records import Count, prepare_parsing
from deltastore.store.format.tagged_json import Encoded, Tagged, encode_tagged, tag_of

# What an entry's key starts with.
MODEL = "model/"
"""The model's `state_dict`, less its tables."""
OPTIMIZER = "optimizer/"
"""One parameter's optimizer: its kind, its options and its small state."""
OPTIMIZER_TENSOR = "optimizer-tensor/"
"""Optimizer state that is shaped like its parameter, as `<key>/<parameter>`."""
OPTIMIZER_WRAPPER = "optimizer-wrapper/"
"""The counters of an optimizer that wraps others."""
OPTIMIZER_WHOLE = "optimizer-whole/"
"""An optimizer's own `state_dict`."""
OPTIMIZER_SIDE = "optimizer-side/"
"""What such an optimizer keeps beside the one that it wraps. Release 0.1 did not write it."""
STATE = "state/"
"""An object in the user's `state=`."""
RANDOM = "random"
"""The global random generators. Every Checkpointer's version has it, and no import does."""
FROZEN = "frozen"
"""The names of the parameters that did not require gradients. Release 0.1 did not write it."""
GROUPS = "groups"
"""Which parameters each optimizer's groups hold, in order. Releases before 0.3 did not write it."""
OUTSIDE = "outside/"
"""A tensor that an optimizer with its own `state_dict` steps, and that is not the model's."""
GRADIENT = "gradient/"
"""A parameter's gradient, if no step has used it yet."""

# Tags of an entry's value.
TENSOR = "tensor"
"""An array that was a torch tensor."""
ALIAS = "alias"
"""`[table, column]`: the entry's values are that column."""
SORTED = "sorted"
"""`[table, column]`: that column, or with None the slots, by raw id within each bucket."""
SHARDED = "sharded"
"""`{"dtype", "shape", "offsets"}`: a tensor of which each rank's entry has some pieces."""
JSON = "json"
"""The entry's value is the JSON in its last array. So a large one is written only as it changes."""
ABSENT = "absent"
"""Rank 0 has this entry, and this rank does not."""

_LARGE_JSON_BYTES = 64 << 10


class PackedArray(Struct, array_like=True):
    """Where one array lies in a pack."""

    offset: Count
    dtype: str
    shape: Annotated[list[Count], Meta(max_length=32)]

    @property
    def type(self) -> "ArrayType":
        return self.dtype, tuple(self.shape)

    @property
    def stop(self) -> int:
        return self.offset + math.prod(self.shape) * numpy_dtype(self.dtype).itemsize


class PackedEntry(Struct):
    """`value` is tagged JSON, which refers to `arrays` by position.

    With `since`, this pack lacks the arrays' bytes. They are as they were in that version, but for
    the blocks in the `patches` that the entry has in each version of `patched_in`.
    """

    value: Any
    arrays: list[PackedArray] = []
    since: Count | None = None
    patched_in: list[Count] = []
    patches: list[tuple[Count, PackedArray, PackedArray]] = []
    """An array's position, the numbers of some of its blocks, and their bytes."""


prepare_parsing(PackedEntry)


ArrayType = tuple[str, tuple[int, ...]]
"""A dtype and a shape."""


@dataclass(frozen=True)
class Patch:
    """Newer bytes for some blocks of an array. `blocks` has a row for each of the rising `ids`.

    The array's last block may be cut short.
    """

    ids: Ids
    blocks: Array

    def fits(self, size: int) -> bool:
        """Whether it is well formed, for an array of so many bytes."""
        ids, blocks = self.ids, self.blocks
        if (ids.dtype.name, ids.ndim, blocks.dtype.name, blocks.ndim) != ("int64", 1, "uint8", 2):
            return False
        if len(blocks) != len(ids) or not blocks.size or (ids[1:] <= ids[:-1]).any():
            return False
        return int(ids[0]) >= 0 and int(ids[-1]) * blocks.shape[1] < size

    @staticmethod
    def joined(patches: Sequence["Patch"], size: int) -> "Patch":
        """One that does what they do in that order, to an array of so many bytes."""
        width = math.gcd(*(patch.blocks.shape[1] for patch in patches))
        cuts = [patch.blocks.shape[1] // width for patch in patches]
        each = (p.ids[:, None] * n + np.arange(n) for p, n in zip(patches, cuts, strict=True))
        ids = np.concatenate([some.reshape(-1) for some in each])
        blocks = np.concatenate([patch.blocks.reshape(-1, width) for patch in patches])
        ids, from_end = np.unique(ids[::-1], return_index=True)
        inside = ids * width < size
        return Patch(ids[inside], blocks[::-1][from_end[inside]])

    def apply(self, data: Array, start: int = 0) -> None:
        """Writes into `data`, which are the array's bytes from `start` on."""
        width, stop = self.blocks.shape[1], start + len(data)
        # At most two blocks reach over an end of the range.
        first, last = ceil_div(start, width), stop // width
        low, high = np.searchsorted(self.ids, [first, last])
        if low < high:
            inside = data[first * width - start : last * width - start].reshape(-1, width)
            inside[self.ids[low:high] - first] = self.blocks[low:high]
        for at in {low - 1, high}:
            if 0 <= at < len(self.ids):
                offset = int(self.ids[at]) * width
                left, right = max(offset, start), min(offset + width, stop)
                if left < right:
                    overlap = self.blocks[at, left - offset : right - offset]
                    data[left - start : right - start] = overlap


@dataclass(frozen=True)
class Patched:
    """An entry to write whose arrays lie in earlier versions, as `PackedEntry` describes.

    `patches` are this version's own, by the position of their array.
    """

    node: Any
    types: Sequence[ArrayType]
    since: int
    patched_in: tuple[int, ...]
    patches: Mapping[int, Patch]


def side_key(whole_key: str) -> str:
    return OPTIMIZER_SIDE + whole_key.removeprefix(OPTIMIZER_WHOLE)


def name_in_model(key: str) -> str | None:
    """The `state_dict` key that an entry belongs to, if it belongs to one."""
    if key.startswith(OPTIMIZER_TENSOR):
        return key.removeprefix(OPTIMIZER_TENSOR).partition("/")[2]
    return key.partition("/")[2] if key.startswith((MODEL, OPTIMIZER)) else None


def encode_pieces(
    dtype: str, shape: Sequence[int], pieces: Sequence[tuple[Sequence[int], Any]]
) -> Encoded:
    """One rank's pieces of a sharded tensor, each with its offsets in the whole."""
    layout = {"dtype": dtype, "shape": list(shape), "offsets": [list(at) for at, _ in pieces]}
    return Encoded(encode_tagged(Tagged(SHARDED, layout), "").node, [array for _, array in pieces])


def with_large_value_as_array(entry: Encoded) -> Encoded:
    """It is padded, since an array that changes its size is written whole, with all its entry."""
    try:
        text = msgspec.json.encode(entry.node)
    except UnicodeEncodeError:
        return entry
    if len(text) < _LARGE_JSON_BYTES or tag_of(entry.node) == SHARDED:
        return entry
    step = 1 << (len(text).bit_length() - 3)
    array = np.frombuffer(text + b" " * (-len(text) % step), np.uint8)
    return Encoded(encode_tagged(Tagged(JSON, None), "").node, [*entry.arrays, array])


def entry_digest(entry: Encoded) -> bytes:
    """Lets ranks find out whether their entries are equal without sending them."""
    hasher = hashlib.sha256(json.dumps(entry.node).encode())
    for array in entry.arrays:
        hasher.update(f"{array.dtype}{array.shape}".encode())
        hasher.update(as_bytes(array).data)
    return hasher.digest()
