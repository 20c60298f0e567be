"""The GPU path, on plain torch tables, which need no CUDA build of FBGEMM."""

from functools import partial

import pytest
import torch

from deltastore.tables import shard
from tests.support.plain import Job, Net, assert_resumes_exactly, restored
from tests.support.states import assert_same


@pytest.mark.cuda
@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("budget", [0, 20_000, 1 << 30])
def test_gpu_training_resumes_exactly(url, sparse, budget):
    make = partial(Job, model=partial(Net, sparse=sparse), device="cuda")
    assert 0 < assert_resumes_exactly(make, url, staging_bytes=budget)[3].rows <= 32


@pytest.mark.cuda
def test_a_gpu_checkpoint_restores_on_a_cpu(url):
    job = Job(device="cuda")
    with job.attach(url) as checkpointer:
        checkpointer.save(0)
        job.train(0)
        checkpointer.save(1)
        assert torch.from_numpy(checkpointer._saver._staging._buffer).is_pinned()
    assert_same(restored(Job, url), job.state())


@pytest.mark.cuda
def test_marking_never_waits_for_the_device(url):
    job = Job(torch.optim.SGD, device="cuda")
    with job.attach(url):
        job.backward(0)
        torch.cuda.set_sync_debug_mode("error")
        try:
            job.optimizers[0].step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert job.model.items.weight.grad.is_sparse


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_gathering_in_pieces_equals_gathering_at_once(monkeypatch, device):
    monkeypatch.setattr(shard, "_DEVICE_PIECE_BYTES", 100)
    table, index = torch.randn(50, 8, device=device), torch.arange(0, 50, 3)
    shard.gather_in_pieces(table, index, out := torch.empty(len(index), 8))
    assert torch.equal(out, table[index].cpu())


@pytest.mark.parametrize("budget", [0, 1 << 30])
def test_memory_that_numpy_cannot_reach_goes_through_windows(url, monkeypatch, budget):
    monkeypatch.setattr(shard.Shard, "view", lambda *_: None)
    monkeypatch.setattr("deltastore.loading.rows.WINDOW_BYTES", 3000)
    assert_resumes_exactly(Job, url, staging_bytes=budget, chunk_bytes=512)
