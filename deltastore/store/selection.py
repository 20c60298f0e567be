"""Sets of row ids: a range, or a sorted array without repeats."""

from collections.abc import Iterator, Sequence

import numpy as np

from deltastore.storage import Array, Ids

Selection = range | Ids
"""Ids of rows."""
Positions = slice | Ids
"""An index into an array that has one row per id of some selection."""

_WORTH_A_KERNEL = 512  # Rows.


def as_ids(rows: Selection) -> Ids:
    if isinstance(rows, range):
        return np.arange(len(rows), dtype=np.int64) + rows.start
    return rows


def shift(rows: Selection, by: int) -> Selection:
    if isinstance(rows, range):
        return range(rows.start + by, rows.stop + by)
    if by == 1 << 63:  # No int64, but it wraps around to the same sum.
        by = -by
    return rows + by if by else rows


def in_batches(rows: Selection, size: int) -> Iterator[Selection]:
    return (rows[start : start + size] for start in range(0, len(rows), size))


def union(first: Selection, second: Selection) -> Selection:
    if not len(first) or not len(second):
        return first if len(first) else second
    for outer, inner in ((first, second), (second, first)):
        if isinstance(outer, range) and outer[0] <= inner[0] and inner[-1] <= outer[-1]:
            return outer
    return merge_sorted([as_ids(first), as_ids(second)])


def distinct(ids: Ids) -> Ids:
    """As `np.unique`, which hashes them, and takes ten times as long."""
    return merge_sorted([np.sort(ids)])


def merge_sorted(arrays: Sequence[Ids]) -> Ids:
    """The union of sorted arrays. A stable sort finds their runs, which `np.unique` does not."""
    ids = np.concatenate([np.empty(0, np.int64), *arrays])
    if not (ids[1:] > ids[:-1]).all():
        ids.sort(kind="stable")
        ids = ids[np.append(True, ids[1:] != ids[:-1])]
    return ids


def between(rows: Selection, first: int, last: int) -> slice:
    """The positions in `rows` of the ids from `first` to `last`, both included."""
    if isinstance(rows, range):
        size = rows.stop - rows.start  # `len` overflows on the widest ranges of keys.
        start = min(max(first - rows.start, 0), size)
        return slice(start, max(start, min(last + 1 - rows.start, size)))
    return slice(int(rows.searchsorted(first)), int(rows.searchsorted(last, "right")))


def overlaps(rows: Selection, first: int, last: int) -> bool:
    if isinstance(rows, range):
        return max(first, rows.start) <= min(last, rows.stop - 1)
    at = rows.searchsorted(first)
    return bool(at < len(rows) and rows[at] <= last)


def common_ids(have: Selection, want: Selection) -> tuple[Positions, Positions, int]:
    """Finds the common ids: their positions in `have`, their positions in `want`, their count."""
    if isinstance(want, range):
        inside = between(have, want.start, want.stop - 1)
        found = shift(have[inside], -want.start)
        at = slice(found.start, found.stop) if isinstance(found, range) else found
        return inside, at, len(found)
    if isinstance(have, range):
        at_want, at_have, count = common_ids(want, have)
        return at_have, at_want, count
    window = between(want, int(have[0]), int(have[-1]))
    if window.stop - window.start == len(have) and np.array_equal(want[window], have):
        return slice(0, len(have)), window, len(have)
    if window.stop - window.start > len(have):  # The fewer are looked up among the more.
        nearest = np.minimum(want.searchsorted(have), len(want) - 1)
        hits = np.flatnonzero(want[nearest] == have)
        return hits, nearest[hits], len(hits)
    nearest = have.searchsorted(want[window])
    hits = np.flatnonzero(have[nearest] == want[window])
    return nearest[hits], hits + window.start, len(hits)


def assign(out: Array, at: Positions, values: Array) -> None:
    """Does `out[at] = values`, faster. `values` has the dtype of `out`, and a row per position."""
    if isinstance(at, slice):
        out[at] = values
    elif len(at) >= _WORTH_A_KERNEL:
        from deltastore.kernels import scatter  # LLVM is slow to import.

        scatter(out, at, values)
    elif (
        len(at) > 64
        and out.ndim == 2
        and out.size
        and out.flags.c_contiguous
        and values.flags.c_contiguous
    ):
        row = np.dtype((np.void, out.shape[1] * out.itemsize))  # One move per row is 3x faster.
        out.view(np.uint8).view(row).put(at, values.view(np.uint8).view(row))
    else:
        out[at] = values
