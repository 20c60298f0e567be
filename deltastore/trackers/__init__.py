"""Which rows changed. Knows tensors and hooks, and nothing of models or stores.

Each shard has one `Tracker`, and a save runs one `Scan` for all of them. Only tables that cannot be
scanned, or that the user has asked not to be, need `listen` and `Hook`.
"""

from deltastore.trackers.change_log import ChangeLog, LogTracker
from deltastore.trackers.hooks import Hook, MarkTracker, Mask, listen
from deltastore.trackers.keys import KeyTracker
from deltastore.trackers.scan import Found, Scan, digest_of_rows
from deltastore.trackers.tracker import Tracker
