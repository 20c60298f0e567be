"""Newer rows for an array of a dense entry, such as a table of an averaged model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from deltastore.storage import Array, Ids
from deltastore.store.format import PackedArray, count_rows


@dataclass(frozen=True)
class Patch:
    """`rows` has the bytes of one row for each of the `ids`, which rise."""

    ids: Ids
    rows: Array

    @staticmethod
    def merge(oldest_first: Sequence["Patch"]) -> "Patch":
        newest_first = oldest_first[::-1]
        ids, at = np.unique(np.concatenate([p.ids for p in newest_first]), return_index=True)
        return Patch(ids, np.concatenate([p.rows for p in newest_first])[at])

    def fits(self, array: PackedArray) -> bool:
        ids, rows, count = self.ids, self.rows, count_rows(array.shape)
        if (ids.dtype.name, ids.ndim, rows.dtype.name, rows.ndim) != ("int64", 1, "uint8", 2):
            return False
        whole_rows = len(rows) == len(ids) and rows.shape[1] * count == array.stop - array.offset
        return bool(whole_rows and rows.size and ids.min() >= 0 and ids.max() < count)

    def apply(self, data: Array, start: int) -> None:
        """Writes into `data`, which are the array's bytes from `start` on."""
        width, stop = self.rows.shape[1], start + len(data)
        # At most two rows reach over an end of the range.
        first, last = -(-start // width), stop // width
        low, high = np.searchsorted(self.ids, [first, last])
        if low < high:
            inside = data[first * width - start : last * width - start].reshape(-1, width)
            inside[self.ids[low:high] - first] = self.rows[low:high]
        for at in {low - 1, high}:
            if 0 <= at < len(self.ids):
                offset = int(self.ids[at]) * width
                left, right = max(offset, start), min(offset + width, stop)
                if left < right:
                    data[left - start : right - start] = self.rows[
                        at, left - offset : right - offset
                    ]
