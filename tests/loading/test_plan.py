"""`restore`, `load` and `Follower` apply a plan in the same way."""

from functools import partial

import pytest
import torch

from deltastore import Follower, load
from tests.support import recommender
from tests.support.plain import Job, Net, restored, trained_and_saved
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


@pytest.mark.parametrize("way", WAYS)
def test_extra_state_that_resets_a_table_does_not_undo_its_rows(url, way):
    class Seeded(Net):
        def get_extra_state(self):
            return 7

        def set_extra_state(self, _):
            self.items.weight.data.normal_()

    make = partial(Job, model=Seeded)
    saved, job = trained_and_saved(make, url), make(seed=1)
    WAYS[way](job, url)
    assert_same(job.model.state_dict(), saved.model.state_dict())


def test_a_load_of_tables_alone_calls_none_of_the_models_loading(url):
    trained_and_saved(Job, url)
    model, calls = Net(), []
    model.register_load_state_dict_pre_hook(lambda *_: calls.append("pre"))
    model.register_load_state_dict_post_hook(lambda *_: calls.append("post"))
    load(model, url, tables=["items"])
    assert Follower(model, url, dense=False).refresh()
    assert calls == []


def test_a_buffer_of_another_shape_is_found_before_any_write(url):
    class Custom(Net):
        def __init__(self, size=2):
            super().__init__()
            self.register_buffer("counts", torch.zeros(size))

        def _load_from_state_dict(self, *arguments):
            super()._load_from_state_dict(*arguments)

    trained_and_saved(partial(Job, model=Custom), url)
    assert list(load(Custom(3), url, strict=False).skipped) == ["counts"]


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
