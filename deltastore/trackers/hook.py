"""A hook that stays with the object that it was put on."""

from collections.abc import Callable
from typing import Any

import torch


class Hook:
    """Copies and pickles of it do nothing, so a copy of a model is never tracked."""

    def __init__(self, function: Callable[..., None] | None = None) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()

    def __call__(self, *arguments: Any) -> None:
        if self._function is None:
            return
        if torch.compiler.is_compiling():
            torch._disable_dynamo(self._function)(*arguments)
        else:
            self._function(*arguments)
