"""Says, once per table, why its deltas are not small."""

import logging
from collections import Counter
from collections.abc import Sequence

from deltastore.saving.selection import ChangedRows
from deltastore.tables import Region

log = logging.getLogger("deltastore")

_SAVES_IN_A_ROW = 3
_LEAST_SHARE = 0.1  # Of the largest shard. A tiny table is expected to change throughout.
_OTHER_CAUSE = (
    "an L2 term in the loss, a softmax over the table or a write to all of it, unless most rows "
    "are looked up. deltastore.estimate tells these apart"
)


class CostWarnings:
    def __init__(self) -> None:
        self._given: set[str] = set()
        self._large_deltas: Counter[Region] = Counter()  # How many in a row.

    def note(self, changes: Sequence[ChangedRows]) -> None:
        """Looks at the rows that one save takes from this rank's shards."""
        by_cause: dict[str, list[str]] = {}
        for change in changes:
            table = change.shard.region.table
            if self._keeps_changing(change, changes) and table not in self._given:
                self._given.add(table)
                cause = change.shard.why_all_rows_move() or _OTHER_CAUSE
                by_cause.setdefault(cause, []).append(table)
        for cause, tables in by_cause.items():
            log.warning(
                "The tables %s change in most of their rows at every save, so their deltas are "
                "not small. The likely cause: %s.",
                *(tables, cause),
            )

    def _keeps_changing(self, change: ChangedRows, changes: Sequence[ChangedRows]) -> bool:
        region = change.shard.region
        if change.whole or change.never_saved or region.keyed:
            return False
        if 2 * len(change.ids) <= len(region.rows):
            del self._large_deltas[region]
            return False
        self._large_deltas[region] += 1
        if self._large_deltas[region] != _SAVES_IN_A_ROW:
            return False
        sizes = [_cells(each.shard.region) for each in changes if not each.shard.region.keyed]
        return _cells(region) >= _LEAST_SHARE * max(sizes)


def _cells(region: Region) -> int:
    return len(region.rows) * (region.span[1] - region.span[0])
