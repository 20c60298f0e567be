"""Which of the changed rows a save writes."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from deltastore.errors import DeltaStoreError, UnsupportedError
from deltastore.loading import differing_rows
from deltastore.storage import Array
from deltastore.store import Selection
from deltastore.store.format import Column
from deltastore.store.read import Snapshot
from deltastore.store.write import size_in_buffer
from deltastore.tables import Shard
from deltastore.trackers import Scan, Tracker


class ChangedRows(NamedTuple):
    """The rows of a shard that differ from the baseline, as far as its tracker knows.

    `ids` are local to the shard, and `columns` are its own. If its table is saved `whole`, or the
    shard was `never_saved`, all rows count. `batches` has their values, once they are copied.
    """

    shard: Shard
    tracker: Tracker
    columns: dict[str, Column]
    ids: Selection
    whole: bool
    never_saved: bool
    batches: Sequence[Mapping[str, Array]] | None

    def only(self, ids: Selection) -> "ChangedRows":
        """With those that were chosen for a save."""
        shard, batches = self.shard, self.batches if ids is self.ids else None
        if len(ids) == len(shard.region.rows):
            ids = shard.existing() if shard.region.keyed else range(len(ids))
        return self._replace(ids=ids, batches=batches)

    @property
    def size(self) -> int:
        return size_in_buffer(self.columns, len(self.ids))


Selector = Callable[[Sequence[ChangedRows]], list[Selection]]
"""Chooses the ids to write, for each shard.

Whoever leaves a changed row out must have its tracker `note` it, before looking at its values. Then
the next scan finds any write that came after that look.
"""


def select_all(
    open_baseline: Callable[[], Snapshot], changes: Sequence[ChangedRows]
) -> list[Selection]:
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
    return chosen
