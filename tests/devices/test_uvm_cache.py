"""Tables under `fused_uvm_caching`, whose newest values are in a cache that they share."""

from functools import partial
from unittest import mock

import pytest

from deltastore import Follower, load
from tests.support import recommender
from tests.support.devices import cuda, on_each_device
from tests.support.kernel_job import BATCH, Job
from tests.support.plain import assert_resumes_exactly, restored, trained_and_saved
from tests.support.states import assert_same, collect_warnings


@on_each_device
def test_cached_tables_resume_exactly(rig, url):
    warnings = collect_warnings()
    versions = assert_resumes_exactly(partial(Job, rig, cached=True), url)
    assert 0 < versions[3].rows <= 2 * 3 * BATCH
    assert not warnings


@pytest.mark.parametrize("way", ["restore", "load", "follow"])
@on_each_device
def test_a_warm_cache_does_not_outlive_a_load(rig, url, way):
    saved = trained_and_saved(partial(Job, rig, cached=True), url)
    job = Job(rig, cached=True, seed=1)
    job.train(5, 6, 7)
    if way == "restore":
        with job.attach(url) as checkpointer:
            checkpointer.restore()
    elif way == "load":
        load(job.model, url)
    else:
        Follower(job.model, url).refresh()
    assert_same(*(each.model(*each.batch(7)).detach().cpu() for each in (job, saved)))
    assert_same(job.weights(), saved.weights())


@on_each_device
def test_loading_one_table_keeps_the_cached_updates_of_the_others(rig, url):
    saved = trained_and_saved(partial(Job, rig, cached=True), url)
    job, twin = Job(rig, cached=True, seed=1), Job(rig, seed=1)
    job.train(5, 6)
    twin.train(5, 6)
    load(job.model, url, tables=["tbe.1"])
    first, _, last = twin.weights()[0]
    assert_same(job.weights()[0], [first, saved.weights()[0][1], last])


@on_each_device
def test_a_kernel_is_flushed_once_and_reset_once(rig, url):
    job = Job(rig, 26, cached=True)
    with (
        job.attach(url) as checkpointer,
        mock.patch.object(job.tbe, "flush", wraps=job.tbe.flush) as flush,
        mock.patch.object(job.tbe, "reset_cache_states", wraps=job.tbe.reset_cache_states) as reset,
    ):
        job.train(0)
        checkpointer.save(0).result()
        assert (flush.call_count, reset.call_count) == (1, 0)
        checkpointer.restore()
        assert (flush.call_count, reset.call_count) == (2, 1)


@on_each_device
def test_a_rollback_forgets_the_batch_that_was_prefetched(rig, url):
    job = Job(rig, cached=True, pipeline=True)
    with job.attach(url) as checkpointer:
        job.train(0)
        checkpointer.save(0)
        job.train(1, 2)
        expected = job.state()
        job.tbe.prefetch(*job.batch(9))
        assert job.tbe.lxu_cache_locking_counter.any()
        checkpointer.restore()
        assert not job.tbe.lxu_cache_locking_counter.any()
        job.train(1, 2)
    assert_same(job.state(), expected)


@on_each_device
def test_rows_that_a_narrower_cache_rounds_are_saved(rig, url):
    make = partial(Job, rig, cached=True, cache_precision="FP16")
    job = make()
    with job.attach(url, track="marks") as checkpointer:
        checkpointer.save(0)
        job.model(*job.batch(0))  # No update, but the rows come back from the cache rounded.
        assert checkpointer.save(1).result().rows > 0
    assert_same(restored(make, url), job.state())


@pytest.mark.cuda
@pytest.mark.parametrize("plan", ["cached", "uvm", "cached+table+uvm"])
def test_torchrecs_uvm_kernels_resume_exactly(url, plan, caplog):
    with cuda() as rig:
        make = partial(rig.sharded, recommender.Job, plan=plan)
        assert 0 < assert_resumes_exactly(make, url)[3].rows < 80
    assert not [record for record in caplog.records if record.name == "deltastore"]
