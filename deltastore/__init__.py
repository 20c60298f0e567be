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
    LostStoreError,
    MismatchError,
    NoStoreError,
    NotFoundError,
    StorageError,
    UnsupportedError,
)

__all__ = [
    "Batches",
    "Checkpointer",
    "ColumnInfo",
    "ConflictError",
    "CoordinationError",
    "DamagedStoreError",
    "DcpReader",
    "DeltaStore",
    "DeltaStoreError",
    "Erased",
    "Estimate",
    "Follower",
    "InvalidInputError",
    "KeyedTable",
    "LostStoreError",
    "MismatchError",
    "NoStoreError",
    "NotFoundError",
    "Problem",
    "Pruned",
    "Publisher",
    "Repaired",
    "Report",
    "Rows",
    "SharedLock",
    "StorageError",
    "TableInfo",
    "Turnover",
    "UnsupportedError",
    "Version",
    "estimate",
    "load",
    "register_table_kind",
]

_OUTSIDE_STORE = {
    "Batches": "training",
    "Checkpointer": "training",
    "DcpReader": "interop.dcp_reader",
    "Follower": "serving",
    "KeyedTable": "tables",
    "Publisher": "serving",
    "SharedLock": "serving",
    "Estimate": "training",
    "estimate": "training",
    "load": "loading",
    "register_table_kind": "tables",
}

if TYPE_CHECKING:
    from deltastore.interop.dcp_reader import DcpReader
    from deltastore.interop.tracker_store import TrackerStore as TrackerStore
    from deltastore.loading import load
    from deltastore.serving import Follower, Publisher, SharedLock
    from deltastore.store import (
        ColumnInfo,
        DeltaStore,
        Erased,
        Problem,
        Pruned,
        Repaired,
        Report,
        Rows,
        TableInfo,
        Turnover,
        Version,
    )
    from deltastore.tables import KeyedTable, register_table_kind
    from deltastore.training import Batches, Checkpointer, Estimate, estimate
else:

    def __getattr__(name: str) -> object:
        if name == "TrackerStore":
            importlib.import_module("deltastore.tables.torchrec").import_torchrec()
            home = "interop.tracker_store"
        elif name in __all__:
            home = _OUTSIDE_STORE.get(name, "store")
        else:
            raise AttributeError(f"module 'deltastore' has no attribute {name!r}")
        return getattr(importlib.import_module(f"deltastore.{home}"), name)

    def __dir__() -> list[str]:
        return __all__
