"""The state of a saver, and what each call does in it. All ranks are always in the same phase.

    phase          save              restore    audit     mark_dirty
    NEW            full version      loads      nothing   marks
    IN_STEP        delta, or full    loads      compares  marks
    SAVING         waits first       waits      waits     marks
    PARTLY_LOADED  refused           loads      compares  marks
    LOST_STORE     refused           refused    compares  marks
    CLOSED         refused           refused    refused   refused

`revert` is like `audit`, and `erase` like `restore`. `wait` and `close` are allowed in all.
"""

import enum
from dataclasses import dataclass, replace
from typing import Literal

from deltastore.errors import DamagedStoreError, DeltaStoreError, LostStoreError
from deltastore.saving.decision import Baseline
from deltastore.saving.job import SaveJob

Call = Literal[
    "save", "restore", "revert", "erase", "audit", "mark_dirty", "stop_requested", "due", "wait"
]


class Phase(enum.Enum):
    NEW = "Nothing has been saved or restored."
    IN_STEP = "The model equals the baseline, but for the rows that its trackers hold."
    SAVING = "A save has begun, and nobody has waited for its end yet."
    PARTLY_LOADED = "A restore failed after it had begun to write."
    LOST_STORE = "Another writer has committed to the store."
    CLOSED = "The trackers are gone."


@dataclass(frozen=True)
class State:
    """It is replaced whole, never changed, so an interrupt cannot leave it half updated.

    `job` is set while SAVING, and `cause` says how the store was lost.
    """

    phase: Phase = Phase.NEW
    baseline: Baseline | None = None
    job: SaveJob | None = None
    cause: str = ""

    def check(self, call: Call) -> None:
        """Raises if the call is refused in this phase."""
        if self.phase is Phase.CLOSED and call != "wait":
            raise DeltaStoreError("It is closed. Attach a new one to the model.")
        if self.phase is Phase.LOST_STORE and call in ("save", "restore", "erase"):
            raise LostStoreError(self.cause)
        if self.phase is Phase.PARTLY_LOADED and call == "save":
            raise DeltaStoreError(
                "The model is partly loaded, because a restore failed midway. "
                "Call restore() with a sound version before saving."
            )

    def after_failure(self, error: BaseException) -> "State":
        """A failed save leaves things as they were before it, unless it lost the store."""
        if isinstance(error, LostStoreError):
            return State(Phase.LOST_STORE, self.baseline, cause=str(error))
        if isinstance(error, DamagedStoreError) and self.baseline:
            return State(Phase.IN_STEP, replace(self.baseline, is_damaged=True))
        if self.phase is Phase.SAVING:
            return State(Phase.IN_STEP if self.baseline else Phase.NEW, self.baseline)
        return self
