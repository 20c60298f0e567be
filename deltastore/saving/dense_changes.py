"""Finds the dense state that a delta need not write, because earlier versions hold it.

An entry is told from its last self by a digest. One in `state=` may be a whole second model, of
whose tables few rows change, so it is compared row by row.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from deltastore.store.format import STATE, Encoded, Inherited, bytes_by_row, entry_digest
from deltastore.tables import to_torch
from deltastore.trackers import row_fingerprints, true_positions

_WORTH_COMPARING = (
    8 << 10
)  # Below that, writing an entry again costs less than finding the old one.
_MOST_PATCHES = 256  # A restore opens a pack for each.


@dataclass(frozen=True)
class SavedEntry:
    """What is remembered of an entry. `prints` has the fingerprints of each array's rows."""

    digest: bytes
    prints: Mapping[int, Tensor]
    where: Inherited
    patched_bytes: int = 0


def compare_entries(
    entries: Mapping[str, Encoded], before: Mapping[str, SavedEntry], version: int
) -> dict[str, SavedEntry]:
    """Those whose `where.since` is `version` must be written whole, as must those left out."""
    found = {}
    for key, entry in entries.items():
        if sum(array.nbytes for array in entry.arrays) < _WORTH_COMPARING:
            continue
        now, old = _describe(key, entry, version), before.get(key)
        if old is not None and old.digest == now.digest:
            now = _with_patch(entry, old, now, version)
        found[key] = now
    return found


def _describe(key: str, entry: Encoded, version: int) -> SavedEntry:
    if not key.startswith(STATE):
        return SavedEntry(entry_digest(entry), {}, Inherited(version))
    types = [[array.dtype.name, array.shape] for array in entry.arrays]
    prints = {
        position: row_fingerprints([to_torch(bytes_by_row(array))])
        for position, array in enumerate(entry.arrays)
        if array.size
    }
    return SavedEntry(entry_digest(Encoded(types, [])), prints, Inherited(version))


def _with_patch(entry: Encoded, old: SavedEntry, now: SavedEntry, version: int) -> SavedEntry:
    """Returns `now` as it is once the patches have grown as large as the entry, or too many."""
    rows, size = {}, 0
    for position, prints in now.prints.items():
        ids = true_positions(prints != old.prints[position])
        if len(ids):
            rows[position] = ids
            size += ids.nbytes + entry.arrays[position].nbytes // len(prints) * len(ids)
    patched_in = (*old.where.patched_in, version) if rows else old.where.patched_in
    size += old.patched_bytes
    if size >= sum(array.nbytes for array in entry.arrays) or len(patched_in) > _MOST_PATCHES:
        return now
    return replace(now, where=Inherited(old.where.since, patched_in, rows), patched_bytes=size)
