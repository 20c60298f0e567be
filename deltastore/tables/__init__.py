"""The kinds of embedding table, each behind the same two interfaces.

A `TableKind` recognises a module and lists its tables. A `Shard` reads, writes and tracks one
rank's rectangle of a table. `kind_of` looks a module up in the one list of kinds.
"""

from deltastore.tables.classes import is_a
from deltastore.tables.kind import Inventory, Site, TableKind
from deltastore.tables.kinds import kind_of
from deltastore.tables.optimizer_state import (
    Holder,
    OptimizerState,
    StatePlan,
    load_options,
    options_of,
    stored_entry,
)
from deltastore.tables.shard import Region, Shard, caches_of, needs_resplit, stored_span
from deltastore.tables.tensors import (
    Action,
    Captured,
    check_readable,
    copy_pieces,
    encode_tensor,
    encode_value,
    is_dense_tensor,
    is_sharded,
    local_pieces,
    memory_order,
    plan_copy,
    revive,
    tensor_mismatch,
)

__all__ = [
    "Action",
    "Captured",
    "Holder",
    "Inventory",
    "OptimizerState",
    "Region",
    "Shard",
    "Site",
    "StatePlan",
    "TableKind",
    "caches_of",
    "check_readable",
    "copy_pieces",
    "encode_tensor",
    "encode_value",
    "is_a",
    "is_dense_tensor",
    "is_sharded",
    "kind_of",
    "load_options",
    "local_pieces",
    "memory_order",
    "needs_resplit",
    "options_of",
    "plan_copy",
    "revive",
    "stored_entry",
    "stored_span",
    "tensor_mismatch",
]
