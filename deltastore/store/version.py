"""A version as users see it."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal


@dataclass(frozen=True)
class Version:
    """One committed state of a store. Numbers start at 1.

    `kind`, `rows` and `bytes` describe what the save wrote. `restored_from` is set on the first
    version after a rollback, and is 0 after starting over. Only the result of a save has `stall`
    and `duration`: the seconds that the call blocked, and that passed until it was durable.
    Only that of `load` or `restore` has `skipped`: what did not match, each with the reason.
    `tags`, and whether a rollback has `abandoned` it, are as of the call that returned it.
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
    abandoned: bool = field(default=False, compare=False)
    tags: tuple[str, ...] = field(default=(), compare=False)
