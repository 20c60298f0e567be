"""Tells `on_refresh` which ids have changed, and keeps them until it has heard of them."""

from collections.abc import Callable, Sequence
from functools import partial

from deltastore.loading import LoadPlan
from deltastore.storage import Ids
from deltastore.store import Selection, Version, as_ids, merge_sorted
from deltastore.tables import Shard

Changes = dict[str, Ids | None]
"""Sorted ids by table. None stands for all of them."""


class RefreshHook:
    def __init__(self, on_refresh: Callable[[Version, Changes], object] | None) -> None:
        self._on_refresh = on_refresh
        self._untold: list[Callable[[], Changes]] = []  # They are listed outside the lock.

    def expect(self, plan: LoadPlan) -> None:
        """Call it before the plan is applied: an id too many does no harm, but a lost one does."""
        if self._on_refresh:
            whole = [each.shard for each in plan.streamed]
            self._untold.append(partial(_changed_ids, whole, [each[:2] for each in plan.fetched]))

    def tell(self, version: Version) -> None:
        if self._untold and self._on_refresh:
            untold = _joined([each() for each in self._untold])
            self._untold = [untold.copy]  # If the call raises, the next has those ids too.
            self._on_refresh(version, untold.copy())
            self._untold = []


def _changed_ids(whole: Sequence[Shard], rows: Sequence[tuple[Shard, Selection]]) -> Changes:
    by_table: dict[str, list[Ids]] = {}
    for shard, ids in rows:
        if len(ids):
            by_table.setdefault(shard.region.table, []).append(
                as_ids(ids) + shard.region.rows.start
            )
    changed: Changes = {name: merge_sorted(ids) for name, ids in by_table.items()}
    return changed | dict.fromkeys(shard.region.table for shard in whole)


def _joined(changes: Sequence[Changes]) -> Changes:
    joined = dict(changes[0])
    for table, ids in (item for each in changes[1:] for item in each.items()):
        before = joined.get(table, ids)
        joined[table] = None if ids is None or before is None else merge_sorted([before, ids])
    return joined
