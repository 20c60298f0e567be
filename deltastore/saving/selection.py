"""Which of the changed rows a save writes."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from deltastore.errors import DeltaStoreError, UnsupportedError
from deltastore.loading import differing_rows
from deltastore.storage import Array
from deltastore.store import Selection
from deltastore.store.read import Snapshot
from deltastore.tables import Shard
from deltastore.trackers import Scan, Tracker


class ChangedRows(NamedTuple):
    """The rows of a shard that differ from the baseline, as far as its tracker knows.

    If its table is saved `whole`, or the shard was `never_saved`, that is all of them.
    `gathered` has their columns in batches, if the scan has copied them.
    """

    shard: Shard
    tracker: Tracker
    ids: Selection
    whole: bool
    never_saved: bool
    gathered: list[dict[str, Array]] | None


@dataclass(frozen=True)
class Choice:
    """The ids to write, for each shard. `mark_saved` runs, at least once, if the save succeeds.

    Whoever leaves a changed row out must have its tracker note it, before looking at its values.
    """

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
            scan = Scan()
            change.tracker.note_all(scan, change.shard.in_memory())
            scan.run()
            with contextlib.suppress(DeltaStoreError):  # Then all of it is saved.
                ids = differing_rows(baseline(), change.shard)
        chosen.append(ids)
    return Choice(chosen)
