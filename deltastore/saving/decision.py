"""Decides what kind of version comes next. Pure: it touches neither a model nor a store."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from deltastore.saving.dense_changes import SavedEntry
from deltastore.store.format import Record, Table


@dataclass(frozen=True)
class Baseline:
    """The version that a model last equalled, and those of its tables that it equalled exactly.

    `dense` tells its large dense entries from later ones.
    """

    record: Record
    tables: Mapping[str, Table]
    dense: dict[str, SavedEntry] = field(default_factory=dict)


@dataclass(frozen=True)
class Decision:
    """`whole` names the tables that are saved with all their rows. A `full` version has all so."""

    full: bool
    whole: frozenset[str]
    restored_from: int | None


def decide(
    baseline: Baseline | None,
    newest: Record | None,
    tables: Mapping[str, Table],
    *,
    force_full: bool = False,
    continues_stream: bool = False,
) -> Decision:
    """`newest` is the store's newest version, and `tables` are the model's as they are now.

    `continues_stream` is for a Publisher, whose restart is not recorded as starting over.
    """
    everything = frozenset(tables)
    if newest is None:
        return Decision(True, everything, None)
    if baseline is None:
        return Decision(True, everything, None if continues_stream else 0)
    if baseline.record != newest:  # A rollback. It must rest on nothing that a prune may take.
        return Decision(True, everything, baseline.record.number)
    shares_no_table = bool(tables) and not baseline.tables  # As after restoring an import.
    if force_full or shares_no_table:
        return Decision(True, everything, None)
    reshaped = (name for name, table in tables.items() if baseline.tables.get(name) != table)
    return Decision(False, frozenset(reshaped), None)
