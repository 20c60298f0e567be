"""Runs that are killed and resumed, against unbroken ones."""

import os
import signal

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper

from deltastore import DeltaStore
from deltastore.lightning import DeltaCheckpoint
from tests.support import lit, recommender
from tests.support.processes import on_ranks
from tests.support.states import assemble, assert_same


class Plain(lit.Module):
    dies_at = None

    def on_train_batch_start(self, *_):
        """It leaves the generators alone."""
        if self.global_step == self.dies_at:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    def state(self):
        optimizer = self.trainer.optimizers[0]
        sums = {f"{n}/sum": optimizer.state[p]["sum"] for n, p in self.named_parameters()}
        return assemble(self.state_dict() | sums)


class Fsdp(Plain):
    def configure_model(self):
        self.net.head[1] = torch.nn.Identity()
        if not hasattr(self.net, "unshard"):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


class Sharded(Plain):
    def __init__(self, seed, **_):
        pl.LightningModule.__init__(self)
        self.seed = seed

    def configure_model(self):
        if not hasattr(self, "job"):
            self.job = recommender.Job("row+column+table", seed=self.seed)
            self.model = self.job.model

    def training_step(self, _):
        return self.job.loss(self.global_step)

    def configure_optimizers(self):
        head = {name: each for name, each in self.model.named_parameters() if "head" in name}
        dense = KeyedOptimizerWrapper(head, torch.optim.Adam)
        return CombinedOptimizer([self.model.fused_optimizer, dense])

    def state(self):
        return self.job.state()


class TorchRecStrategy(DDPStrategy):
    def configure_ddp(self):
        pass


def fit(kind, folder, how):
    os.environ["LOCAL_RANK"] = str(dist.get_rank())
    strategy = "auto"
    if kind is Fsdp:
        strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
        strategy.cluster_environment = LightningEnvironment()
    elif kind is Sharded:
        strategy = TorchRecStrategy(cluster_environment=LightningEnvironment())
    module = kind(rows=2000, seed=int(how == "resumed"), sparse=False)
    module.dies_at = 3 * lit.STEPS // dist.get_world_size() + 1 if how == "killed" else None
    saver = DeltaCheckpoint(folder, monitor="score", save_last=True)
    trainer = lit.trainer(
        saver,
        strategy=strategy,
        devices=dist.get_world_size(),
        max_epochs=5,
        use_distributed_sampler=kind is not Plain,
    )
    trainer.fit(module, ckpt_path="last" if how == "resumed" else None)
    last = module.state()
    trainer.validate(module, ckpt_path="best", verbose=False)
    best = (
        {key: value for key, value in module.state().items() if "/" not in key}
        if kind is Sharded
        else assemble(module.state_dict())
    )
    return last, best


def resumed_and_unbroken(kind, folder):
    return fit(kind, folder / "ours", "resumed"), fit(kind, folder / "unbroken", "")


@pytest.mark.parametrize(("kind", "ranks"), [(Plain, 1), (Fsdp, 2), (Sharded, 2)])
def test_a_killed_run_ends_as_an_unbroken_one(tmp_path, kind, ranks):
    on_ranks(ranks, fit, kind, tmp_path / "ours", "killed", may_die=range(ranks))
    assert (tmp_path / "ours/last.ckpt").stat().st_size < 20_000
    for resumed, unbroken in on_ranks(ranks, resumed_and_unbroken, kind, tmp_path):
        assert_same(resumed, unbroken)
        last, best = resumed
        assert not all(value.equal(last[key]) for key, value in best.items())
    store = DeltaStore(tmp_path / "ours/deltastore")
    assert store.verify().ok and len(store.versions()) <= 3
