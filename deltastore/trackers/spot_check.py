"""Checks marks against the rows themselves, to notice whatever writes behind the hooks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from deltastore.devices import Download, upload
from deltastore.storage import Array, Ids
from deltastore.store import Selection, as_ids

_UNIFORM_ROWS = 256  # They miss a write to 5% of a shard twice in a million times.
_HOT_ROWS = 64
_ROWS = _UNIFORM_ROWS + _HOT_ROWS
_RENEWED = _ROWS // 4  # At each save. Every row that is read is a cache miss, so not all are.
_HOT_EVERY = _ROWS // _HOT_ROWS
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # By size.

# The global generators are part of the state being saved. Seeded by the system, this one also
# samples other rows after a restart.
_random = np.random.default_rng()


@dataclass(frozen=True)
class Sample:
    """Copies of a few hundred rows of a shard, as they were at a save. `ids` may repeat.

    `values` are the columns' bits, as integers. They are whole once `download` is.
    """

    ids: Ids
    values: list[Tensor]
    download: Download


class SpotCheck:
    """A save calls `read` and then `passes`. One wait between them brings the marks as well."""

    def __init__(self) -> None:
        self._last: Sample | None = None
        self._renewals = 0

    def read(self, columns: Sequence[Tensor], download: Download) -> Sample | None:
        """The rows of the last sample, as they are now."""
        return None if self._last is None else _read(columns, self._last.ids, download)

    def passes(self, now: Sample | None, columns: Sequence[Tensor], known: Selection) -> bool:
        """False if a row has changed that is not `known` to have. Else it renews the sample."""
        last, rows = self._last, len(columns[0])
        if last is None or now is None:
            ids = np.arange(rows) if rows <= _ROWS else _draw(_ROWS, rows, known)
            now = _read(columns, ids, Download())
        elif len(known) < rows and _changed_outside(known, last, now):
            return False
        elif rows > _ROWS:
            now = self._renew(now, columns, _draw(_RENEWED, rows, known))
        now.download.end()  # Nobody waits for it before the next save.
        self._last = now
        return True

    def forget(self) -> None:
        self._last = None

    def _renew(self, sample: Sample, columns: Sequence[Tensor], fresh: Ids) -> Sample:
        """Puts `fresh` rows in the place of the oldest."""
        start = self._renewals * _RENEWED % _ROWS
        oldest, ids, download = slice(start, start + _RENEWED), sample.ids.copy(), Download()
        ids[oldest] = fresh
        for column, values in zip(columns, sample.values, strict=True):
            if column.is_cpu:
                values.numpy()[oldest] = _take(column, fresh)
            else:
                download.add_rows(_bits(column), fresh, values[oldest])
        self._renewals += 1
        return Sample(ids, sample.values, download)


def _draw(count: int, rows: int, saved: Selection) -> Ids:
    """Most come from the whole shard. The others are hot rows: some of those just `saved`."""
    shares = _random.random(count)
    ids = (shares * rows).astype(np.int64)
    if len(saved) and not isinstance(saved, range):
        ids[::_HOT_EVERY] = saved[(shares[::_HOT_EVERY] * len(saved)).astype(np.int64)]
    return ids


def _read(columns: Sequence[Tensor], ids: Ids, download: Download) -> Sample:
    values = [
        torch.from_numpy(_take(column, ids))
        if column.is_cpu
        else download.add(_bits(column).index_select(0, upload(ids, column.device)))
        for column in columns
    ]
    return Sample(ids, values, download)


def _take(column: Tensor, ids: Ids) -> Array:
    bits = _bits(column).numpy()  # NumPy is the faster for so few rows.
    return bits.take(ids, 0) if bits.flags.c_contiguous else bits[ids]


def _bits(column: Tensor) -> Tensor:
    return column.view(_INTEGERS.get(column.itemsize, torch.int64))


def _changed_outside(known: Selection, before: Sample, now: Sample) -> bool:
    if len(now.values) != len(before.values):
        return True
    before.download.wait()
    count = len(before.ids)
    differs = np.zeros(count, np.bool_)
    for then, since in zip(before.values, now.values, strict=True):
        old, new = then.numpy(), since.numpy()
        if old.shape[1:] != new.shape[1:]:
            return True
        (cells,) = (old != new).ravel().nonzero()
        if len(cells):
            differs[cells // (old.size // count)] = True
    changed = before.ids[differs]
    if not len(changed) or not len(known):
        return len(changed) > 0
    known = as_ids(known)
    return bool((known.take(known.searchsorted(changed), mode="clip") != changed).any())
