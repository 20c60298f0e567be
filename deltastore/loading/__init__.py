"""A version into a model. `restore.py`, `load.py` and a follower's `update.py` are the ways in.

All three take the same two steps. `plan_load` checks the model against the version, and changes
nothing. `LoadPlan.apply` writes. What differs between them is in their `LoadOptions`.
"""

from deltastore.loading.edits import erase_updates, rows_to_erase, rows_to_revert
from deltastore.loading.load import load, log_loaded
from deltastore.loading.options import LoadOptions, to_rename
from deltastore.loading.plan import LoadPlan, was_loaded, write_into
from deltastore.loading.planner import plan_load
from deltastore.loading.restore import FoundVersion, RestoreRequest, find_version, plan_restore
from deltastore.loading.rows import ShardRows, differing_rows
from deltastore.loading.update import NoRoomError, plan_update
