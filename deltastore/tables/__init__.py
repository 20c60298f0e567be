"""The kinds of embedding table, each behind the same two interfaces.

A `TableKind` recognises a module and lists its tables. A `Shard` reads, writes and tracks one
rank's rectangle of a table. `kind_of` looks a module up in the one list of kinds.
"""

from deltastore.tables.keyed_table import KeyedTable
from deltastore.tables.kind import Inventory, Site, TableKind
from deltastore.tables.kinds import kind_of
from deltastore.tables.optimizer_state import (
    SCHEDULED,
    Holder,
    OptimizerState,
    StatePlan,
    load_options,
    optimizers_in_backward,
    options_of,
    set_options,
    stored_entry,
)
from deltastore.tables.registered import keyed_tables_in, register_table_kind
from deltastore.tables.shard import Region, Shard, caches_of, needs_resplit, stored_span
from deltastore.tables.tensors import (
    Action,
    check_readable,
    encode_tensor,
    encode_value,
    is_a,
    is_dense_tensor,
    is_sharded,
    local_pieces,
    memory_order,
    plan_copy,
    revive,
    tensor_mismatch,
)
