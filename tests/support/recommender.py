"""A real TorchRec model, under any sharding plan."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
)
from torchrec.distributed import DistributedModelParallel, ShardingEnv
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.optimizers import in_backward_optimizer_filter

from deltastore import Checkpointer
from tests.support.states import assemble

ROWS = {"a": 1001, "b": 700, "c": 6}
FEATURES = {"a": ["f0", "f1"], "b": ["f1"], "c": ["f2"]}  # f1 feeds two tables.
DIM = 24
OPTIMIZERS = {"rowwise": RowWiseAdagrad, "adagrad": torch.optim.Adagrad, "sgd": torch.optim.SGD}


def rank_and_size():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def features_at(step, *, weighted=False, sizes=None, rank=None):
    """`sizes` gives each feature a batch size of its own."""
    rank = rank_and_size()[0] if rank is None else rank
    random = torch.Generator().manual_seed(step * 100 + rank)
    lengths = [torch.randint(1, 3, (size,), generator=random) for size in sizes or [4] * 3]
    values = torch.cat(
        [
            torch.randint(rows, (int(length.sum()),), generator=random)
            for rows, length in zip(ROWS.values(), lengths, strict=True)
        ]
    )
    keys, options = ["f0", "f1", "f2"], {}
    if weighted:
        options["weights"] = torch.rand(len(values), generator=random)
    if sizes:
        options["stride_per_key_per_rank"] = [[size] for size in sizes]
        options["inverse_indices"] = (keys, torch.stack([torch.arange(4) % n for n in sizes]))
    return KeyedJaggedTensor(keys, values, lengths=torch.cat(lengths), **options)


class Recommender(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.sparse = sparse
        self.head = nn.Sequential(nn.Linear(DIM, 4), nn.Dropout(0.2), nn.Linear(4, 1))

    def forward(self, features):
        found = self.sparse(features)
        if hasattr(found, "length_per_key"):
            vectors = found.values().view(-1, DIM)
        else:
            vectors = torch.cat([jagged.values() for jagged in found.values()])
        return (self.head(vectors.float()) - 1).square().mean()


def collection(pooled=True, weighted=False, dtype="FP32", device="meta"):
    config = EmbeddingBagConfig if pooled else EmbeddingConfig
    tables = [
        config(rows, DIM, name, DataType[dtype], FEATURES[name]) for name, rows in ROWS.items()
    ]
    if pooled:
        return EmbeddingBagCollection(tables, weighted, torch.device(device))
    return EmbeddingCollection(tables, torch.device(device))


def placement(name, position, size, device="cpu"):
    everyone = list(range(size))
    return {
        "table": lambda: plans.table_wise((position + 1) % size, compute_kernel="fused"),
        "table0": lambda: plans.table_wise(0, compute_kernel="fused"),
        "dense": lambda: plans.table_wise(size - 1, compute_kernel="dense"),
        "row": lambda: plans.row_wise(compute_kernel="fused"),
        "uneven": lambda: plans.row_wise(
            ([*[1] * (size - 1), list(ROWS.values())[position] - size + 1], device),
        ),
        "column": lambda: plans.column_wise((everyone * 2)[-2:], compute_kernel="fused"),
        "column3": lambda: plans.column_wise((everyone * 3)[:3], compute_kernel="fused"),
        "data": plans.data_parallel,
        "cached": lambda: plans.table_wise(0, compute_kernel="fused_uvm_caching"),
        "uvm": lambda: plans.table_wise(0, compute_kernel="fused_uvm"),
    }[name]()


def module_plan(module, plan, sharder, size, device="cpu"):
    names = plan.split("+") if "+" in plan else [plan] * 3
    tables = plans.construct_module_sharding_plan(
        module,
        {t: placement(names[at], at, size, device) for at, t in enumerate(ROWS)},
        sharder=sharder,
        local_size=size,
        world_size=size,
        device_type=device,
    )
    for table in tables.values():
        if table.compute_kernel == "quant":  # Given sizes, row_wise assumes one serving process.
            table.compute_kernel = "fused"
            for rank, shard in enumerate(table.sharding_spec.shards):
                shard.placement._rank = rank
    return tables


class Job:
    """`plan` is a placement for all tables, three joined by "+", or None for no sharding."""

    device = torch.device("cpu")

    def __init__(
        self,
        plan="table",
        optimizer="rowwise",
        seed=0,
        fused=None,
        dtensor=False,
        sizes=None,
        device=device,
        **kind,
    ):
        rank, size = rank_and_size()
        self.device = device
        torch.manual_seed(seed)
        self.batch = {"weighted": kind.get("weighted", False), "sizes": sizes}
        self.model = Recommender(collection(**kind, device="meta" if plan else "cpu"))
        tables = OPTIMIZERS[optimizer]
        if plan:
            if not fused:
                _apply_optimizer_in_backward(tables, self.model.sparse.parameters(), {"lr": 0.1})
            pooled = kind.get("pooled", True)
            sharder = (EmbeddingBagCollectionSharder if pooled else EmbeddingCollectionSharder)(
                fused_params=fused
            )
            tables_plan = module_plan(self.model.sparse, plan, sharder, size, device.type)
            self.model.head.to(device)
            self.model = DistributedModelParallel(
                self.model,
                ShardingEnv(size, rank, dist.group.WORLD, output_dtensor=dtensor),
                device,
                ShardingPlan({"sparse": tables_plan}),
                [sharder],
            )
        self.forward = self.model
        named = dict(in_backward_optimizer_filter(self.model.named_parameters()))
        self.optimizers = [torch.optim.Adam([p for n, p in named.items() if "head" in n], lr=0.01)]
        if rest := [p for n, p in named.items() if "head" not in n and p.numel()]:
            self.optimizers.append(tables(rest, lr=0.1))
        torch.manual_seed(seed * 100 + rank)

    def attach(self, url, **options):
        return Checkpointer(self.model, url, optimizer=self.optimizers, timeout=60, **options)

    def loss(self, step):
        return self.forward(features_at(step, **self.batch).to(self.device))

    def train(self, *steps):
        for step in steps:
            self.loss(step).backward()
            for optimizer in self.optimizers:
                optimizer.step()
            for optimizer in self.optimizers:
                optimizer.zero_grad()

    def state(self):
        """The whole model and its optimizers, under names that no plan changes."""
        state = dict(self.model.state_dict())
        if hasattr(self.model, "fused_optimizer"):
            for key, values in self.model.fused_optimizer.state_dict()["state"].items():
                state |= {f"{key}/{name.partition('.')[2]}": v for name, v in values.items()}
        names = {id(parameter): name for name, parameter in self.model.named_parameters()}
        for optimizer in self.optimizers:
            for parameter, values in optimizer.state.items():
                key = names[id(parameter)]
                if "head" in key:
                    state |= {f"{key}/{name}": value for name, value in values.items()}
                elif "sum" in values:
                    state[f"{key}/momentum1"] = values["sum"].squeeze(1)
        return assemble(state)
