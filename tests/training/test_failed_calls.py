"""A save or a restore that fails or is refused loses nothing."""

import threading
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from deltastore import (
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
from tests.support.layers import spoil
from tests.support.plain import ROWS, Box, Job, Net, restored, train_and_save_at
from tests.support.states import assert_same
from tests.support.stores import rows, small_store


@pytest.mark.parametrize("budget", [0, 1 << 30])
@pytest.mark.parametrize("tables", [torch.optim.Adagrad, partial(torch.optim.SGD, momentum=0.5)])
@pytest.mark.parametrize("fault", [("put", ".zip"), ("create", "versions")])
def test_a_failed_save_is_raised_once_and_loses_nothing(disk, caplog, fault, tables, budget):
    job = Job(tables)
    with job.attach(disk.url, staging_bytes=budget) as checkpointer:
        train_and_save_at(job, checkpointer, [0])
        checkpointer.wait()
        disk.fail(*fault)
        job.train(1)
        assert isinstance(checkpointer.save(1).exception(), StorageError)
        assert "The save of step 1 failed" in caplog.text
        disk.heal()
        job.train(2)
        with pytest.raises(StorageError, match=r"No space left.*Step 2 is being saved"):
            checkpointer.save(2)
    assert [(v.step, v.kind) for v in DeltaStore(disk.url).versions()] == [
        (0, "full"),
        (2, "delta"),
    ]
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
        states = train_and_save_at(job, checkpointer, range(2))
        checkpointer.wait()
        spoil(url, "layers/2-*/bags/weight/c.0.0")
        with pytest.raises(DamagedStoreError, match=r"bags/weight/c\.0\.0.*partly loaded"):
            checkpointer.restore()
        with pytest.raises(DeltaStoreError, match="partly loaded"):
            checkpointer.save(2)
        checkpointer.restore(1)
        checkpointer.save(0)
    assert_same(restored(Job, url), states[0])


@pytest.mark.parametrize("name", ["zarr.json", "c.0"])
def test_damaged_dense_state_is_named_before_the_model_is_touched(url, name, each_format):
    with Job().attach(url) as checkpointer:
        checkpointer.save(0)
    spoil(url, f"layers/*/@dense/0/{name}")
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
        with pytest.raises(UnsupportedError, match=r"\.tolist\(\)"):
            checkpointer.save(1, extra={"loss": torch.ones(2)})
        doubled = []
        for _ in range(40):
            doubled = [doubled, doubled]
        with pytest.raises(UnsupportedError, match="past 524,288 values"):
            checkpointer.save(1, extra=doubled)
        with pytest.raises(NotFoundError, match="no version 3"):
            checkpointer.restore(3)
        box.value = threading.Lock()
        with pytest.raises(UnsupportedError, match=r"state\['box'\]\['value'\] is a lock"):
            checkpointer.save(1)
        box.value = None
        version = checkpointer.save(1, extra={"loss": torch.full((1,), 0.5)}).result()
        assert (version.number, version.extra) == (2, {"loss": 0.5})
    assert_same(job.state(), restored(Job, url))


def test_reads_outside_a_fixed_table_are_refused(url):
    job = Job()
    with job.attach(url) as checkpointer:
        train_and_save_at(job, checkpointer, range(2))
    found = DeltaStore(url).read("items", [ROWS - 1, 3])
    assert np.array_equal(found.columns["weight"], job.model.items.weight[[3, -1]].detach())
    for outside in (-1, ROWS):
        with pytest.raises(InvalidInputError, match=f"no {outside}"):
            DeltaStore(url).read("items", [0, outside])
