"""A version into a model. `restore`, `load` and `Follower` all take the same two steps.

`plan_load` checks the model against the version, and changes nothing. `LoadPlan.apply` writes.
What differs between the three is in their `LoadOptions`.
"""

from deltastore.loading.options import LoadOptions, Resume, to_rename
from deltastore.loading.plan import LoadPlan
from deltastore.loading.planner import plan_load
from deltastore.loading.prefetch import (
    is_read_whole,
    prefetch_all,
    prefetch_changes,
    read_and_discard,
)
from deltastore.loading.resume import options_to_resume
from deltastore.loading.rows import Binding, differing_rows

__all__ = [
    "Binding",
    "LoadOptions",
    "LoadPlan",
    "Resume",
    "differing_rows",
    "is_read_whole",
    "options_to_resume",
    "plan_load",
    "prefetch_all",
    "prefetch_changes",
    "read_and_discard",
    "to_rename",
]
