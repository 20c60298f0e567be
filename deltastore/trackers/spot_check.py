"""Checks marks against the rows themselves, to notice whatever writes behind the hooks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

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
    """Copies of a few hundred rows of a shard, as they were at a save. `ids` may repeat."""

    ids: Ids
    values: list[Array]


def spot_check(
    before: Sample | None, columns: Sequence[Tensor], known: Selection
) -> tuple[bool, Sample]:
    """Whether a row has changed that is not `known` to have, and the sample for the next save.

    One reading serves both: new rows go in front of the old sample, whose end is then dropped.
    """
    rows = len(columns[0])
    if rows <= _ROWS:
        ids = np.arange(rows)
    elif before is None:
        ids = _draw(_ROWS, rows, known)
    else:
        ids = np.concatenate([_draw(_RENEWED, rows, known), before.ids])
    values = [_gather(column, ids) for column in columns]
    missed = before is not None and len(known) < rows and _changed_outside(known, before, values)
    return missed, Sample(ids[:_ROWS], [each[:_ROWS] for each in values])


def _draw(count: int, rows: int, saved: Selection) -> Ids:
    """Most come from the whole shard. The others are hot rows: some of those just `saved`."""
    shares = _random.random(count)
    ids = (shares * rows).astype(np.int64)
    if len(saved) and not isinstance(saved, range):
        ids[::_HOT_EVERY] = saved[(shares[::_HOT_EVERY] * len(saved)).astype(np.int64)]
    return ids


def _gather(column: Tensor, ids: Ids) -> Array:
    """The rows' bits, as integers."""
    column = column.view(_INTEGERS.get(column.itemsize, torch.int64))
    if column.is_cpu and column.is_contiguous():  # NumPy is the faster for so few rows.
        return column.numpy().take(ids, 0)
    return column.index_select(0, torch.from_numpy(ids).to(column.device)).cpu().numpy()


def _changed_outside(known: Selection, before: Sample, values: Sequence[Array]) -> bool:
    if len(values) != len(before.values):
        return True
    count = len(before.ids)
    differs = np.zeros(count, np.bool_)
    for old, new in zip(before.values, values, strict=True):
        if old.shape[1:] != new.shape[1:]:
            return True
        (cells,) = (old != new[-count:]).ravel().nonzero()
        if len(cells):
            differs[cells // (old.size // count)] = True
    changed = before.ids[differs]
    if not len(changed) or not len(known):
        return len(changed) > 0
    known = as_ids(known)
    return bool((known.take(known.searchsorted(changed), mode="clip") != changed).any())
