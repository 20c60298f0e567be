"""Which rows changed. Knows tensors and hooks, and nothing of models or stores.

Each shard has one `Tracker`. A kind of table sets its hooks up with `listen` or `Hook`.
"""

from deltastore.trackers.change_log import ChangeLog, LogTracker
from deltastore.trackers.fingerprints import digest_of_rows, row_fingerprints
from deltastore.trackers.hook import Hook, listen
from deltastore.trackers.mask import Mask, true_positions
from deltastore.trackers.steps import track_steps
from deltastore.trackers.taking import reset_all, take_all
from deltastore.trackers.tracker import Tracker, write_counters

__all__ = [
    "ChangeLog",
    "Hook",
    "LogTracker",
    "Mask",
    "Tracker",
    "digest_of_rows",
    "listen",
    "reset_all",
    "row_fingerprints",
    "take_all",
    "track_steps",
    "true_positions",
    "write_counters",
]
