"""TorchRec's own wrapper of the Triton kernel, around a stand-in: no wheel has the kernel."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torchrec.distributed import batched_embedding_kernel as kernels
from torchrec.distributed import embedding_lookup

from tests.support.needs import needs_torchrec
from tests.support.plain import restored
from tests.support.recommender import Job
from tests.support.states import assert_same

pytestmark = needs_torchrec("1.8", "the Triton kernel")


class Kernel(nn.Module):
    def __init__(self, embedding_specs, learning_rate, **_):
        super().__init__()
        self.specs, self.learning_rate = embedding_specs, learning_rate
        sizes = torch.tensor([0, *(rows * dim for rows, dim in embedding_specs)])
        self.table_offsets = sizes.cumsum(0)
        self.weight = torch.zeros(int(sizes.sum()))
        self.momenta = [torch.zeros(rows) for rows, _ in embedding_specs]

    def split_embedding_weights(self):
        flat = self.weight.tensor_split(self.table_offsets[1:-1])
        return [each.view(spec) for each, spec in zip(flat, self.specs, strict=True)]

    def get_optimizer_state(self):
        return [{"sum": momentum} for momentum in self.momenta]

    def flush(self):
        pass


@pytest.fixture
def use_triton(monkeypatch):
    module = SimpleNamespace(TritonTableBatchedEmbeddingBags=Kernel)
    for package in ("deeplearning.fbgemm.fbgemm_gpu.fb.triton", "torchrec.distributed.triton_tbe"):
        monkeypatch.setitem(sys.modules, f"{package}.triton_table_batched_embeddings", module)
    monkeypatch.setattr(
        embedding_lookup.GroupedPooledEmbeddingsLookup,
        "_create_embedding_kernel",
        lambda _, config, *__, **___: kernels.TritonBatchedFusedEmbeddingBag(
            config, torch.distributed.group.WORLD, torch.device("cuda")
        ),
    )
    return monkeypatch


def kernel_of(job):
    return job.model.module.sparse._lookups[0]._emb_modules[0].emb_module


def test_its_rows_are_compared_and_restore_into_either_kernel(url, one_rank, use_triton):
    job, fresh = Job(), Job(seed=1)
    kernel = kernel_of(job)
    with job.attach(url) as checkpointer:
        checkpointer.save(0)
        kernel.split_embedding_weights()[1].data[[3, 9]] = 1
        kernel.momenta[0].data[5], kernel.learning_rate = 2, 0.5
        assert checkpointer.save(1).result().rows == 3
    with fresh.attach(url) as checkpointer:
        checkpointer.restore()
    assert_same(fresh.state(), job.state())
    assert kernel_of(fresh).learning_rate == 0.5
    use_triton.undo()
    assert_same(restored(Job, url), job.state())
