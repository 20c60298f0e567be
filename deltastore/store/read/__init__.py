"""Reads a store. `History` finds a version, and `Snapshot` reads its rows and dense state.

Layers, parts and chunks stay inside: other packages ask a `Snapshot` about tables and ids.
"""

from deltastore.store.read.blocks import RowRequest, StoredBlock
from deltastore.store.read.deltas import Deltas, Tail
from deltastore.store.read.dense import DenseState
from deltastore.store.read.describing import (
    Summary,
    dense_tensors,
    describe,
    describe_table,
    model_shape,
    not_abandoned,
    summarize,
)
from deltastore.store.read.differences import changed_rows, difference, net_changes
from deltastore.store.read.fetching import ChunkCache
from deltastore.store.read.history import MOST_LAYERS, History, moving_on, reading_ahead
from deltastore.store.read.layer import MOVED, Layer, tables_of
from deltastore.store.read.objects import StoredObject, contents_of, list_layer
from deltastore.store.read.pack import PackReader
from deltastore.store.read.raw_ids import (
    blank_rows,
    holding,
    raw_ids_in,
    read_raw,
    slots_of,
    turnover,
)
from deltastore.store.read.row_history import RowHistory
from deltastore.store.read.snapshot import Snapshot
