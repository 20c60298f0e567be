"""TorchRec's and FBGEMM's tables. Every use of their private attributes is in this package.

Neither is imported here: their classes are recognised by name.
"""

from deltastore.tables.torchrec.bare import BareKernel, ShardedBag
from deltastore.tables.torchrec.collection import (
    FusedCollection,
    QuantizedCollection,
    ShardedCollection,
)
from deltastore.tables.torchrec.collisions import ManagedCollisions, is_collision_state
from deltastore.tables.torchrec.containers import (
    MODEL_WRAPPERS,
    Itep,
    OtherShardedModule,
    Towers,
    set_warmup_state,
    warmup_state,
)
from deltastore.tables.torchrec.releases import import_torchrec
from deltastore.tables.torchrec.scripted import ScriptedCollection
