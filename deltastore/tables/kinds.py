"""The list of the kinds of table. A new kind is a file of its own, and a line here."""

from torch import nn

from deltastore.tables.kind import TableKind
from deltastore.tables.plain import PlainTables
from deltastore.tables.registered import RegisteredKinds
from deltastore.tables.torchrec import (
    BareKernel,
    FusedCollection,
    Itep,
    ManagedCollisions,
    OtherShardedModule,
    QuantizedCollection,
    ScriptedCollection,
    ShardedBag,
    ShardedCollection,
    Towers,
)

# The first that matches a module handles it.
KINDS: tuple[TableKind, ...] = (
    RegisteredKinds(),
    PlainTables(),
    BareKernel(),
    QuantizedCollection(),
    ShardedCollection(),
    FusedCollection(),
    ShardedBag(),
    Towers(),
    ManagedCollisions(),
    ScriptedCollection(),
    Itep(),
)
_UNKNOWN = OtherShardedModule(KINDS)


def kind_of(module: nn.Module) -> TableKind | None:
    return next((kind for kind in (*KINDS, _UNKNOWN) if kind.matches(module)), None)
