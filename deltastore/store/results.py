"""What a store's calls return to users, apart from rows."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from deltastore.storage import Ids

Progress = Callable[[int, int], None]
"""Called with the bytes done so far, and an estimate of all of them."""


@dataclass(frozen=True)
class Version:
    """One committed state of a store. Numbers start at 1.

    `kind`, `rows` and `bytes` describe what the save wrote. `restored_from` is set on the first
    version after a rollback, and is 0 after starting over. A Checkpointer's or Publisher's has
    `stall` and `duration`: the seconds that the call blocked, and that passed until it was durable.
    `not_finite` names tables and dense state that have turned NaN or infinite. One that
    `amends` the one before only has rows reverted or erased.
    Only the result of `load` or `restore` has `skipped`: what did not match, each with the reason.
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
    not_finite: tuple[str, ...] = field(default=(), compare=False)
    amends: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class ColumnInfo:
    """One row's value, as `read` returns it."""

    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class TableInfo:
    """A fixed table has the ids `0..rows-1`. A keyed one has `rows=None`, and any ids."""

    rows: int | None
    columns: dict[str, ColumnInfo]


@dataclass(frozen=True)
class Turnover:
    """The sorted raw ids that gained a row, and that lost theirs, between two versions."""

    admitted: Ids
    evicted: Ids
