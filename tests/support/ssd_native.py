"""The native layer under FBGEMM's SSD TBE, which no public wheel has, emulated on a CPU.

FBGEMM's Python class runs unmodified on top. Rows are updated by the real CPU Adagrad kernel.
`install` patches torch for good, so call it only in a process of its own.
"""

import contextlib
import functools
import time
import weakref
from collections import Counter, deque
from types import SimpleNamespace

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from fbgemm_gpu.tbe.ssd import training

WAYS = 32
calls = Counter()

snapshots = weakref.WeakValueDictionary()  # Those that are open.


class Snapshot(dict):
    pass


class Proxy:
    def __init__(self, real, **replacements):
        vars(self).update(replacements, _real=real)

    def __getattr__(self, name):
        return getattr(self._real, name)


class Inert:
    """A stream or an event. Everything here has already happened."""

    priority_range = staticmethod(lambda: (0, 0))

    def __init__(self, **_):
        pass

    def __getattr__(self, name):
        return lambda *_, **__: None


class Backend:
    """Like RocksDB, it has an L2 cache that snapshots do not see and direct writes go around.

    Every `set` counts as an access, and resetting L2 frees it for good.
    """

    header = 0

    def __init__(self, width):
        self.width, self.storage, self.l2, self.stamps = width, {}, {}, {}
        self.noise = torch.Generator()
        self.noise.seed()

    def fresh(self, dtype):
        row = (torch.rand(self.width, generator=self.noise) / 8).to(dtype)
        row[self.weights :] = 0
        return row

    def get_cuda(self, ids, out, count):
        for at, key in enumerate(ids[: int(count)].tolist()):
            if key >= 0:
                row = (self.l2 or {}).get(key, self.storage.get(key))
                out[at] = self.fresh(out.dtype) if row is None else row

    def set(self, ids, rows, count, *_, **__):
        for at, key in enumerate(ids[: int(count)].tolist()):
            if key >= 0:
                (self.storage if self.l2 is None else self.l2)[key] = rows[at].clone()
                self.stamps[key] = (int(time.time()), self.stamps.get(key, (0, 0))[1] + 1)

    set_cuda = set

    def flush(self):
        self.storage.update(self.l2 or {})

    def reset_l2_cache(self):
        self.l2 = None

    def evict(self, keys):
        for key in keys:
            for place in (self.storage, self.l2 or {}, self.stamps):
                place.pop(key, None)

    def create_snapshot(self):
        snapshots[object()] = snapshot = Snapshot(self.storage)
        return snapshot

    def get_keys_in_range_by_snapshot(self, start, stop, offset, snapshot):
        calls["key scans"] += 1
        keys = [
            k - offset
            for k in (self.storage if snapshot is None else snapshot)
            if start <= k < stop
        ]
        return torch.tensor(keys, dtype=torch.long).view(-1, 1)

    def get_kv_zch_eviction_metadata_by_snapshot(self, ids, count, snapshot):
        return torch.zeros(len(ids), dtype=torch.long)

    def get_active_checkpoint_uuid(self, step):
        return None

    def wait_until_eviction_done(self):
        pass

    wait_util_filling_work_done = wait_until_eviction_done


class DramBackend(Backend):
    header = 16

    def __init__(self, width):
        super().__init__(width)
        self.l2 = None


class KVTensorWrapper:
    dtype_str = device_str = layout_str = None

    def __init__(self, shape, dtype, row_offset, snapshot_handle=None, **_):
        self.shape, self.dtype, self.offset, self.snapshot = (
            shape,
            dtype,
            row_offset,
            snapshot_handle,
        )
        self.dtype_str, self.device_str, self.layout_str = str(dtype)[6:], "cpu", "Strided"

    def set_embedding_rocks_dp_wrapper(self, db):
        assert not db.header
        self.db = db

    def set_dram_db_wrapper(self, db):
        assert db.header
        self.db = db

    def get_weights_by_ids(self, ids):
        assert (self.snapshot is None) == bool(self.db.header)
        calls["rows read"] += len(ids)
        out = torch.empty(len(ids), self.shape[1], dtype=self.dtype)
        for at, key in enumerate((ids + self.offset).tolist()):
            row = (self.db.storage if self.snapshot is None else self.snapshot).get(key)
            if row is None and self.db.header:  # It clears as many bytes as the row has elements.
                out[at] = torch.nan
                out[at].view(torch.uint8)[: self.shape[1]] = 0
                continue
            row = self.db.fresh(self.dtype) if row is None else row
            if self.db.header:
                stamp = torch.tensor(self.db.stamps.get(key, (0, 0)), dtype=torch.int32)
                row = torch.cat([torch.tensor([key]).view(self.dtype), stamp.view(self.dtype), row])
            out[at] = row[: self.shape[1]]
        return out

    def set_weights_and_ids(self, rows, ids):
        for key, row in zip((ids + self.offset).tolist(), rows, strict=True):
            if self.db.header:
                header, row = row.clone().view(torch.uint8).tensor_split([self.db.header])
                key, row = header[:8].view(torch.long).item(), row.view(self.dtype)
                self.db.stamps[key] = tuple(header[8:].view(torch.int32).tolist())
            self.db.storage[key] = torch.nn.functional.pad(
                row, (0, self.db.width - len(row))
            ).clone()


