"""Dense state on disk: everything that is not per row, as named entries of tagged JSON.

A rank's entries share one byte array, its *pack*, so that many small tensors cost few objects.
"""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from msgspec import Meta, Struct

from deltastore.storage import Array, Ids, as_bytes, numpy_dtype
from deltastore.store.format.records import Count, prepare_parsing
from deltastore.store.format.tagged_json import Encoded, Tagged, encode_tagged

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

# Tags of an entry's value.
TENSOR = "tensor"
"""An array that was a torch tensor."""
ALIAS = "alias"
"""`[table, column]`: the entry's values are that column."""
SORTED = "sorted"
"""`[table, column]`: that column, or with None the slots, by raw id within each bucket."""
SHARDED = "sharded"
"""`{"dtype", "shape", "offsets"}`: a tensor of which each rank's entry has some pieces."""
ABSENT = "absent"
"""Rank 0 has this entry, and this rank does not."""


class PackedArray(Struct, array_like=True):
    """Where one array lies in a pack."""

    offset: Count
    dtype: str
    shape: Annotated[list[Count], Meta(max_length=32)]

    @property
    def stop(self) -> int:
        return self.offset + math.prod(self.shape) * numpy_dtype(self.dtype).itemsize


class PackedEntry(Struct):
    """`value` is tagged JSON, which refers to `arrays` by position.

    With `since`, this pack lacks the arrays' bytes. They are as they were in that version, but for
    the rows in the `patches` that the entry has in each version of `patched_in`.
    """

    value: Any
    arrays: list[PackedArray] = []
    since: Count | None = None
    patched_in: list[Count] = []
    patches: list[tuple[Count, PackedArray, PackedArray]] = []
    """An array's position, the numbers of some of its rows, and their bytes."""


prepare_parsing(PackedEntry)


@dataclass(frozen=True)
class Inherited:
    """Where an entry's bytes are, as in `PackedEntry`.

    `rows` are those that this version patches, by the position of their array.
    """

    since: int
    patched_in: tuple[int, ...] = ()
    rows: Mapping[int, Ids] = field(default_factory=dict)


def count_rows(shape: Sequence[int]) -> int:
    """For a patch, a vector or a scalar is one row."""
    return shape[0] if len(shape) > 1 else 1


def bytes_by_row(array: Array) -> Array:
    return as_bytes(array).reshape(count_rows(array.shape), -1)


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


def entry_digest(entry: Encoded) -> bytes:
    """Lets ranks find out whether their entries are equal without sending them."""
    hasher = hashlib.sha256(json.dumps(entry.node).encode())
    for array in entry.arrays:
        hasher.update(f"{array.dtype}{array.shape}".encode())
        hasher.update(as_bytes(array).data)
    return hasher.digest()
