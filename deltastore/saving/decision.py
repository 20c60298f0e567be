"""Decides what kind of version comes next. Pure: it touches neither a model nor a store."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from deltastore.saving.dense_changes import SavedEntry
from deltastore.store import to_flag, to_integer, to_tag
from deltastore.store.format import Record, Table, encode_extra
from deltastore.store.write import Draft


@dataclass(frozen=True)
class Baseline:
    """The version that a model last equalled, and those of its tables that it equalled exactly.

    `dense` is what the next save compares its large dense entries with. If a save has found that it
    `is_damaged`, the next is full.
    """

    record: Record
    tables: Mapping[str, Table]
    dense: dict[str, SavedEntry] = field(default_factory=dict)
    is_damaged: bool = False


@dataclass(frozen=True)
class SaveRequest:
    """The arguments of one call of `save` or `publish`, and the time of that call."""

    step: int
    extra: Any
    full: bool = False
    tag: str | None = None
    started: float = field(default_factory=time.perf_counter)

    def checked(self) -> "SaveRequest":
        """Its `extra` is tagged JSON."""
        return replace(
            self,
            step=to_integer(self.step, "step"),
            extra=encode_extra(self.extra),
            full=to_flag(self.full, "full"),
            tag=None if self.tag is None else to_tag(self.tag, "tag"),
        )


def decide(
    full: Draft,
    baseline: Baseline | None,
    newest: Record | None,
    *,
    force_full: bool = False,
    continues_stream: bool = False,
) -> Draft:
    """Takes the draft of a `full` version, and makes it a delta if the store's `newest` allows.

    `continues_stream` is for a Publisher, whose restart is not recorded as starting over.
    """
    if newest is None:
        return full
    if baseline is None:
        return replace(full, restored_from=None if continues_stream else 0)
    if baseline.record != newest:  # A rollback. It must rest on nothing that a prune may take.
        return replace(full, restored_from=baseline.record.number)
    shares_no_table = bool(full.tables) and not baseline.tables  # As after restoring an import.
    if force_full or shares_no_table:
        return full
    reshaped = (name for name, table in full.tables.items() if baseline.tables.get(name) != table)
    return replace(full, whole=frozenset(reshaped), full=False)
