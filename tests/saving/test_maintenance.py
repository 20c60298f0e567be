from functools import partial

from torch import nn

from deltastore import Checkpointer, DeltaStore
from tests.support.plain import Job, Net, restored
from tests.support.states import assert_same


def run(job, checkpointer, steps):
    for step in steps:
        job.train(step)
        checkpointer.save(step)


def test_keep_last_keeps_those_versions_and_few_layers(url, caplog):
    job = Job()
    with job.attach(url, keep_last=2) as checkpointer:
        run(job, checkpointer, range(40))
    assert [version.step for version in DeltaStore(url).versions()] == [38, 39]
    assert len(list(url.glob("layers/*"))) < 12
    assert DeltaStore(url).verify().ok
    assert_same(job.state(), restored(Job, url))
    assert not caplog.messages


def size_of(disk):
    return sum(map(len, disk.objects.copy().values()))


def test_keep_last_bounds_the_store(disk):
    """In bytes, at its peak, where dense state is most of each delta.

    Maintenance keeps up with each save here, as it does where saves are minutes apart.
    """
    model = nn.ModuleDict({"table": nn.Embedding(100_000, 64), "dense": nn.Linear(1000, 1000)})
    sizes = []
    disk.after = lambda operation, path: operation == "put" and sizes.append(size_of(disk))
    with Checkpointer(model, disk.url, keep_last=2, codec="none") as checkpointer:
        full = checkpointer.save(0).result().bytes
        for step in range(1, 40):
            model.table.weight.data[step] += 1
            model.dense.weight.data += 1
            checkpointer.save(step).result()
            checkpointer.wait()
            checkpointer._saver._context.maintenance.finish()
    assert 2 < max(sizes) / full < 3.3  # Two full layers, as much in deltas, and one more.


def test_it_never_compacts_just_to_prune(url):
    job = Job(model=partial(Net, rows=100_000, dim=64))
    with job.attach(url, keep_last=1) as checkpointer:
        run(job, checkpointer, range(5))
    assert len(DeltaStore(url).versions()) == 1
    assert not (url / "full").exists()


def test_failing_maintenance_fails_no_save(disk, caplog):
    job = Job()
    disk.fail("put", "-full-")
    with job.attach(disk.url, keep_last=1) as checkpointer:
        run(job, checkpointer, range(6))
    assert "Compacting or pruning failed" in caplog.text
    assert_same(job.state(), restored(Job, disk.url))
