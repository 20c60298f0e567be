"""A model into a version. `Saver.save` tells the whole of it, and is the place to start reading.

Checkpointer and Publisher each own a `Saver`, and tell it only what to capture and which rows.
"""

from deltastore.saving.ranks import TIMEOUT, Ranks
from deltastore.saving.restoring import RestoreRequest
from deltastore.saving.saver import Saver, SaverOptions
from deltastore.saving.selection import ChangedRows, Choice
from deltastore.saving.tracked_model import Track
from deltastore.saving.turns import RunningCall, Turns

__all__ = [
    "TIMEOUT",
    "ChangedRows",
    "Choice",
    "Ranks",
    "RestoreRequest",
    "RunningCall",
    "Saver",
    "SaverOptions",
    "Track",
    "Turns",
]
