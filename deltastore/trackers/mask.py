"""One flag per row, which hooks set during training and a save reads and clears."""

import numpy as np
import torch
from torch import Tensor

from deltastore.devices import upload
from deltastore.storage import Ids

_BLOCK = 1 << 19  # Flags. A copy of so many stays in the CPU's cache.


class Mask:
    """`flags` lies on the table's device, so that marking never makes the host wait.

    A hook marks rows just before they are written. A save from another thread or a signal handler
    can come in between, and read them too early. So after the write, the hook marks them again if
    `clears` has moved.

    A search looks at a copy of the flags. NumPy and torch count first and collect second, so a mark
    that came in between would push another out of the result, or overrun it.
    """

    def __init__(self, flags: Tensor, whole: "Mask | None" = None, start: int = 0) -> None:
        self.flags, self._whole, self._start = flags, whole, start
        self.clears = 0

    @staticmethod
    def empty(rows: int, device: torch.device) -> "Mask":
        return Mask(torch.zeros(rows, dtype=torch.bool, device=device))

    def part(self, start: int, stop: int) -> "Mask":
        """The flags of one table, where several tables share a mask."""
        return Mask(self.flags[start:stop], self, start)

    @property
    def whole(self) -> "Mask":
        return self._whole or self

    def own(self, marked_in_whole: Ids) -> Ids:
        """Its share of the marks that were found in `whole`."""
        first, stop = marked_in_whole.searchsorted([self._start, self._start + len(self.flags)])
        return marked_in_whole[first:stop] - self._start

    def mark(self, ids: Tensor) -> None:
        """Ids outside the mask are moved to its ends. As in indexing, -1 is the last row."""
        if len(self.flags):
            ids = ids.to(self.flags.device, torch.int64).reshape(-1)
            self.flags.index_fill_(0, ids.clamp(-1, len(self.flags) - 1), True)

    def marked(self) -> Ids:
        if not self.flags.is_cpu:
            return self.marked_on_device().cpu().numpy()
        flags = self.flags.numpy()
        starts = range(0, len(flags) or 1, _BLOCK)
        return np.concatenate([flags[at : at + _BLOCK].copy().nonzero()[0] + at for at in starts])

    def marked_on_device(self) -> Tensor:
        return torch.nonzero(self.flags.clone()).view(-1)

    def clear(self, marked: Ids) -> None:
        """Clears only the given flags: another thread may have set more since they were read."""
        if self.flags.is_cpu:
            self.flags.numpy()[marked] = False
        else:
            self.flags.index_fill_(0, upload(marked, self.flags.device), False)
        self.whole.clears += 1


def true_positions(flags: Tensor) -> Ids:
    if flags.is_cpu:
        return np.flatnonzero(flags.numpy())  # Twice as fast as torch.
    return torch.nonzero(flags).view(-1).cpu().numpy()
