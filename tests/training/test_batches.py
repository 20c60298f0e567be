import random
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from torchrec import KeyedJaggedTensor
from torchrec.distributed.train_pipeline import TrainPipelineBase, TrainPipelineSparseDist
from torchrec.metrics.metric_module import RecMetricModule, generate_metric_module
from torchrec.metrics.metrics_config import DefaultMetricsConfig
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.streamable import Pipelineable

from deltastore import Batches, Checkpointer, InvalidInputError
from tests.support import recommender
from tests.support.processes import on_ranks
from tests.support.states import assert_same


class Noisy:
    def __len__(self):
        return 5

    def __getitem__(self, at):
        return at + random.random() / 4 + torch.rand(()).item() / 4


class Counting:
    """A loader that can seek, and that must not be read again from the top."""

    def __init__(self):
        self.at = 0

    def __iter__(self):
        while self.at < 5:
            self.at += 1
            yield self.at + random.random()
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


LOADERS = {
    "shuffling": lambda: DataLoader(Noisy(), shuffle=True),
    "own generator": lambda: DataLoader(Noisy(), shuffle=True, generator=torch.Generator()),
    "persistent workers": lambda: DataLoader(
        Noisy(), shuffle=True, num_workers=1, persistent_workers=True
    ),
    "sampler": lambda: DataLoader(range(5), sampler=DistributedSampler(range(5), 1, 0)),
    "stateful": Counting,
}


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("trained", [0, 3, 4, 5, 7, 15])
def test_a_resume_goes_on_after_the_last_batch_trained(loader, trained):
    before = torch.get_rng_state()
    unbroken = [float(batch) for batch in Batches(LOADERS[loader](), epochs=3)]
    assert len(unbroken) == 15
    assert unbroken[:5] != unbroken[5:10]
    assert torch.equal(torch.get_rng_state(), before)
    first, second = (Batches(LOADERS[loader](), epochs=3) for _ in range(2))
    for _ in range(trained + 2):
        next(first, None)
    for _ in range(trained):
        first.trained()
    second.load_state_dict(first.state_dict())
    assert [float(batch) for batch in second] == unbroken[trained:]


def test_an_empty_loader_ends_and_miscounting_is_refused():
    batches = Batches([], epochs=None)
    assert list(batches) == []
    with pytest.raises(InvalidInputError, match="more often"):
        batches.trained()


@dataclass
class Batch(Pipelineable):
    features: KeyedJaggedTensor

    def to(self, device, non_blocking=False):
        return self

    def record_stream(self, stream):
        pass


class Task(recommender.Recommender):
    def forward(self, batch):
        loss = super().forward(batch.features)
        return loss, loss.detach()


def collate(samples):
    return Batch(recommender.features_at(samples[0]))


def run_pipeline(url, kind, stop, seed):
    recommender.Recommender = Task
    job = recommender.Job("row+column+table", seed=seed)
    dense = dict(job.model.module.head.named_parameters())
    optimizer = KeyedOptimizerWrapper(dense, partial(torch.optim.Adam, lr=0.01))
    job.optimizers = [CombinedOptimizer([job.model.fused_optimizer, optimizer])]
    batches = Batches(DataLoader(range(8), shuffle=True, collate_fn=collate), epochs=2)
    pipeline = kind(job.model, job.optimizers[0], torch.device("cpu"))
    with job.attach(url, state={"batches": batches}) as checkpointer:
        resumed = checkpointer.restore()
        for step in range(resumed.step + 1 if resumed else 1, stop + 1):
            pipeline.progress(batches)
            batches.trained()
            checkpointer.save(step)
    job.optimizers = []
    return job.state()


@pytest.mark.parametrize("kind", [TrainPipelineSparseDist, TrainPipelineBase])
def test_a_pipeline_that_reads_ahead_resumes_exactly(tmp_path, kind):
    unbroken = on_ranks(2, run_pipeline, tmp_path / "unbroken", kind, 12, 0)[0]
    on_ranks(2, run_pipeline, tmp_path / "broken", kind, 7, 0)
    assert_same(on_ranks(2, run_pipeline, tmp_path / "broken", kind, 12, 1)[0], unbroken)


def run_metrics(url, stop):
    device, rank = torch.device("cpu"), dist.get_rank()
    metrics = generate_metric_module(RecMetricModule, DefaultMetricsConfig, 16, 2, rank, {}, device)
    with Checkpointer(nn.Module(), url, state={"metrics": metrics}) as checkpointer:
        resumed = checkpointer.restore()
        for step in range(resumed.step + 1 if resumed else 1, stop + 1):
            values = torch.rand(2, 16, generator=torch.Generator().manual_seed(step * 2 + rank))
            metrics.update(
                {"label": values[0].round(), "prediction": values[1], "weight": torch.ones(16)}
            )
            checkpointer.save(step)
    results = metrics.compute()
    results = results.resolve() if hasattr(results, "resolve") else results
    return None if rank else results["ne-DefaultTask|lifetime_ne"].item()


def test_lifetime_metrics_resume(tmp_path):
    unbroken = on_ranks(2, run_metrics, tmp_path / "unbroken", 6)
    assert on_ranks(2, run_metrics, tmp_path / "broken", 3) != unbroken
    assert on_ranks(2, run_metrics, tmp_path / "broken", 6) == unbroken
