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

from deltastore import (
    Checkpointer,
    ConflictError,
    DamagedStoreError,
    DeltaStore,
    DeltaStoreError,
    InvalidInputError,
    MismatchError,
    NoStoreError,
    NotFoundError,
    StorageError,
    UnsupportedError,
)
from tests.support.plain import ROWS, Box, Job, Net, assert_resumes_exactly, ids_at, restored
from tests.support.states import assert_same
from tests.support.stores import files, rows, small_store


def run(job, checkpointer, steps):
    states = []
    for step in steps:
        job.train(step)
        checkpointer.save(step)
        states.append(job.state())
    return states


def test_a_rollback_starts_a_branch_that_the_old_one_never_leaks_into(url):
    job = Job()
    with job.attach(url) as checkpointer:
        assert checkpointer.restore() is None
        states = run(job, checkpointer, range(1, 11))
        assert checkpointer.restore(4).step == 4
        job.train(77)
        states += run(job, checkpointer, [5, 6])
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
        run(job, checkpointer, range(3))
    job = Job(seed=1)
    with job.attach(url) as checkpointer:
        checkpointer.restore()
        DeltaStore(url).compact()
        idle = checkpointer.save(2).result()
        (state,) = run(job, checkpointer, [3])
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
    assert "'state/old', which is not in state=" in caplog.text
    assert "state['new'] is not in the stored version" in caplog.text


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


@pytest.mark.parametrize("budget", [0, 1 << 30])
@pytest.mark.parametrize("tables", [torch.optim.Adagrad, partial(torch.optim.SGD, momentum=0.5)])
@pytest.mark.parametrize("fault", [("put", "items"), ("create", "versions")])
def test_a_failed_save_is_raised_once_and_loses_nothing(disk, fault, tables, budget):
    job = Job(tables)
    with job.attach(disk.url, staging_bytes=budget) as checkpointer:
        run(job, checkpointer, [0])
        checkpointer.wait()
        disk.fail(*fault)
        job.train(1)
        assert isinstance(checkpointer.save(1).exception(), StorageError)
        disk.heal()
        with pytest.raises(StorageError, match="No space left"):
            checkpointer.save(1)
        assert len(DeltaStore(disk.url).versions()) == 1
        assert checkpointer.save(1).result().kind == "delta"
    assert_same(job.state(), restored(partial(Job, tables), disk.url))


def test_close_raises_a_failure_that_nobody_saw(disk):
    checkpointer = Job().attach(disk.url)
    disk.fail("put", "layers")
    checkpointer.save(0)
    with pytest.raises(StorageError):
        checkpointer.close()
    checkpointer.close()
    with pytest.raises(DeltaStoreError, match="closed"):
        checkpointer.save(1)


def test_a_forgotten_restore_buries_nothing(url):
    with Job().attach(url) as checkpointer:
        checkpointer.save(500)
    with Job().attach(url) as checkpointer, pytest.raises(ConflictError, match=r"restore\(\)"):
        checkpointer.save(0)
    with Job().attach(url, start_over=True) as checkpointer:
        version = checkpointer.save(0).result()
    assert (version.number, version.kind, version.restored_from) == (2, "full", 0)


def test_a_second_job_stops_the_first_for_good(url):
    with Job().attach(url) as first, Job().attach(url) as second:
        first.save(0).result()
        second.restore()
        second.save(1).result()
        first.save(1)
        for call in (first.wait, lambda: first.save(2), first.restore):
            with pytest.raises(ConflictError, match="Another writer"):
                call()
    assert len(DeltaStore(url).versions()) == 2


def test_a_store_keeps_its_kind(tmp_path):
    small_store(tmp_path / "rows")
    with Job().attach(tmp_path / "rows") as checkpointer:
        for call in (checkpointer.restore, lambda: checkpointer.save(0)):
            with pytest.raises(ConflictError, match="kind 'rows'"):
                call()
    with Job().attach(tmp_path / "model") as checkpointer:
        checkpointer.save(0)
    with pytest.raises(ConflictError, match="kind 'checkpoints'"):
        DeltaStore(tmp_path / "model").commit({"t": rows([1])}, step=1)


