"""`restore`, `load` and `Follower` apply a plan in the same way."""

import pytest
import torch

from deltastore import Follower, load
from tests.support import recommender
from tests.support.plain import Job, restored, trained_and_saved
from tests.support.states import assemble, assert_same, whole


def restore(job, url):
    with job.attach(url) as checkpointer:
        checkpointer.restore()


WAYS = {
    "restore": restore,
    "load": lambda job, url: load(job.model, url),
    "follower": lambda job, url: Follower(job.model, url).refresh(),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_load_hook_sees_the_loaded_tables(url, way):
    saved, job, seen = trained_and_saved(Job, url), Job(seed=1), []
    job.model.register_load_state_dict_post_hook(lambda m, _: seen.append(whole(m.state_dict())))
    WAYS[way](job, url)
    assert_same(seen, [saved.model.state_dict()])


def test_what_a_load_hook_writes_to_a_table_is_in_the_next_save(url):
    def zero_the_padding(model, _):
        torch.nn.init.zeros_(model.items.weight[0])

    trained_and_saved(Job, url)
    job = Job(seed=1)
    job.model.register_load_state_dict_post_hook(zero_the_padding)
    with job.attach(url) as checkpointer:
        checkpointer.restore()
        checkpointer.save(3)
    assert not job.model.items.weight[0].any()
    assert_same(job.state(), restored(Job, url))


@pytest.mark.parametrize("way", WAYS)
def test_no_cache_is_flushed_between_the_writes_to_a_kernels_tables(
    url, one_rank, monkeypatch, way
):
    """The cache itself needs a GPU. This one holds every row, and writes all back when flushed."""
    monkeypatch.setattr("deltastore.tables.Shard.view", lambda *_: None)
    saved, job = trained_and_saved(recommender.Job, url), recommender.Job(seed=1)
    tbe = job.model.module.sparse._lookups[0]._emb_modules[0].emb_module
    cache = [tbe.weights_host.clone()]
    tbe.flush = lambda: [tbe.weights_host.data.copy_(rows) for rows in cache]
    tbe.reset_cache_states = cache.clear
    WAYS[way](job, url)
    assert_same(assemble(job.model.state_dict()), assemble(saved.model.state_dict()))
