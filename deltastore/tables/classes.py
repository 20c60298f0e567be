"""Recognises TorchRec's and torch's classes by name, so that neither needs importing."""

import functools
from typing import Any, cast

_LIBRARIES = ("torch", "torchrec", "fbgemm_gpu")


def is_a(value: object, *names: str) -> bool:
    """Like `isinstance`, for classes of torch, TorchRec and FBGEMM given by name."""
    return _is_a(cast(Any, type(value)), names)


@functools.lru_cache(maxsize=4096)
def _is_a(kind: type, names: tuple[str, ...]) -> bool:
    return any(
        base.__name__ in names and base.__module__.partition(".")[0] in _LIBRARIES
        for base in kind.__mro__
    )
