"""Hooks, and for `track="marks"` one flag per row, which they set and a save reads and clears.

A hook stays with the object that it was put on, so that a copy is never tracked.
"""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from deltastore.devices import upload
from deltastore.storage import Array, Ids
from deltastore.store import Selection
from deltastore.trackers.scan import Found, Scan
from deltastore.trackers.tracker import Columns, Tracker


class Hook:
    """For torch's own hook registries. Copies and pickles of it do nothing."""

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        if self._function is None:
            return
        if torch.compiler.is_compiling():
            _call_uncompiled(self._function, *args, **kwargs)
        else:
            self._function(*args, **kwargs)


def listen(owner: object, method: str, after: Callable[..., None]) -> Callable[[], None]:
    """Calls `after(result, *args, **kwargs)` whenever a method returns. Returns the way to stop."""
    present = vars(owner).get(method)
    patch = present if isinstance(present, _Patch) else _Patch(owner, method, present, [])
    vars(owner)[method] = patch
    listener = Hook(after)
    patch.listeners.append(listener)

    def stop() -> None:
        if listener in patch.listeners:
            patch.listeners.remove(listener)
        if not patch.listeners and vars(owner).get(method) is patch:
            del vars(owner)[method]
            if patch.shadowed is not None:
                vars(owner)[method] = patch.shadowed

    return stop


@dataclass(eq=False)
class _Patch:
    """Stands in for a method on one instance. In a copy it becomes the plain method again."""

    owner: object
    method: str
    shadowed: Any
    listeners: list[Hook]

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (getattr(type(self.owner), self.method), self.owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.shadowed is None:
            result = getattr(type(self.owner), self.method)(self.owner, *args, **kwargs)
        else:
            result = self.shadowed(*args, **kwargs)
        for after in list(self.listeners):  # Another thread may attach or close meanwhile.
            after(result, *args, **kwargs)
        return result


@torch._disable_dynamo
def _call_uncompiled(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


class Mask:
    """`flags` lies on the table's device, so that marking never makes the host wait.

    A hook marks rows just before they are written. A save from another thread or a signal handler
    can come in between, and read them too early. So after the write, the hook marks them again if
    `clears` has moved.
    """

    def __init__(self, flags: Tensor, whole: "Mask | None" = None) -> None:
        self.flags, self._whole = flags, whole
        self.clears = 0

    def part(self, start: int, stop: int) -> "Mask":
        """The flags of one table, where several tables share a mask."""
        return Mask(self.flags[start:stop], self)

    def mark(self, ids: Tensor) -> None:
        """Ids outside the mask are moved to its ends. As in indexing, -1 is the last row."""
        if len(self.flags):
            ids = ids.to(self.flags.device, torch.int64).reshape(-1)
            self.flags.index_fill_(0, ids.clamp(-1, len(self.flags) - 1), True)

    def clear(self, marked: Ids) -> None:
        """Clears only the given flags: another thread may have set more since they were read."""
        if self.flags.is_cpu:
            self.flags.numpy()[marked] = False
        else:
            self.flags.index_fill_(0, upload(marked, self.flags.device), False)
        (self._whole or self).clears += 1


class MarkTracker(Tracker):
    """Trusts the `mask` for the `watched` columns."""

    has_hooks = True

    def __init__(self, mask: Mask, watched: Collection[str]) -> None:
        super().__init__(len(mask.flags), watched)
        self.mask = mask
        self._flagged: Found | None = None

    def start(self, scan: Scan, columns: Columns) -> None:
        super().start(scan, columns)
        self._flagged = scan.search(self.mask.flags)

    def take(self) -> tuple[Selection, list[dict[str, Array]] | None]:
        assert self._flagged is not None
        marked = self._flagged.ids
        self.mark(marked)  # Before they are cleared, so that no interrupt loses one.
        self.mask.clear(marked)
        return super().take()
