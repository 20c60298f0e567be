"""A bare fused kernel and a dense head, on the device of a rig from `devices`."""

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from torch import nn

from tests.support import plain
from tests.support.states import whole

DIM, BATCH = 8, 6


class Model(nn.Module):
    def __init__(self, tbe):
        super().__init__()
        self.tbe, self.head = tbe, nn.Linear(DIM, 1)

    def forward(self, ids, offsets):
        return (self.head(self.tbe(ids, offsets).view(-1, DIM)) - 1).square().mean()


class Job(plain.Job):
    """With `cached`, three batches fill the UVM cache, so that later ones evict."""

    def __init__(
        self,
        rig,
        tables=3,
        rows=400,
        optimizer="EXACT_ROWWISE_ADAGRAD",
        cached=False,
        pipeline=False,
        cache_precision="FP32",
        seed=0,
    ):
        torch.manual_seed(seed)
        self.device, self.rows = rig.device, [rows + table for table in range(tables)]
        cache = {"cache_sets": 2, "cache_precision": SparseType[cache_precision]}
        self.tbe = rig.tbe(
            self.rows,
            DIM,
            cache | {"prefetch_pipeline": pipeline} if cached else None,
            optimizer=EmbOptimType[optimizer],
            learning_rate=0.1,
        )
        for weight in self.tbe.split_embedding_weights():
            weight.copy_(torch.randn(weight.shape))
        self.model = Model(self.tbe)
        self.model.head.to(rig.device)
        self.optimizers = [torch.optim.Adam(self.model.head.parameters(), lr=0.01, foreach=False)]

    def batch(self, step):
        random = torch.Generator().manual_seed(step)
        ids = torch.cat([torch.randint(rows, (BATCH,), generator=random) for rows in self.rows])
        return ids.to(self.device), torch.arange(len(ids) + 1).to(self.device)

    def backward(self, step):
        self.model.head.zero_grad()
        self.model(*self.batch(step)).backward()

    def weights(self):
        self.tbe.flush()
        return whole([self.tbe.split_embedding_weights(), dict(self.model.head.state_dict())])

    def state(self):
        optimizers = [self.tbe.split_optimizer_states(), self.optimizers[0].state_dict()]
        return [self.weights(), whole([optimizers, self.tbe.iter])]