def changed(name, module):
    def build():
        model = Net()
        setattr(model, name, module)
        return model

    return build


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (partial(Net, rows=501), "'items' is 501 x 8 float32 in the model, but 500 x 8 float32"),
        (partial(Net, dim=4), "500 x 4 float32 in the model, but 500 x 8"),
        (lambda: Net().half(), "float16 in the model"),
        (changed("bags", None), r"only version 1 has \['bags'\]"),
        (changed("more", nn.Embedding(2, 2)), r"Only the model has the tables \['more'\]"),
        (changed("head", nn.Sequential(nn.Linear(8, 4))), r"only the store has \['head.1.bias'"),
        (
            changed("head", nn.Sequential(*Net().head[:3], nn.Linear(4, 2))),
            r"'head.3.weight' is float32\[2, 4\] in the model, but float32\[1, 4\]",
        ),
    ],
)
def test_a_mismatch_is_found_before_the_model_is_touched(url, model, message):
    with Job().attach(url) as checkpointer:
        checkpointer.save(0)
    job = Job(model=model, seed=1)
    before = job.state()
    with job.attach(url) as checkpointer, pytest.raises(MismatchError, match=message):
        checkpointer.restore()
    assert_same(job.state(), before)


def test_damage_midway_blocks_saves_until_a_restore_succeeds(url):
    job = Job()
    with job.attach(url) as checkpointer:
        states = run(job, checkpointer, range(2))
        checkpointer.wait()
        next(url.glob("layers/2-*/bags/weight/c.0.0")).unlink()
        with pytest.raises(DamagedStoreError, match=r"bags/weight/c\.0\.0.*partly loaded"):
            checkpointer.restore()
        with pytest.raises(DeltaStoreError, match="partly loaded"):
            checkpointer.save(2)
        checkpointer.restore(1)
        checkpointer.save(0)
    assert_same(restored(Job, url), states[0])


@pytest.mark.parametrize("name", ["zarr.json", "c.0"])
def test_damaged_dense_state_is_named_before_the_model_is_touched(url, name):
    with Job().attach(url) as checkpointer:
        checkpointer.save(0)
    path = next(url.glob(f"layers/*/@dense/0/{name}"))
    path.write_bytes(path.read_bytes()[::-1])
    job = Job(seed=1)
    before = job.state()
    with job.attach(url) as checkpointer, pytest.raises(DamagedStoreError, match=f"0/{name}"):
        checkpointer.restore()
    assert_same(job.state(), before)
    assert DeltaStore(url).verify().broken == [1]


def test_bad_arguments_write_nothing_and_lose_nothing(url):
    job, box = Job(), Box()
    with pytest.raises(InvalidInputError, match="lacks state_dict"):
        job.attach(url, state={"epoch": 3})
    with job.attach(url, state={"box": box}) as checkpointer:
        with pytest.raises(NoStoreError):
            checkpointer.restore(3)
        checkpointer.save(0)
        job.train(1)
        with pytest.raises(InvalidInputError, match="step must be"):
            checkpointer.save(1.5)
        with pytest.raises(UnsupportedError, match=r"\.item\(\)"):
            checkpointer.save(1, extra={"loss": torch.ones(())})
        with pytest.raises(NotFoundError, match="no version 3"):
            checkpointer.restore(3)
        box.value = threading.Lock()
        with pytest.raises(UnsupportedError, match=r"state\['box'\]\['value'\] is a lock"):
            checkpointer.save(1)
        box.value = None
        assert checkpointer.save(1).result().number == 2
    assert_same(job.state(), restored(Job, url))


def test_reads_outside_a_fixed_table_are_refused(url):
    job = Job()
    with job.attach(url) as checkpointer:
        run(job, checkpointer, range(2))
    found = DeltaStore(url).read("items", [ROWS - 1, 3])
    assert np.array_equal(found.columns["weight"], job.model.items.weight[[3, -1]].detach())
    for outside in (-1, ROWS):
        with pytest.raises(InvalidInputError, match=f"no {outside}"):
            DeltaStore(url).read("items", [0, outside])


def test_audit_finds_what_mark_dirty_was_not_told(url):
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
        assert checkpointer.audit() == {"items": 2, "bags": 1}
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


@pytest.mark.xdist_group("s3")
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
                checkpointer.wait()
                seen.append(usage())
    tracemalloc.stop()
    threads, descriptors, memory = zip(*seen, strict=True)
    assert threads[2] <= threads[0]
    assert descriptors[2] <= descriptors[0]
    assert memory[2] - memory[1] < 100_000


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
