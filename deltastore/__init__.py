"""Exact incremental checkpoints for recommender models.

The names below are the whole public API. Each is imported when first used, so that the command
line and the store start without torch. `TrackerStore` needs TorchRec, so it is left out of
`__all__`: `import *` and `help` must work without it.
"""

import importlib
from typing import TYPE_CHECKING

from deltastore.errors import (
    ConflictError,
    CoordinationError,
    DamagedStoreError,
    DeltaStoreError,
    InvalidInputError,
    MismatchError,
    NoStoreError,
    NotFoundError,
    StorageError,
    UnsupportedError,
)

__all__ = [
    "Batches",
    "Checkpointer",
    "ConflictError",
    "CoordinationError",
    "DamagedStoreError",
    "DeltaStore",
    "DeltaStoreError",
    "Follower",
    "InvalidInputError",
    "MismatchError",
    "NoStoreError",
    "NotFoundError",
    "Publisher",
    "Rows",
    "StorageError",
    "UnsupportedError",
    "Version",
    "load",
]

_HOMES = {
    "Batches": "training.batches",
    "Checkpointer": "training.checkpointer",
    "DeltaStore": "store.delta_store",
    "Follower": "serving.follower",
    "Publisher": "serving.publisher",
    "load": "serving.load",
    "Rows": "store.rows",
    "TrackerStore": "interop.tracker_store",
    "Version": "store.version",
}

if TYPE_CHECKING:
    from deltastore.interop.tracker_store import TrackerStore as TrackerStore
    from deltastore.serving.follower import Follower
    from deltastore.serving.load import load
    from deltastore.serving.publisher import Publisher
    from deltastore.store.delta_store import DeltaStore
    from deltastore.store.rows import Rows
    from deltastore.store.version import Version
    from deltastore.training.batches import Batches
    from deltastore.training.checkpointer import Checkpointer
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'deltastore' has no attribute {name!r}")
        if name == "TrackerStore":
            importlib.import_module("deltastore.tables.torchrec.releases").import_torchrec(
                for_trackers=True
            )
        return getattr(importlib.import_module(f"deltastore.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
