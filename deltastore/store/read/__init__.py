"""Reads a store. `History` finds a version, and `Snapshot` reads its rows and dense state.

Layers, parts and chunks stay inside: other packages ask a `Snapshot` about tables and ids.
"""

from deltastore.store.read.blocks import RowRequest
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
from deltastore.store.read.history import MOST_LAYERS, History, moving_on, reading_ahead
from deltastore.store.read.layer import Layer, tables_of
from deltastore.store.read.objects import StoredObject, list_layer
from deltastore.store.read.raw_ids import raw_ids_in, read_raw, turnover
from deltastore.store.read.snapshot import Snapshot