class PadQueue:
    def __init__(self, _):
        self.pads = deque()

    def insert_cuda(self, ids, count):
        self.pads.append({key: at for at, key in enumerate(ids[: int(count)].tolist()) if key >= 0})

    def lookup_mask_and_pop_front_cuda(self, from_previous, to_current, previous_ids, ids, count):
        previous = self.pads.popleft()
        for at, key in enumerate(ids[: int(count)].tolist()):
            from_previous[at] = old = previous.get(key, -1)
            if old >= 0:
                to_current[old], previous_ids[old], ids[at] = at, -1, -1


def features_of(indices, offsets, features):
    firsts = offsets[:: (len(offsets) - 1) // features]
    return torch.arange(features).repeat_interleave(firsts.diff())


def linearize_cache_indices(starts, indices, offsets, *_):
    return indices + starts[features_of(indices, offsets, len(starts) - 1)]


def lxu_cache_lookup(ids, state, *_, lxu_cache_locations_output=None, **__):
    slots = {key: slot for slot, key in enumerate(state.view(-1).tolist()) if key >= 0}
    found = torch.tensor([slots.get(key, -1) for key in ids.tolist()], dtype=torch.int32)
    return found if lxu_cache_locations_output is None else lxu_cache_locations_output.copy_(found)


def populate(ids, total, state, now, distance, lru, *_, lock_cache_line, lxu_cache_locking_counter):
    """Set-associative LRU. A line in use is never evicted. What does not fit stays in the pad."""
    locks = lxu_cache_locking_counter if lock_cache_line else torch.zeros_like(state)
    hits = torch.isin(state, ids)
    lru[hits] = now
    locks[hits] += 1
    inserted, evicted = torch.full_like(ids, -1), torch.full_like(ids, -1)
    slots = torch.full_like(ids, -1, dtype=torch.int32)
    missing = ids[~torch.isin(ids, state)].unique().tolist()
    for at, key in enumerate(missing):
        inserted[at], group = key, key % len(state)
        free = ((lru[group] < now) & (locks[group] == 0)).nonzero()[:, 0]
        if len(free):
            way = free[lru[group, free].argmin()]
            evicted[at], slots[at] = state[group, way], group * WAYS + way
            state[group, way], lru[group, way] = key, now
            locks[group, way] += 1
    calls["rows in pads"] += int((slots[: len(missing)] < 0).sum())
    count = torch.tensor([len(missing)], dtype=torch.int32)
    return inserted, evicted, slots, count, ids, ids, ids, count


def unlock(locks, locations):
    locks.view(-1)[locations[locations >= 0].unique().long()] -= 1


def compact_indices(compact_indices, compact_count, indices, masks, count):
    kept = masks[: int(count)].bool()
    for out, values in zip(compact_indices, indices, strict=True):
        out[: int(kept.sum())] = values[: int(count)][kept]
    compact_count[0] = kept.sum()


def masked_index_select(out, positions, source, count, **_):
    at = (positions[: int(count)] >= 0).nonzero()[:, 0]
    out[at] = source[positions[at].long()]


def masked_index_put(out, positions, source, count, **_):
    at = (positions[: int(count)] >= 0).nonzero()[:, 0]
    out[positions[at].long()] = source[at]


def generate_row_addrs(locations, slots, ids, _a, _b, cache, pad, _c, inserted):
    """In place of pointers, a (tensor, row) pair per lookup."""
    in_pad = {key: at for at, key in enumerate(inserted.tolist())}
    pointers = torch.empty(0)
    pairs = zip(ids.tolist(), locations.tolist(), strict=True)
    pointers.rows = [(cache, slot) if slot >= 0 else (pad, in_pad[key]) for key, slot in pairs]
    return pointers, torch.where(slots < 0, inserted, -1)


def update_row_addrs(**given):
    rows, moves = given["ssd_row_addrs_curr"].rows, given["inserted_ssd_weights_curr_next_map"]
    for at, slot in enumerate(given["lxu_cache_locations_curr"].tolist()):
        if slot >= 0:
            rows[at] = (given["lxu_cache_weights"], slot)
        elif (moved := int(moves[rows[at][1]])) >= 0:
            calls["rows moved to a later pad"] += 1
            rows[at] = (given["inserted_ssd_weights_next"], moved)


def bucket_sorted(ids, mode, first, last, size):
    ids = ids.sort(0).values
    return ids, torch.bincount(ids[:, 0] // size, minlength=last - first).view(-1, 1)


def plain_tbe(specs, feature_table_map, dtype, **options):
    return SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, dim, EmbeddingLocation.HOST, ComputeDevice.CPU) for rows, dim in specs],
        feature_table_map,
        weights_precision=SparseType.FP16 if dtype == torch.float16 else SparseType.FP32,
        optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        stochastic_rounding=False,
        **options,
    )


