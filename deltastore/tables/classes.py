"""Recognises TorchRec's and torch's classes by name, so that neither needs importing."""

import functools
from typing import Any, cast


def is_a(value: object, *names: str) -> bool:
    """Like `isinstance`, for classes of torch, TorchRec and FBGEMM given by name."""
    return not _base_names(cast(Any, type(value))).isdisjoint(names)


@functools.lru_cache(maxsize=1024)
def _base_names(kind: type) -> frozenset[str]:
    return frozenset(
        base.__name__
        for base in kind.__mro__
        if base.__module__.partition(".")[0] in ("torch", "torchrec", "fbgemm_gpu")
    )
