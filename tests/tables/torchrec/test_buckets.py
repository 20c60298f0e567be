"""MCH on another number of ranks, with TorchRec's own routing as the oracle."""

import pytest
import torch
import torch.distributed as dist

from deltastore import DeltaStore, Follower, MismatchError, load
from tests.support.processes import on_ranks
from tests.support.states import assert_same
from tests.support.zch import UNIVERSE, Job, features, mch

# Few enough to fit any buckets. Some are past the input size, and are routed by their remainder.
IDS = torch.cat([torch.arange(40) * 27_487_790_693, UNIVERSE + 7 + torch.arange(6) * 3])


def train(job, ids):
    for _ in range(6):
        job.model(features(ids)).backward()


def save(url, ids):
    job = Job(mch, warm=False)
    with job.attach(url) as checkpointer:
        checkpointer.restore()
        train(job, ids)
        checkpointer.save(0)
    return job.vectors(ids)


def by_raw_id(url, version):
    rows = DeltaStore(url).read_raw(
        "sparse._embedding_module.embedding_bags.t", IDS, version=version
    )
    assert len(rows) == len(IDS)
    return {name: values.tolist() for name, values in rows.columns.items() if name != "slot"}


def restore_and_go_on(url, sharded):
    job = Job(mch, sharded, seed=1)
    with job.attach(url) as checkpointer:
        checkpointer.restore()
        vectors = job.vectors(IDS)
        checkpointer.save(1).result()
        train(job, IDS + 1)
        checkpointer.save(2).result()
        state = job.state()
        checkpointer.restore()
        assert_same(job.state(), state)
    loaded = Job(mch, sharded, seed=2)
    load(loaded.model, url, version=1)
    assert_same(loaded.vectors(IDS), vectors)
    return vectors


@pytest.mark.parametrize(("before", "after"), [(4, 2), (2, 3), (2, 1)])
def test_every_raw_id_keeps_its_vector_and_its_state(url, before, after):
    vectors = on_ranks(before, save, url, IDS)[0]
    assert len(vectors.unique(dim=0)) == len(IDS)
    for found in on_ranks(after, restore_and_go_on, url, after > 1):
        assert_same(found, vectors)
    assert by_raw_id(url, 2) == by_raw_id(url, 1)
    assert len(DeltaStore(url).turnover("sparse._embedding_module.embedding_bags.t", 2).admitted)


def test_an_unsharded_server_follows_a_sharded_trainer(url):
    server = Job(mch, sharded=False, seed=1)
    follower = Follower(server.model, url)
    for ids in (IDS[::2], IDS):
        vectors = on_ranks(2, save, url, ids)[0]
        follower.refresh()
        assert_same(server.vectors(ids), vectors)


def refused(url):
    job = Job(mch, seed=1)
    before = job.state()
    with job.attach(url) as checkpointer, pytest.raises(MismatchError) as caught:
        checkpointer.restore()
    assert_same(job.state(), before)
    return dist.get_rank(), str(caught.value)


def test_a_bucket_that_would_overflow_is_refused_with_the_counts(url):
    on_ranks(1, save, url, torch.arange(60))
    for _, message in on_ranks(2, refused, url):
        assert "[60, 0] raw ids in buckets with room for [47, 47]" in message
