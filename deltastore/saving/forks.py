"""Keeps a forked child, such as a loader's worker, from holding a rank's connections open.

Otherwise the other ranks would not notice that the rank has died for as long as its child lives.
"""

import contextlib
import os
from collections.abc import Iterator

_sockets: dict[int, str] = {}  # By descriptor, the name that tells it from a later one.


@contextlib.contextmanager
def closed_in_forked_children() -> Iterator[None]:
    """Applies to the sockets that the block opens. gloo does not say which are its own."""
    before = set(_open_sockets().values())
    yield
    _sockets.update({at: name for at, name in _open_sockets().items() if name not in before})


def _open_sockets() -> dict[int, str]:
    descriptors = os.listdir("/proc/self/fd") if os.path.isdir("/proc/self/fd") else []
    names = {int(descriptor): _name_of(int(descriptor)) for descriptor in descriptors}
    return {at: name for at, name in names.items() if name.startswith("socket:")}


def _name_of(descriptor: int) -> str:
    try:
        return os.readlink(f"/proc/self/fd/{descriptor}")
    except OSError:
        return ""


def _close_in_child() -> None:
    for descriptor, name in _sockets.items():
        if _name_of(descriptor) == name:
            with open(os.devnull) as null:  # The number stays taken, as gloo still believes it is.
                os.dup2(null.fileno(), descriptor, inheritable=False)
    _sockets.clear()


os.register_at_fork(after_in_child=_close_in_child)
