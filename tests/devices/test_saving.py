"""Saves and restores on a device: exact, and with few waits."""

import threading
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

from deltastore import Checkpointer, DeltaStore, load
from deltastore.devices import HeldDownload, copies, runtime
from deltastore.devices.runtime import free_bytes
from tests.support import kernel_job, plain, recommender, zch
from tests.support.devices import on_each_device
from tests.support.plain import assert_resumes_exactly, restored
from tests.support.states import assert_same, collect_warnings, whole


def plain_job(rig, sparse=False, **options):
    if sparse and not rig.is_real:
        sparse = False  # The fake device has no sparse gradients.
    return plain.Job(model=partial(plain.Net, sparse=sparse), device=rig.device, **options)


@pytest.mark.parametrize("budget", [0, 20_000, 1 << 30])
@on_each_device
def test_plain_tables_resume_exactly(rig, url, budget):
    for sparse in {False, rig.is_real}:
        make = partial(plain_job, rig, sparse)
        versions = assert_resumes_exactly(make, url / str(sparse), staging_bytes=budget)
        assert 0 < versions[3].rows <= 32


@pytest.mark.parametrize("optimizer", ["EXACT_SGD", "EXACT_ROWWISE_ADAGRAD", "ADAM"])
@on_each_device
def test_fused_tables_resume_exactly(rig, url, optimizer):
    if optimizer == "ADAM" and not rig.is_real:
        optimizer = "EXACT_ADAGRAD"  # Fused Adam has no CPU kernel.
    warnings = collect_warnings()
    versions = assert_resumes_exactly(partial(kernel_job.Job, rig, optimizer=optimizer), url)
    assert 0 < versions[3].rows <= 2 * 3 * kernel_job.BATCH
    assert not warnings


@pytest.mark.parametrize("plan", ["table", "row", "column"])
@on_each_device
def test_a_sharded_model_resumes_exactly(rig, url, plan):
    make = partial(rig.sharded, recommender.Job, plan=plan)
    assert 0 < assert_resumes_exactly(make, url)[3].rows < 80


@pytest.mark.parametrize("kind", ["mpzch", "mch"])
@on_each_device
def test_managed_collisions_come_back(rig, url, kind):
    make = partial(zch.Job, getattr(zch, kind), sharded=rig.is_real, device=rig.device)
    make = partial(rig.sharded, make) if rig.is_real else make
    job, states = make(), []
    with job.attach(url) as checkpointer:
        for step in range(4):
            job.train(step)
            version = checkpointer.save(step).result()
            states.append(job.state())
        assert checkpointer.audit() == {}
    assert 0 < version.rows < zch.SLOTS
    for number, state in enumerate(states, 1):
        assert_same(restored(make, url, number), state)


@on_each_device
def test_a_version_moves_between_the_device_and_the_cpu(rig, url):
    job = plain.trained_and_saved(partial(plain_job, rig), url)
    on_cpu = partial(plain.Job, model=partial(plain.Net, sparse=False))
    assert_same(restored(on_cpu, url), job.state())
    job = plain.trained_and_saved(on_cpu, url / "back")
    assert_same(restored(partial(plain_job, rig), url / "back"), job.state())
    other = plain_job(rig, seed=5)
    load(other.model, url / "back")
    assert_same(whole(other.model.state_dict()), whole(job.model.state_dict()))


@on_each_device
def test_the_devices_generator_comes_back(rig, url):
    module, job = torch.get_device_module(rig.device), plain_job(rig, seed=3)
    with job.attach(url) as checkpointer:
        checkpointer.save(0)
        saved = module.get_rng_state(rig.device)
        torch.manual_seed(4)
        assert not torch.equal(module.get_rng_state(rig.device), saved)
        checkpointer.restore()
    assert_same(module.get_rng_state(rig.device), saved)


@pytest.mark.parametrize(("tables", "track"), [(1, "auto"), (26, "auto"), (26, "marks")])
@on_each_device
def test_a_save_waits_four_times_and_a_step_never(rig, url, tables, track):
    job = kernel_job.Job(rig, tables)
    job.model.register_buffer("backbone", torch.zeros(5000).to(rig.device))
    with job.attach(url, track=track) as checkpointer:
        job.train(0)
        checkpointer.save(0).result()
        batch = job.batch(1)
        with rig.counting_waits() as in_step:
            job.model(*batch).backward()
            job.step()
        with rig.counting_waits() as in_save:
            future = checkpointer.save(1)
        assert 0 < future.result().rows <= tables * kernel_job.BATCH
    assert not in_step
    assert len(in_save) == 4, in_save


