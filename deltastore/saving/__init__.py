"""A model into a version. `Saver` decides on a save, and its `SaveJob` copies, writes and commits.

Checkpointer and Publisher each own a `Saver`, and tell it only what to capture and which rows.
"""

from deltastore.saving.decision import SaveRequest
from deltastore.saving.saver import Saver, SaverOptions
from deltastore.saving.selection import ChangedRows
from deltastore.saving.staging import free_memory
from deltastore.saving.tracked_model import Track, TrackedModel
