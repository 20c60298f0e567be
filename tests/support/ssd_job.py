"""A bare SSD TBE on the emulated native layer, beside a plain TBE as its oracle."""

import functools

import torch
import torch.distributed as dist
from fbgemm_gpu import split_table_batched_embeddings_ops_common as common
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.tbe.ssd import SSDTableBatchedEmbeddingBags, training
from torch import nn

from deltastore import Checkpointer, DeltaStore
from tests.support import ssd_native
from tests.support.processes import on_ranks
from tests.support.ssd_native import plain_tbe
from tests.support.states import assert_same

ROWS, DIMS, FEATURES = 150, {"a": 8, "b": 16}, [0, 1, 1]
SPREAD = (1 << 40) // ROWS


def emulated(test):
    """Runs a test in a process of its own, with the native layer installed."""

    @functools.wraps(test)
    def isolated(*args, **kwargs):
        if not dist.is_initialized():
            return on_ranks(1, functools.partial(isolated, *args, **kwargs))[0]
        ssd_native.install()
        return test(*args, **kwargs)

    return isolated


class Job:
    """A bare SSD TBE with one cache set. `backend` makes it keyed, and offloads momentum."""

    def __init__(self, folder, backend=None, fp16=False, prefetch=False, evicts=False, **zch):
        self.spread, self.prefetch, self.ahead = SPREAD if backend else 1, prefetch, None
        options = {}
        if backend:
            policy = common.EvictionPolicy(meta_header_lens=[16 // (2 if fp16 else 4)] * 2)
            if evicts:
                policy = policy._replace(eviction_trigger_mode=3, ttls_in_mins=[1, 1])
            options["backend_type"] = training.BackendType[backend]
            options["kv_zch_params"] = training.KVZCHParams(
                [(0, 4)] * 2, [1 << 38] * 2, True, backend == "DRAM", policy, **zch
            )
        self.tbe = SSDTableBatchedEmbeddingBags(
            [(1 << 40 if backend else ROWS, dim) for dim in DIMS.values()],
            FEATURES,
            1,
            str(folder / "ssd"),
            weights_precision=SparseType.FP16 if fp16 else SparseType.FP32,
            learning_rate=0.1,
            prefetch_pipeline=prefetch,
            table_names=list(DIMS),
            **options,
        )
        self.dtype = self.tbe.lxu_cache_weights.dtype
        self.oracle = plain_tbe(
            [(ROWS, d) for d in DIMS.values()], FEATURES, self.dtype, learning_rate=0.1
        )

    def fill(self):
        """Gives the backend the oracle's rows."""
        for start, weights in zip(
            self.tbe.table_hash_size_cumsum, self.oracle.split_embedding_weights(), strict=False
        ):
            weights.uniform_(-1, 1)
            rows = nn.functional.pad(weights, (0, self.tbe.cache_row_dim - weights.shape[1]))
            self.tbe.ssd_db.set(torch.arange(ROWS) * self.spread + start, rows, ROWS)
        return self

    def attach(self, url, **options):
        return Checkpointer(self.tbe, url, **options)

    def batch(self, step):
        ids = torch.randint(ROWS, (72,), generator=torch.Generator().manual_seed(step))
        return ids, torch.arange(0, 73, 2)

    def train(self, *steps):
        for step in steps:
            ids, offsets = self.batch(step)
            for ahead in (step, step + 1)[self.ahead == step :] if self.prefetch else ():
                self.tbe.prefetch(self.batch(ahead)[0] * self.spread, offsets)
                self.ahead = ahead
            outputs = self.tbe(ids * self.spread, offsets), self.oracle(ids, offsets)
            assert_same(*(output.detach() for output in outputs))
            for output in outputs:
                output.square().sum().backward()

    def assert_stored(self, url):
        weights, momenta = (
            self.oracle.split_embedding_weights(),
            self.oracle.split_optimizer_states(),
        )
        for table, weight, (momentum,) in zip(DIMS, weights, momenta, strict=True):
            rows = DeltaStore(url).read(table)
            assert rows.ids.tolist() == [at * self.spread for at in range(ROWS)]
            assert_same(
                [torch.from_numpy(rows.columns[c]) for c in ("weight", "momentum1")],
                [weight, momentum],
            )
