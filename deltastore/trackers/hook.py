"""Hooks that stay with the object that they were put on, so that a copy is never tracked."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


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
