"""Says, once per table and reason, why saves cost more than they could."""

import logging
from collections import Counter
from collections.abc import Sequence

from deltastore.saving.selection import ChangedRows
from deltastore.tables import Region
from deltastore.trackers import Tracker

log = logging.getLogger("deltastore")

_SAVES_IN_A_ROW = 3
_LEAST_SHARE = 0.1  # Of the largest shard. A tiny table is expected to change throughout.


class CostWarnings:
    def __init__(self) -> None:
        self._given: set[tuple[str, str]] = set()
        self._large_deltas: Counter[Region] = Counter()  # How many in a row.

    def note(self, taken: Sequence[tuple[ChangedRows, Tracker]]) -> None:
        """Looks at the rows that one save takes from this rank's shards."""
        news: dict[str, list[str]] = {}
        for change, tracker in taken:
            table = change.shard.region.table
            warnings = {tracker.warning: tracker.warning}
            if self._keeps_changing(change, taken):
                cause = change.shard.why_all_rows_move() or _other_cause(tracker)
                warnings["large"] = (
                    f"change in most of their rows at every save, so their deltas are not small. "
                    f"The likely cause: {cause}"
                )
            for topic, warning in warnings.items():
                if topic and warning and (table, topic) not in self._given:
                    self._given.add((table, topic))
                    news.setdefault(warning, []).append(table)
        for warning, tables in news.items():
            log.warning("The tables %s %s.", tables, warning)

    def _keeps_changing(
        self, change: ChangedRows, taken: Sequence[tuple[ChangedRows, Tracker]]
    ) -> bool:
        region = change.shard.region
        if change.whole or change.never_saved or region.keyed:
            return False
        if 2 * len(change.ids) <= len(region.rows):
            del self._large_deltas[region]
            return False
        self._large_deltas[region] += 1
        if self._large_deltas[region] != _SAVES_IN_A_ROW:
            return False
        sizes = [_cells(each.shard.region) for each, _ in taken if not each.shard.region.keyed]
        return _cells(region) >= _LEAST_SHARE * max(sizes)


def _cells(region: Region) -> int:
    return len(region.rows) * (region.span[1] - region.span[0])


def _other_cause(tracker: Tracker) -> str:
    if tracker.uses_marks and not tracker.warning:
        return "training looks most of them up between two saves"
    return "weight decay, a dense optimizer or a write to whole tables, unless most are looked up"
