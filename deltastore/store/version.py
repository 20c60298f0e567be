"""A version as users see it, and the `extra` that they attach to it."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

import msgspec
import numpy as np

from deltastore.errors import InvalidInputError, UnsupportedError
from deltastore.store.format import tagged_json as tree

MAX_EXTRA_BYTES = 1 << 20


@dataclass(frozen=True)
class Version:
    """One committed state of a store. Numbers start at 1.

    `kind`, `rows` and `bytes` describe what the save wrote. `restored_from` is set on the first
    version after a rollback, and is 0 after starting over. Only the result of a save has `stall`
    and `duration`: the seconds that the call blocked, and that passed until it was durable.
    Only the result of `load` has `skipped`: what did not match, each with the reason.
    """

    number: int
    step: int
    time: datetime
    extra: Any = field(hash=False)
    kind: Literal["full", "delta"]
    rows: int
    bytes: int
    restored_from: int | None
    stall: float | None = field(default=None, compare=False)
    duration: float | None = field(default=None, compare=False)
    skipped: dict[str, str] = field(default_factory=dict, compare=False)


def encode_extra(extra: Any) -> Any:
    def plain(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if hasattr(value, "shape"):
            raise UnsupportedError("extra must be JSON. Call .item() or .tolist() on tensors.")
        return value

    node = tree.encode(extra, "extra", plain).node
    try:
        size = len(msgspec.json.encode(node))
    except UnicodeEncodeError:
        raise InvalidInputError("extra holds a string that is not valid Unicode.") from None
    if size > MAX_EXTRA_BYTES:
        raise InvalidInputError(f"extra takes {size:,} bytes, above 1 MiB. Pass it in state=.")
    return node