@pytest.mark.parametrize("room", ["plenty", "some", "none", "a lie"])
@on_each_device
def test_training_on_other_streams_goes_on_beside_the_copy_to_the_host(rig, url, room):
    job, trained, deliver = kernel_job.Job(rig), threading.Event(), HeldDownload.deliver
    held, rows = [], copies._rows

    def deliver_late(download):
        held.append(sum(r.nbytes for each in download._held.values() for r, _ in each))
        assert trained.wait(60)
        deliver(download)

    def out_of_memory_unless_small(tensor, ids):
        if room == "a lie" and len(ids) * tensor[0].nbytes > copies.PIECE_BYTES:
            raise torch.OutOfMemoryError
        return rows(tensor, ids)

    free = {"some": 30_000, "none": 0}.get(room, 1 << 40)
    with (
        mock.patch.object(HeldDownload, "deliver", deliver_late),
        mock.patch.object(runtime, "free_bytes", lambda _: free),
        mock.patch.object(copies, "PIECE_BYTES", 100),
        mock.patch.object(copies, "_rows", out_of_memory_unless_small),
        job.attach(url) as checkpointer,
    ):
        twin, states = kernel_job.Job(rig), []
        for step in (0, 2):
            twin.train(step)
            states.append(twin.state())
            twin.train(step + 1)
        runtime.wait_for_device(rig.device)
        for step in (0, 2):
            trained.clear()
            with rig.new_stream():
                batch = job.batch(step)
                rig.keep_busy()
                job.model.head.zero_grad()
                job.model(*batch).backward()
                job.step()
            checkpointer.save(step)
            with rig.new_stream():
                job.train(step + 1)
            trained.set()
            checkpointer.wait()
            runtime.wait_for_device(rig.device)
    for number, state in enumerate(states, 1):
        assert_same(restored(partial(kernel_job.Job, rig), url, number), state)
    least, most = {"plenty": (43_000, 45_000), "some": (12_800, 15_000)}.get(room, (0, 200))
    assert least <= held[0] <= most


@pytest.mark.parametrize(("track", "missed"), [("auto", {}), ("marks", {"tbe.0": 1})])
@on_each_device
def test_a_write_from_outside_is_found_by_the_scan_or_by_audit(rig, url, track, missed):
    job = kernel_job.Job(rig)
    with job.attach(url, track=track) as checkpointer:
        for step in range(3):
            job.train(step)
            checkpointer.save(step)
        checkpointer.restore()
        job.tbe.split_embedding_weights()[0].data[399] = 7
        assert checkpointer.audit() == missed
        assert checkpointer.save(3).result().rows == 1
        assert checkpointer.save(4).result().rows == 0
    assert_same(restored(partial(kernel_job.Job, rig), url), job.state())


@pytest.mark.parametrize("budget", [0, None])
@on_each_device
def test_of_a_large_dense_tensor_only_the_changed_blocks_are_written(rig, url, budget):
    def make():
        return nn.ParameterDict({"w": torch.randn(64, 1001).t().to(rig.device)})

    with Checkpointer(saved := make(), url, staging_bytes=budget) as checkpointer:
        full = checkpointer.save(0).result()
        saved["w"].data[-9:] = 1
        assert checkpointer.save(1).result().bytes < full.bytes / 10
    load(model := make(), url)
    assert_same(whole(model.state_dict()), whole(saved.state_dict()))


@on_each_device
def test_dense_state_of_any_shape_and_type_comes_back(rig, url):
    def make(fill):
        model = nn.Module()
        values = {
            "scalar": torch.tensor(fill),
            "empty": torch.ones(0, 3),
            "no_columns": torch.ones(3, 0),
            "flags": torch.full((5,), fill > 1),
            "transposed": (torch.arange(12) * fill).view(3, 4).bfloat16().t(),
            "channels": (torch.arange(24) * fill).view(1, 2, 3, 4).permute(0, 2, 3, 1),
        }
        for name, value in values.items():
            model.register_buffer(name, value.to(rig.device))
        return model

    with Checkpointer(saved := make(2.0), url) as checkpointer:
        checkpointer.save(0)
    with Checkpointer(model := make(0.0), url) as checkpointer:
        checkpointer.restore()
    assert_same(whole(model.state_dict()), whole(saved.state_dict()))
    assert DeltaStore(url).verify().ok


def test_a_device_that_does_not_tell_its_free_memory_holds_no_copy():
    assert not hasattr(torch.mps, "mem_get_info") and free_bytes(torch.device("mps")) == 0
