from functools import partial

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder, EmbeddingBagSharder
from torchrec.distributed.types import ShardingPlan

from deltastore import Checkpointer, DeltaStore, load
from tests.support import recommender
from tests.support.plain import assert_resumes_exactly, restored, trained_and_saved
from tests.support.processes import on_ranks
from tests.support.states import assemble, assert_same

ROWS, DIM = recommender.ROWS["a"], recommender.DIM


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(ROWS, DIM, mode="sum", include_last_offset=True)
        self.head = nn.Linear(DIM, 1)

    def forward(self, ids):
        return (self.head(self.bag(ids, torch.arange(len(ids) + 1))) - 1).square().mean()


class Job:
    def __init__(self, plan, seed=0):
        torch.manual_seed(seed)
        size, like = dist.get_world_size(), recommender.collection()
        place = recommender.module_plan(like, plan, EmbeddingBagCollectionSharder(), size)["a"]
        fused = {"optimizer": EmbOptimType.EXACT_ADAGRAD, "learning_rate": 0.1}
        self.model = DistributedModelParallel(
            Net(),
            plan=ShardingPlan({"bag": plans.EmbeddingModuleShardingPlan({"weight": place})}),
            sharders=[EmbeddingBagSharder(fused_params=fused)],
        )
        stepped = self.model if plan == "data" else self.model.module.head
        self.optimizer = torch.optim.Adagrad(stepped.parameters(), lr=0.1)

    def attach(self, url):
        return Checkpointer(self.model, url, optimizer=self.optimizer, timeout=60)

    def train(self, *steps):
        for step in steps:
            random = torch.Generator().manual_seed(step * 10 + dist.get_rank())
            self.optimizer.zero_grad()
            self.model(torch.randint(ROWS, (4,), generator=random)).backward()
            self.optimizer.step()

    def state(self):
        state = dict(self.model.state_dict())
        for values in self.model.fused_optimizer.state_dict()["state"].values():
            state["momentum"], *_ = values.values()
        for parameter, values in self.optimizer.state.items():
            if parameter.numel() == ROWS * DIM:
                state["momentum"] = values["sum"].view(ROWS, DIM)
        return assemble(state)


@pytest.mark.parametrize("plan", ["row", "data"])  # TorchRec cannot train it by columns.
def test_a_sharded_bag_resumes_exactly_from_small_deltas(url, plan):
    versions = on_ranks(2, assert_resumes_exactly, partial(Job, plan), url)[0]
    assert 0 < versions[3].rows <= 16
    assert list(DeltaStore(url).tables()["bag"].columns) == ["weight", "momentum1"]


def save(plan, url):
    return trained_and_saved(partial(Job, plan), url).state()


def test_it_restores_under_another_plan_and_loads_into_a_plain_bag(url):
    saved = on_ranks(2, save, "row", url)[0]
    assert saved["momentum"].any()
    for plan in ("column3", "data"):
        assert_same(on_ranks(3, restored, partial(Job, plan), url)[0], saved)
    load(model := Net(), url)
    assert_same(dict(model.state_dict()), {k: v for k, v in saved.items() if k != "momentum"})
