"""TorchRec's and FBGEMM's tables. Every use of their private attributes is in this package.

Neither is imported here: their classes are recognised by name.
"""

from deltastore.tables.torchrec.bare import BareKernel
from deltastore.tables.torchrec.collection import (
    FusedCollection,
    QuantizedCollection,
    ShardedCollection,
)
from deltastore.tables.torchrec.collisions import ManagedCollisions, is_collision_state
from deltastore.tables.torchrec.embedding_bag import ShardedBag
from deltastore.tables.torchrec.itep import Itep
from deltastore.tables.torchrec.other_modules import OtherShardedModule
from deltastore.tables.torchrec.releases import import_torchrec
from deltastore.tables.torchrec.scripted import ScriptedCollection
from deltastore.tables.torchrec.towers import Towers
from deltastore.tables.torchrec.wrappers import MODEL_WRAPPERS, set_warmup_state, warmup_state

__all__ = [
    "MODEL_WRAPPERS",
    "BareKernel",
    "FusedCollection",
    "Itep",
    "ManagedCollisions",
    "OtherShardedModule",
    "QuantizedCollection",
    "ScriptedCollection",
    "ShardedBag",
    "ShardedCollection",
    "Towers",
    "import_torchrec",
    "is_collision_state",
    "set_warmup_state",
    "warmup_state",
]
