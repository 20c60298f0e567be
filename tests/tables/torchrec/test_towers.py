"""Real sharded towers, with several ranks standing for one host or for one host each."""

import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.nn.parallel import DistributedDataParallel
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, embedding_tower_sharding
from torchrec.distributed.embedding_tower_sharding import (
    EmbeddingTowerCollectionSharder,
    EmbeddingTowerSharder,
)
from torchrec.distributed.types import (
    EmbeddingModuleShardingPlan,
    EnumerableShardingSpec,
    ParameterSharding,
    ShardingPlan,
    ShardMetadata,
)
from torchrec.modules.embedding_tower import EmbeddingTower, EmbeddingTowerCollection

from deltastore import Checkpointer, MismatchError, load
from deltastore.cli import main
from tests.support.plain import assert_resumes_exactly, restored, trained_and_saved
from tests.support.processes import on_ranks
from tests.support.states import assemble, assert_same

ROWS, DIM = 600, 8


class Interaction(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(DIM, 4)

    def forward(self, pooled):
        return self.linear(pooled.values())


def tower(name, device):
    config = EmbeddingBagConfig(ROWS, DIM, name, feature_names=[name])
    return EmbeddingTower(EmbeddingBagCollection([config], device=device), Interaction())


class Net(nn.Module):
    def __init__(self, device="cpu", grouped="ab"):
        super().__init__()
        self.many = EmbeddingTowerCollection([tower(n, torch.device(device)) for n in grouped])
        self.one = tower("c", torch.device(device))
        self.head = nn.Linear(12, 1)

    def forward(self, features):
        outputs = torch.cat([self.many(features), self.one(features)], dim=1)
        return (self.head(outputs) - 1).square().mean()


def on_host(host, per_host):
    ranks, rows = range(host * per_host, (host + 1) * per_host), ROWS // per_host
    shards = [
        ShardMetadata([at * rows, 0], [rows, DIM], f"rank:{rank}/cpu")
        for at, rank in enumerate(ranks)
    ]
    return ParameterSharding("table_row_wise", "fused", list(ranks), EnumerableShardingSpec(shards))


def without_device_ids(module, device_ids, **options):
    """TorchRec passes the tower's device, which DDP accepts only if it is a GPU."""
    return DistributedDataParallel(module, **options)


class Job:
    """`hosts` has the host of each of the towers a, b and c."""

    def __init__(self, hosts, per_host, seed=0, grouped="ab"):
        os.environ["LOCAL_WORLD_SIZE"] = str(per_host)
        embedding_tower_sharding.DistributedDataParallel = without_device_ids
        torch.manual_seed(seed)
        net = Net("meta", grouped)
        tables = [p for name, p in net.named_parameters() if "embedding_bags" in name]
        _apply_optimizer_in_backward(torch.optim.Adagrad, tables, {"lr": 0.1})
        places = {name: on_host(host, per_host) for name, host in zip("abc", hosts, strict=True)}
        plan = {
            "many": EmbeddingModuleShardingPlan({name: places[name] for name in grouped}),
            "one": EmbeddingModuleShardingPlan({"c": places["c"]}),
        }
        sharders = [EmbeddingTowerCollectionSharder(), EmbeddingTowerSharder()]
        self.model = DistributedModelParallel(net, plan=ShardingPlan(plan), sharders=sharders)
        self.dense = {n: p for n, p in self.model.named_parameters() if "embedding_bags" not in n}
        self.optimizer = torch.optim.Adam(self.dense.values(), lr=0.01)

    def attach(self, url):
        return Checkpointer(self.model, url, optimizer=self.optimizer, timeout=60)

    def train(self, *steps):
        for step in steps:
            random = torch.Generator().manual_seed(step * 10 + dist.get_rank())
            ids = torch.randint(ROWS, (12,), generator=random)
            self.optimizer.zero_grad()
            self.model(KeyedJaggedTensor(list("abc"), ids, lengths=torch.ones_like(ids))).backward()
            self.optimizer.step()

    def state(self):
        state = dict(self.model.state_dict())
        for key, values in self.model.fused_optimizer.state_dict()["state"].items():
            state[f"{key}/momentum"], *_ = values.values()
        for name, parameter in self.dense.items():
            state |= {f"{name}/{k}": v for k, v in self.optimizer.state.get(parameter, {}).items()}
        return assemble(state)


@pytest.mark.parametrize(("hosts", "per_host"), [((0, 0, 0), 2), ((0, 1, 1), 1)])
def test_towers_resume_exactly_from_small_deltas(url, hosts, per_host):
    versions = on_ranks(2, assert_resumes_exactly, partial(Job, hosts, per_host), url)[0]
    assert 0 < versions[3].rows <= 48


def save(make, url):
    return trained_and_saved(make, url).state()


def restore_without_a_tower(url):
    with (
        Job((0, 1, 1), 1, grouped="a").attach(url) as checkpointer,
        pytest.raises(MismatchError, match=r"only version 3 has \['many.towers.1"),
    ):
        checkpointer.restore()


def test_towers_move_between_hosts_and_into_a_model_that_is_not_sharded(url, tmp_path):
    saved = on_ranks(4, save, partial(Job, (0, 1, 1), 2), url)[0]
    assert_same(on_ranks(4, restored, partial(Job, (0, 1, 1), 2), url)[0], saved)
    assert_same(on_ranks(2, restored, partial(Job, (1, 0, 0), 1), url)[0], saved)
    assert_same(on_ranks(3, restored, partial(Job, (0, 0, 0), 3), url)[0], saved)
    on_ranks(2, restore_without_a_tower, url)
    weights = {key: value for key, value in saved.items() if "/" not in key}
    load(model := Net(), url)
    assert_same(dict(model.state_dict()), weights)
    assert main(["restore", str(url), str(tmp_path / "model.safetensors")]) == 0
    assert_same(load_file(tmp_path / "model.safetensors"), weights)
