"""Turns any name into one safe path segment."""

import functools
import hashlib
from urllib.parse import quote

_LONGEST = 200


@functools.lru_cache(maxsize=4096)
def path_segment(name: str) -> str:
    """Distinct names give distinct segments, and none starts with `@`, `.` or `__`."""
    text = quote(name, safe="")
    if text.startswith((".", "__")) or text == "zarr.json":
        text = f"%{ord(text[0]):02X}{text[1:]}"
    if len(text) > _LONGEST:
        text = f"{text[:128]}@{hashlib.sha256(name.encode()).hexdigest()}"
    return text or "%"
