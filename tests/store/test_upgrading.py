"""A store keeps its format until it is upgraded. Release 0.1's own code is the other party."""

import io
import itertools
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch

from deltastore import Checkpointer, DeltaStore, DeltaStoreError, load
from deltastore.cli import main
from tests.support.layers import new_stores_in
from tests.support.plain import Job, restored
from tests.support.states import assert_same
from tests.support.stores import contents, files, rows, small_store

FIRST_RELEASE = "75c5067162116ad491a24623243a7288e22ae45f"
ROOT = Path(__file__).parents[2]

# Takes one expression per line, and answers with its value or its error.
SERVER = """
import sys, torch, deltastore
assert not hasattr(deltastore.DeltaStore, "upgrade")
model = torch.nn.Sequential(torch.nn.Embedding(50, 4, sparse=True), torch.nn.Linear(4, 3000))
for line in sys.stdin:
    try:
        print(repr(eval(line)), flush=True)
    except deltastore.DeltaStoreError as error:
        print(type(error).__name__, error, flush=True)
"""


@pytest.fixture
def first_release(tmp_path):
    archive = subprocess.run(
        ["git", "-C", ROOT, "archive", FIRST_RELEASE, "deltastore"], capture_output=True
    )
    if archive.returncode:
        pytest.skip("needs a clone with its history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as source:
        source.extractall(tmp_path / "old", filter="data")
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "old")}
    with subprocess.Popen(
        [sys.executable, "-c", SERVER], cwd=tmp_path, env=environment, **options
    ) as server:

        def ask(expression):
            print(expression, file=server.stdin, flush=True)
            return server.stdout.readline().strip()

        yield ask


def test_the_first_release_follows_a_store_until_it_is_upgraded(url, first_release):
    def build():
        return torch.nn.Sequential(torch.nn.Embedding(50, 4, sparse=True), torch.nn.Linear(4, 3000))

    def train_and_save(steps):
        with Checkpointer(model, url, optimizer=optimizer) as checkpointer:
            checkpointer.restore()
            for step in steps:
                optimizer.zero_grad()
                model[0](torch.tensor([step])).sum().backward()  # The dense layer stays the same.
                optimizer.step()
                states[checkpointer.save(step).result().number] = weights(model)

    def weights(model):
        return repr([each.tolist() for each in model.parameters()])

    model, store, name = build(), DeltaStore(url), repr(str(url))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    old_weights = "[each.tolist() for each in model.parameters()]"
    first_release(
        f"(c := deltastore.Checkpointer(model, {name}, optimizer="
        "torch.optim.SGD(model.parameters(), lr=1)), c.save(0), c.close())"
    )
    states = {1: first_release(old_weights)}
    first_release(f"(follower := deltastore.Follower(model, {name})).refresh()")

    train_and_save([1, 2, 3])
    store.compact(version=3)
    store.prune(keep_last=3)
    assert first_release("follower.refresh().number") == "4"
    assert first_release(old_weights) == states[4]
    assert first_release(f"deltastore.DeltaStore({name}).verify().restorable") == "[2, 3, 4]"
    assert not list(url.rglob("*.zip"))

    before = files(url)
    assert main(["upgrade", str(url)]) == 0
    assert {path for path, data in files(url).items() if before[path] != data} == {
        "deltastore.json"
    }
    train_and_save([4, 5])
    assert len(list(url.rglob("*.zip"))) == 2
    assert "Upgrade deltastore" in first_release(f"deltastore.DeltaStore({name}).versions()")
    assert "Error" in first_release("follower.refresh().number")
    assert first_release(old_weights) == states[4]
    for compacted in (False, True):
        for number in range(2, 7):
            if compacted:
                store.compact(version=number)
            load(fresh := build(), url, version=number)
            assert weights(fresh) == states[number]
        assert store.verify().ok


def test_a_prepared_optimizer_that_the_first_release_saved_whole_is_restored(url, first_release):
    from accelerate import Accelerator

    first_release(
        "(o := __import__('accelerate').Accelerator(cpu=True).prepare("
        "torch.optim.Adagrad(model.parameters())), model(torch.tensor([3])).sum().backward(), "
        f"o.step(), c := deltastore.Checkpointer(model, {str(url)!r}, optimizer=o), "
        "c.save(0), c.close(), 0)[-1]"
    )
    model = torch.nn.Sequential(torch.nn.Embedding(50, 4, sparse=True), torch.nn.Linear(4, 3000))
    optimizer = Accelerator(cpu=True).prepare(torch.optim.Adagrad(model.parameters()))
    for _ in range(2):  # The second time from what this release has saved on top.
        optimizer.state[model[0].weight]["sum"].zero_()
        with Checkpointer(model, url, optimizer=optimizer) as checkpointer:
            checkpointer.restore()
            checkpointer.save(1)
        sums = repr(optimizer.state[model[0].weight]["sum"].tolist())
        assert sums == first_release("o.state[model[0].weight]['sum'].tolist()")


def test_a_writer_that_runs_through_an_upgrade_goes_on(url):
    job = Job()
    with new_stores_in(1), job.attach(url) as checkpointer:
        for step in range(4):
            job.train(step)
            checkpointer.save(step).result()
            if step == 1:
                assert DeltaStore(url).upgrade()
                DeltaStore(url).compact()
    assert_same(restored(Job, url), job.state())
    assert not DeltaStore(url).upgrade()


@pytest.mark.parametrize("when", ["before", "after"])
def test_an_upgrade_may_stop_at_any_operation(disk, when):
    with new_stores_in(1):
        _, expected = small_store(disk.url)
    sound = dict(disk.objects)
    for allowed in itertools.count():
        disk.objects, left = dict(sound), iter(range(allowed))
        setattr(disk, when, lambda *_, left=left: next(left, None) is None and 1 / 0)
        try:
            finished = DeltaStore(disk.url).upgrade()
        except DeltaStoreError:
            finished = False
        disk.heal()
        store = DeltaStore(disk.url)
        assert contents(store) == expected[3]
        store.upgrade()
        store.commit({"user": rows([1])}, step=40)
        assert json.loads(disk.objects["store/deltastore.json"])["format"] == 3
        assert store.verify().restorable == [1, 2, 3, 4]
        if finished:
            break
    assert allowed >= 2
