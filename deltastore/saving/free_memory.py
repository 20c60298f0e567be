"""How much more memory this process could take."""

from collections.abc import Iterator
from pathlib import Path

import psutil

_OWN_GROUPS = Path("/proc/self/cgroup")
_ROOT = Path("/sys/fs/cgroup")
# By controller, which version 2 leaves empty: the limit, the use, and what of that can be dropped.
_NAMES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def free_memory() -> int:
    return max(0, min([psutil.virtual_memory().available, *_room_in_control_groups()]))


def _room_in_control_groups() -> Iterator[int]:
    """A container's limit, or a Slurm job's, may be on the process's group or on any above it."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _NAMES:
            continue
        own, (limit, used, cache) = Path(path.lstrip("/")), _NAMES[controller]
        for group in (_ROOT / controller / each for each in (own, *own.parents)):
            try:
                room = int((group / limit).read_text()) - int((group / used).read_text())
                counts = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
            except (OSError, ValueError):  # It is not mounted here, or its limit is "max".
                continue
            yield room + int(counts.get(cache, 0))
