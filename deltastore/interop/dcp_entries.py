"""A version under the keys that DCP gives it, for the export and for `DcpReader`."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.distributed.checkpoint._nested_dict import flatten_state_dict

from deltastore.devices import to_numpy
from deltastore.interop.foreign import Contents, Source
from deltastore.interop.state_dict import column_source, model_sources, other_values
from deltastore.storage import Array
from deltastore.store.format import FUSED_STATE_KEYS, MODEL, WEIGHT, column_key
from deltastore.store.read import Snapshot
from deltastore.tables import is_dense_tensor, revive

CONTENTS = "deltastore"


@dataclass(frozen=True)
class Entries:
    """DCP flattens nested dicts. `paths` has the nested keys that each flat one stands for."""

    tensors: dict[str, Source]
    values: dict[str, Any]
    paths: dict[str, Any]

    @staticmethod
    def of(snapshot: Snapshot) -> "Entries":
        dense = snapshot.dense()
        sources = model_sources(snapshot, dense)
        others = {key: dense.value(MODEL + key, revive) for key in other_values(dense, sources)}
        flat, paths = flatten_state_dict(
            {
                "model": sources | others,
                "optimizer": {"state": _fused_state(snapshot)},
                "step": snapshot.record.step,
                CONTENTS: str(Contents.of(snapshot)),
            }
        )
        entries = Entries({}, {}, paths)
        for key, value in flat.items():
            if isinstance(value, Tensor) and is_dense_tensor(value):
                value = Source.of(to_numpy(value))
            (entries.tensors if isinstance(value, Source) else entries.values)[key] = value
        return entries


def _fused_state(snapshot: Snapshot) -> dict[str, dict[str, Source]]:
    """As `fused_optimizer.state_dict()` has it."""
    state: dict[str, dict[str, Source]] = {}
    for table, schema in snapshot.tables.items():
        for name in schema.columns.keys() & FUSED_STATE_KEYS.keys():
            source = column_source(snapshot, table, name)
            if schema.columns[name].splits:
                size, pieces = source.shape[0] * source.shape[1], partial(_end_to_end, source)
                source = Source(source.dtype, (size,), pieces)
            key = f"{table.rpartition('.')[2]}.{FUSED_STATE_KEYS[name]}"
            state.setdefault(column_key(table, WEIGHT), {})[key] = source
    return state


def _end_to_end(source: Source, wanted: range) -> Iterator[Array]:
    """Row-wise state has one column shard's values after another's."""
    rows, shards = source.shape
    for shard in range(shards):
        some = range(max(0, wanted.start - shard * rows), min(rows, wanted.stop - shard * rows))
        if some:
            yield from (piece[:, shard] for piece in source.pieces(some))
