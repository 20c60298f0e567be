"""The public interface for a kind of table."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


class KeyedTable(ABC):
    """One table of a module, as this rank has it. Keys are int64 tensors on the CPU, of any sign.

    All calls come from the thread that saves or loads, between training steps.
    """

    @abstractmethod
    def keys(self) -> Tensor:
        """All that have a row on this rank, in any order."""

    @abstractmethod
    def read(self, keys: Tensor) -> Mapping[str, Tensor]:
        """By column, a tensor with a row for each of those keys, all of which exist.

        One column is "weight". The others are all else that a row has, such as optimizer state. A
        call with no keys tells their dtypes and shapes. Reading must change nothing.
        """

    @abstractmethod
    def write(self, keys: Tensor, columns: Mapping[str, Tensor]) -> None:
        """Adds or overwrites rows, and copies what it keeps. A server gets only "weight"."""

    @abstractmethod
    def delete(self, keys: Tensor) -> None:
        """Removes rows, all of which exist."""

    def owns(self, keys: Tensor) -> Tensor:
        """For each key, whether it belongs on this rank. Needed to save from several ranks."""
        return torch.ones(len(keys), dtype=torch.bool, device="cpu")

    def changed_keys(self) -> Tensor | None:
        """At least those whose rows have changed since the last call. With None, all are read."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """What belongs to no row, and is in no module's `state_dict`. It is alike on all ranks."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """A restore calls it once the rows are loaded."""
