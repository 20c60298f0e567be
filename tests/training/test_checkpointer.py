import gc
import os
import random
import subprocess
import sys
import threading
import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from deltastore import Checkpointer, DeltaStore, InvalidInputError, NotFoundError
from tests.support.plain import (
    ROWS,
    Box,
    Job,
    Net,
    assert_resumes_exactly,
    ids_at,
    restored,
    settle,
    train_and_save_at,
)
from tests.support.states import assert_same
from tests.support.stores import files


def test_a_rollback_starts_a_branch_that_the_old_one_never_leaks_into(url):
    job = Job()
    with job.attach(url) as checkpointer:
        assert checkpointer.restore() is None
        states = train_and_save_at(job, checkpointer, range(1, 11))
        assert checkpointer.restore(4).step == 4
        job.train(77)
        states += train_and_save_at(job, checkpointer, [5, 6])
    store = DeltaStore(url)
    assert [(v.kind, v.restored_from) for v in store.versions()[10:]] == [
        ("full", 4),
        ("delta", None),
    ]
    assert_same(restored(Job, url), states[-1])
    for number, state in enumerate(states, 1):
        assert_same(restored(Job, url, number), state)
    with job.attach(url) as checkpointer:
        assert [checkpointer.restore(step=step).number for step in (3, 5)] == [3, 11]
        with pytest.raises(NotFoundError, match="abandoned"):
            checkpointer.restore(step=8)


def test_a_resumed_run_goes_on_with_small_deltas_across_a_compaction(url):
    job = Job()
    with job.attach(url) as checkpointer:
        train_and_save_at(job, checkpointer, range(3))
    job = Job(seed=1)
    with job.attach(url) as checkpointer:
        checkpointer.restore()
        DeltaStore(url).compact()
        idle = checkpointer.save(2).result()
        (state,) = train_and_save_at(job, checkpointer, [3])
    assert (idle.kind, idle.rows) == ("delta", 0)
    assert_same(restored(Job, url), state)
    DeltaStore(url).compact()
    assert_same(restored(Job, url), state)


def test_a_delta_costs_its_rows_the_dense_state_and_little_more(url):
    job = Job(model=partial(Net, rows=100_000, dim=64))
    with job.attach(url) as checkpointer:
        checkpointer.save(0)
        job.train(*range(60))
        delta = checkpointer.save(1).result()
    dense = 3 * sum(p.nbytes for p in job.model.head.parameters()) + 5056 + 2 * 2500
    assert 400 < delta.rows <= 800
    assert delta.bytes <= delta.rows * (8 + 2 * 64 * 4) + dense + 12_000
    assert 0 < delta.stall < delta.duration


def test_training_on_while_a_slow_disk_takes_the_save_changes_nothing(disk):
    job, go = Job(), threading.Event()
    disk.before = lambda operation, path: path.startswith("layers/") and go.wait()
    box = Box(torch.zeros(3))
    with job.attach(disk.url, state={"box": box}, chunk_bytes=64) as checkpointer:
        job.train(0)
        state, future = job.state(), checkpointer.save(0)
        job.train(1, 2, 3)
        box.value += 1
        assert not future.done()
        go.set()
        checkpointer.restore()
    assert_same([job.state(), box.value], [state, torch.zeros(3)])


def test_all_three_generators_are_restored(url):
    def draw():
        return random.gauss(0, 1), random.random(), np.random.normal(), torch.rand(1).item()

    with Job().attach(url) as checkpointer:
        draw()
        checkpointer.save(0)
        expected = draw()
        checkpointer.restore()
        assert draw() == expected


def test_state_extra_and_modules_extra_state_round_trip(url):
    class Counting(Net):
        calls = None

        def get_extra_state(self):
            return self.calls

        def set_extra_state(self, calls):
            self.calls = calls

    value = {1: (b"x", torch.ones(2, dtype=torch.bfloat16), torch.Size([2]), torch.int8)}
    saved, fresh, box = Counting(), Counting(), Box()
    saved.calls = torch.arange(5)
    with Checkpointer(saved, url, state={"box": Box(value)}) as checkpointer:
        checkpointer.save(7, extra={"epoch": 2})
    with Checkpointer(fresh, url, state={"box": box}) as checkpointer:
        version = checkpointer.restore()
    assert (version.step, version.extra) == (7, {"epoch": 2})
    assert repr((box.value, fresh.calls)) == repr((value, saved.calls))


def test_state_on_one_side_only_is_reported(url, caplog):
    with Job().attach(url, state={"old": Box(1)}) as checkpointer:
        checkpointer.save(0)
    restored(Job, url, state={"new": Box(2)})
    assert "'state/old' is not in state=" in caplog.text
    assert "'state/new' is not in the stored version" in caplog.text


