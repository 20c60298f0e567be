"""Checks marks against the rows themselves, to notice whatever writes behind the hooks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from deltastore.storage import Array, Ids, rows_differ
from deltastore.store import Selection, as_ids

_UNIFORM_ROWS = 256  # They miss a write to 5% of a shard twice in a million times.
_HOT_ROWS = 256

# The global generators are part of the state being saved. Seeded by the system, this one also
# samples other rows after a restart.
_random = np.random.default_rng()


@dataclass(frozen=True)
class Sample:
    """Copies of a few hundred rows of a shard, as they were at a save. `ids` may repeat."""

    ids: Ids
    values: list[Tensor]

    @staticmethod
    def draw(columns: Sequence[Tensor], saved: Selection) -> "Sample":
        """Half come from the whole shard, and half from the hot rows: those just `saved`."""
        rows = len(columns[0])
        if rows <= _UNIFORM_ROWS + _HOT_ROWS:
            ids = np.arange(rows)
        else:
            shares = _random.random(_UNIFORM_ROWS + _HOT_ROWS)
            ids = (shares * rows).astype(np.int64)
            if len(saved) and not isinstance(saved, range):
                ids[:_HOT_ROWS] = saved[(shares[:_HOT_ROWS] * len(saved)).astype(np.int64)]
        return Sample(ids, _gather(columns, ids))

    def changed_outside(self, columns: Sequence[Tensor], known: Selection) -> bool:
        """Whether a row has changed that is not among those `known` to have."""
        if len(known) == len(columns[0]):
            return False
        if len(columns) != len(self.values):
            return True
        differs = np.zeros(len(self.ids), np.bool_)
        for before, now in zip(self.values, _gather(columns, self.ids), strict=True):
            if (before.dtype, before.shape) != (now.dtype, now.shape):
                return True
            differs |= rows_differ(_bits(before), _bits(now))
        changed = self.ids[differs]
        if not len(changed) or not len(known):
            return len(changed) > 0
        known = as_ids(known)
        return bool((known.take(known.searchsorted(changed), mode="clip") != changed).any())


def _gather(columns: Sequence[Tensor], ids: Ids) -> list[Tensor]:
    index = torch.from_numpy(ids)
    return [column.index_select(0, index.to(column.device)) for column in columns]


def _bits(values: Tensor) -> Array:
    return values.view(-1).view(torch.uint8).cpu().numpy().reshape(len(values), -1)
