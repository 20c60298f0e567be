"""Which of the changed rows a save writes."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from deltastore.errors import DeltaStoreError, UnsupportedError
from deltastore.loading import differing_rows
from deltastore.store import Selection
from deltastore.store.read import Snapshot
from deltastore.tables import Shard


@dataclass(frozen=True)
class ChangedRows:
    """The rows of a shard that differ from the baseline, as far as its tracker knows.

    If its table is saved `whole`, or the shard was `never_saved`, that is all of them.
    """

    shard: Shard
    ids: Selection
    whole: bool
    never_saved: bool


@dataclass(frozen=True)
class Choice:
    """The ids to write, for each shard. `mark_saved` runs, at least once, if the save succeeds."""

    ids: list[Selection]
    mark_saved: Callable[[], None] | None = None


Selector = Callable[[Sequence[ChangedRows]], Choice]


def select_all(changes: Sequence[ChangedRows], open_baseline: Callable[[], Snapshot]) -> Choice:
    """Chooses every changed row.

    A shard that was rebuilt, as by a reshard, has trained unseen. It is compared with the store.
    """
    chosen, baseline = [], functools.cache(open_baseline)
    for change in changes:
        ids, region = change.ids, change.shard.region
        if change.never_saved and not change.whole:
            if region.keyed:
                raise UnsupportedError(f"Table {region.table!r} was rebuilt. Call save(full=True).")
            with contextlib.suppress(DeltaStoreError):  # Then all of it is saved.
                ids = differing_rows(baseline(), change.shard)
        chosen.append(ids)
    return Choice(chosen)