def test_hundreds_of_dense_tensors_take_few_objects(url):
    with Checkpointer(nn.Sequential(*(nn.Linear(3, 3) for _ in range(200))), url) as checkpointer:
        checkpointer.save(0)
    assert len(files(url)) < 10


@pytest.mark.parametrize("budget", [0, 12_000, 50_000])
def test_saves_are_exact_under_any_staging_budget(url, budget):
    assert_resumes_exactly(Job, url, staging_bytes=budget, chunk_bytes=256)


def test_a_save_past_the_budget_does_not_double_the_model(url):
    model = nn.Embedding(400_000, 64, sparse=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    options = {"optimizer": optimizer, "staging_bytes": 4 << 20, "chunk_bytes": 128 << 10}
    with Checkpointer(model, url, **options) as checkpointer:
        model(torch.arange(0, 400_000, 2)).sum().backward()
        for step in range(2):
            tracemalloc.start()
            checkpointer.save(step).result()
            _, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            assert peak < model.weight.nbytes / 4
            expected = model.weight.detach().numpy().copy()
            optimizer.step()
    assert np.array_equal(DeltaStore(url).read("").columns["weight"], expected)


def test_scanned_tables_need_neither_audit_nor_mark_dirty(url):
    job = Job()
    with job.attach(url) as checkpointer:
        assert checkpointer.audit() == {}
        checkpointer.save(0)
        job.train(0)
        assert checkpointer.audit() == {}
        assert not {10, 20, 30} & set(ids_at(0).tolist())
        job.model.items.weight.data[[10, 20, 30]] += 1
        job.optimizers[0].state[job.model.bags.weight]["sum"].data[7] += 1
        checkpointer.mark_dirty("items", torch.tensor([20]))
        assert checkpointer.audit() == {}
        assert checkpointer.save(1).result().rows <= 20
        assert_same(job.state(), restored(Job, url))
        job.model.bags.weight.data += 1
        checkpointer.mark_dirty("bags")
        assert checkpointer.save(2).result().rows == 300
        with pytest.raises(NotFoundError, match="no table 'item'"):
            checkpointer.mark_dirty("item")
        with pytest.raises(InvalidInputError, match="0 to 499"):
            checkpointer.mark_dirty("items", [ROWS])


def test_a_pending_save_finishes_at_exit_without_close(url):
    code = """
import os, sys, time
from tests.support.plain import Job
fsync = os.fsync
checkpointer = Job().attach(sys.argv[1], chunk_bytes=512)
os.fsync = lambda descriptor: (time.sleep(0.05), fsync(descriptor))
assert not checkpointer.save(3).done()
"""
    subprocess.run([sys.executable, "-c", code, url], check=True)
    assert DeltaStore(url).verify().restorable == [1]


def test_loader_workers_may_fork_during_a_save_to_s3(s3_server):
    job, url, options = Job(), s3_server.url(), {"storage_options": s3_server.options}
    with job.attach(url, chunk_bytes=512, **options) as checkpointer:
        future = checkpointer.save(0)
        state, loader = job.state(), DataLoader(range(4), num_workers=2, timeout=60)
        assert not future.done()
        assert sum(loader) == 6
    assert len(DeltaStore(url, **options).versions()) == 1
    assert_same(restored(Job, url, **options), state)


def test_two_hundred_saves_leak_nothing(url):
    def usage():
        gc.collect()
        memory, _ = tracemalloc.get_traced_memory()
        return threading.active_count(), len(os.listdir("/proc/self/fd")), memory

    job, seen = Job(), []
    with job.attach(url) as checkpointer:
        for step in range(200):
            job.train(step)
            checkpointer.save(step)
            if step == 150:
                tracemalloc.start()
            if step in (20, 160, 199):
                settle(checkpointer)
                seen.append(usage())
    tracemalloc.stop()
    threads, descriptors, memory = zip(*seen, strict=True)
    assert threads[2] <= threads[0]
    assert descriptors[2] <= descriptors[0]
    assert memory[2] - memory[1] < 200_000  # It remembers up to 4,096 records.


def test_buffers_that_their_module_resizes_on_load_are_restored(url):
    def build():
        model = nn.Sequential(nn.Linear(3, 4))
        model.qconfig = torch.ao.quantization.get_default_qat_qconfig("fbgemm")
        return torch.ao.quantization.prepare_qat(model)

    saved, fresh = build(), build()
    saved(torch.randn(5, 3))
    with Checkpointer(saved, url) as checkpointer:
        checkpointer.save(0)
    with Checkpointer(fresh, url) as checkpointer:
        checkpointer.restore()
    assert_same(fresh.state_dict(), saved.state_dict())
