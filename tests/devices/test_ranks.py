"""Several ranks, whose own messages must stay on the CPU."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

from tests.support import plain, recommender
from tests.support.devices import Cuda, Fake, needs_fbgemm_cuda
from tests.support.needs import needs_fake_device
from tests.support.processes import on_ranks
from tests.support.states import assert_same


def with_a_default_device(url, kind):
    device = kind().device
    make = partial(plain.Job, model=partial(plain.Net, sparse=False), device=device)
    job, fresh = make(), make(seed=9)
    for each in (job, fresh):
        each.train(0)
    torch.set_default_device(device)
    with job.attach(url, timeout=20, handle_signals=True) as checkpointer:
        checkpointer.save(0).result()
        assert not checkpointer.stop_requested()
        assert checkpointer.save(1).result().rows == 0
        assert checkpointer.audit() == {}
    saved = job.state()
    with fresh.attach(url, timeout=20) as checkpointer:
        checkpointer.restore()
    assert_same(fresh.state(), saved)


@pytest.mark.parametrize(
    "kind",
    [pytest.param(Fake, marks=needs_fake_device), pytest.param(Cuda, marks=pytest.mark.cuda)],
)
def test_the_default_device_may_be_a_gpu(url, kind):
    on_ranks(2, with_a_default_device, url, kind, fresh=kind is Cuda)


def over_nccl(url):
    device = torch.device("cuda", dist.get_rank())
    torch.cuda.set_device(device)
    job = plain.trained_and_saved(partial(recommender.Job, "row+table+data", device=device), url)
    other = partial(recommender.Job, "table+row+row", device=device)
    assert_same(plain.restored(other, url), job.state())


@pytest.mark.cuda
def test_two_gpus_restore_under_another_plan(url):
    needs_fbgemm_cuda()
    if torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs two GPUs for two ranks")
    on_ranks(2, over_nccl, url, backend="nccl", fresh=True)
