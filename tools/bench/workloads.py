"""The models that the benchmark saves."""

import statistics

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.types import ShardingPlan
from torchrec.models.dlrm import DLRM
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.optimizers import in_backward_optimizer_filter

from bench.measuring import seconds

# The number of distinct values of each categorical feature of the Criteo Kaggle data set.
CRITEO = [
    1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194,
    27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572,
]  # fmt: skip
BATCH = 2048
STEPS = 100
"""Between two saves."""
_CPU = torch.device("cpu")


class Workload:
    """A DLRM with fused row-wise Adagrad, on ids that follow Zipf(1.05), scattered over tables."""

    def __init__(self, sizes: list[int], dim: int, device: torch.device = _CPU) -> None:
        if not dist.is_initialized():
            backend = dist.get_default_backend_for_device(device)
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        self.device = device
        self.sizes, self.names = sizes, [f"t{at}" for at in range(len(sizes))]
        configs = [
            EmbeddingBagConfig(rows, dim, name, feature_names=[name])
            for name, rows in zip(self.names, sizes, strict=True)
        ]
        tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
        _apply_optimizer_in_backward(RowWiseAdagrad, tables.parameters(), {"lr": 0.01})
        places = dict.fromkeys(self.names, sharding_plan.table_wise(0, compute_kernel="fused"))
        plan = sharding_plan.construct_module_sharding_plan(tables, places, device_type=device.type)
        self.model = DistributedModelParallel(
            DLRM(tables, 13, [512, 256, 64, dim], [512, 256, 1], device),
            device=device,
            plan=ShardingPlan({"sparse_arch.embedding_bag_collection": plan}),
        )
        self.tables = self.model.module.sparse_arch.embedding_bag_collection
        dense = dict(in_backward_optimizer_filter(self.model.named_parameters()))
        self.optimizer = torch.optim.SGD(dense.values(), lr=0.01)
        self._random = np.random.default_rng(0)

    def features(self, ids: Tensor | None = None) -> KeyedJaggedTensor:
        if ids is None:
            rows, power = np.array(self.sizes)[:, None], -0.05
            shares = self._random.random((len(rows), BATCH))
            ranks = (1 + shares * ((rows + 1.0) ** power - 1)) ** (1 / power)
            ids = torch.from_numpy(ranks.astype(np.int64) * 2_654_435_761 % rows).view(-1)
        ids = ids.to(self.device)
        return KeyedJaggedTensor(self.names, ids, lengths=torch.ones_like(ids))

    def step(self, features: KeyedJaggedTensor) -> None:
        labels = (features.values()[:BATCH] % 2).float()
        logits = self.model(torch.rand(BATCH, 13, device=self.device), features)[:, 0]
        self.optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
        self.optimizer.step()

    def sparse_step(self, features: KeyedJaggedTensor) -> None:
        """Changes the same rows as `step`, in a fraction of the time."""
        self.tables(features).values().add(0.1).square().sum().backward()

    def lookup_seconds(self, batches: list[KeyedJaggedTensor]) -> float:
        return statistics.median(seconds(lambda: self.sparse_step(batch)) for batch in batches)

    def touch(self, rows: int) -> list[Tensor]:
        """Trains that many rows of each table, at random. Returns their sorted ids."""
        ids = torch.stack(
            [torch.from_numpy(self._random.choice(n, rows, replace=False)) for n in self.sizes]
        )
        for some in ids.split(1 << 18, dim=1):
            self.sparse_step(self.features(some.reshape(-1)))
        return list(ids.sort().values)

    def state(self) -> dict[str, object]:
        return {"model": self.model.state_dict(), "fused": self.model.fused_optimizer.state_dict()}

    def tensors(self) -> dict[str, Tensor]:
        """The same, as plain tensors."""
        flat = dict(self.model.state_dict())
        for state in self.model.fused_optimizer.state_dict()["state"].values():
            flat |= state
        return {
            k: v.local_shards()[0].tensor if hasattr(v, "local_shards") else v
            for k, v in flat.items()
        }

    def columns(self) -> list[tuple[Tensor, Tensor]]:
        """Each table's weights and momentum."""
        tensors, prefix = self.tensors(), "sparse_arch.embedding_bag_collection.embedding_bags"
        return [(tensors[f"{prefix}.{n}.weight"], tensors[f"{n}.momentum1"]) for n in self.names]