class Lookup(torch.autograd.Function):
    """Copies the batch's rows into a small plain TBE, runs that, and copies them back."""

    @staticmethod
    def forward(context, placeholder, tbe, arguments):
        context.tbe, context.arguments = tbe, arguments
        return Lookup.run(tbe, arguments, None)

    @staticmethod
    def backward(context, gradient):
        Lookup.run(context.tbe, context.arguments, gradient)
        return torch.zeros(0), None, None

    @staticmethod
    def run(tbe, arguments, gradient):
        ids, offsets, dtype = arguments.indices, arguments.offsets, tbe.lxu_cache_weights.dtype
        if "worker" not in vars(tbe):
            specs = [(1024, dim) for _, dim in tbe.embedding_specs]
            vars(tbe)["worker"] = plain_tbe(
                specs, tbe.feature_table_map, dtype, pooling_mode=tbe.pooling_mode
            )
        worker = tbe.worker
        worker.set_learning_rate(tbe.get_learning_rate())
        tables = torch.tensor(tbe.feature_table_map)[
            features_of(ids, offsets, len(tbe.feature_table_map))
        ]
        linear = ids + tbe.table_hash_size_cumsum[tables]
        local, pairs = linear.unique(return_inverse=True)[1], []
        weights, momenta = worker.split_embedding_weights(), worker.split_optimizer_states()
        pointers = arguments.ssd_tensors["row_addrs"].rows
        for table, key, at, (tensor, row) in zip(tables, linear, local, pointers, strict=True):
            dim = weights[table].shape[1]
            momentum = tbe.momentum1_dev.data[key : key + 1]
            if tbe.enable_optimizer_offloading:
                momentum = tensor[row, dim:].view(torch.float32)[:1]
            pairs += [
                (weights[table][at], tensor[row, :dim]),
                (momenta[table][0][at : at + 1], momentum),
            ]
        for own, real in pairs:
            own.copy_(real)
        with torch.enable_grad():
            output = worker(local, offsets, arguments.indice_weights)
        if gradient is not None:
            output.backward(gradient)
            for own, real in pairs:
                real.copy_(own)
        return output.detach()


def install():
    tbes, build = weakref.WeakSet(), training.SSDTableBatchedEmbeddingBags.__init__

    @functools.wraps(build)
    def remember(tbe, *arguments, **options):
        tbes.add(tbe)
        build(tbe, *arguments, **options)

    training.SSDTableBatchedEmbeddingBags.__init__ = remember

    def invoke(arguments, *_):
        placeholder = arguments.placeholder_autograd_tensor
        tbe = next(t for t in tbes if t.placeholder_autograd_tensor is placeholder)
        return Lookup.apply(placeholder, tbe, arguments)

    def backend(kind, width):
        db = kind(width)
        db.weights = min(
            dim for t in tbes if "_ssd_db" not in vars(t) for _, dim in t.embedding_specs
        )
        return db

    operators = Proxy(
        torch.ops.fbgemm,
        new_unified_tensor=lambda like, shape, **_: like.new_zeros(shape),
        linearize_cache_indices=linearize_cache_indices,
        lxu_cache_lookup=lxu_cache_lookup,
        ssd_cache_populate_actions=populate,
        lxu_cache_locking_counter_decrement=unlock,
        compact_indices=compact_indices,
        masked_index_select=masked_index_select,
        masked_index_put=masked_index_put,
        ssd_generate_row_addrs=generate_row_addrs,
        ssd_update_row_addrs=update_row_addrs,
        get_bucket_sorted_indices_and_bucket_tensor=bucket_sorted,
    )
    cuda = SimpleNamespace(
        current_device=lambda: torch.device("cpu"),
        current_stream=Inert,
        stream=lambda _: contextlib.nullcontext(),
        synchronize=lambda: None,
        Stream=Inert,
        Event=Inert,
    )
    training.torch = Proxy(
        torch,
        cuda=cuda,
        ops=Proxy(torch.ops, fbgemm=operators),
        empty=lambda *shape, pin_memory=False, **options: torch.empty(*shape, **options),
    )
    training.get_unique_indices_v2 = lambda ids, *_, **__: (ids,) * 4
    training.invokers = Proxy(
        training.invokers, lookup_rowwise_adagrad_ssd=SimpleNamespace(invoke=invoke)
    )
    classes = torch.classes.fbgemm
    classes.EmbeddingRocksDBWrapper = lambda *arguments, **_: backend(Backend, arguments[6])
    classes.DramKVEmbeddingCacheWrapper = lambda *arguments, **_: backend(DramBackend, arguments[0])
    classes.FeatureEvictConfig = lambda *_, **__: None
    classes.KVTensorWrapper, classes.SSDScratchPadIndicesQueue = KVTensorWrapper, PadQueue
    torch.Tensor.record_stream = lambda *_: None
    torch.Tensor.cuda = lambda self, **_: self
