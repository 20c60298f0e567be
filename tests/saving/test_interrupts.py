"""Ctrl-C at line after line of each call. After each, training and saving go on.

The suite takes every line of the follower, every third of the other files that hold a call's state,
and fewer of the rest. DELTASTORE_EVERY_LINE=1 takes the first, second and last visit of all.
"""

import collections
import os
import threading
import time
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from deltastore import (
    Checkpointer,
    CoordinationError,
    DeltaStore,
    DeltaStoreError,
    Follower,
    Publisher,
    load,
)
from tests.support.faults import Disk
from tests.support.interrupts import interrupt, lines_of
from tests.support.plain import Box, restored
from tests.support.plain import Job as PlainJob
from tests.support.processes import on_ranks
from tests.support.ssd_native import plain_tbe
from tests.support.states import assert_same, whole

EVERY_LINE = bool(os.environ.get("DELTASTORE_EVERY_LINE"))
WITH_STATE = ("saver", "job", "background", "turns", "tracker", "hooks", "shared_lock")
STRIDES = {"follower": 1, "refresh_hook": 1} | dict.fromkeys(WITH_STATE, 3)


class Model(nn.Module):
    """A fused table, which the sweeps track by marks, two plain ones, and some dense state."""

    def __init__(self):
        super().__init__()
        self.fused = plain_tbe([(600, 4)], [0], torch.float32)
        self.fused.init_embedding_weights_uniform(-1, 1)
        self.sparse, self.dense = nn.Embedding(600, 4, sparse=True), nn.Embedding(600, 4)
        self.scale = nn.Parameter(torch.ones(600, 4))

    def forward(self, ids):
        fused = self.fused(ids, torch.arange(len(ids) + 1))
        return ((fused + self.sparse(ids) + self.dense(ids)) * self.scale[ids]).square().mean()

    def weights(self):
        return whole([self.fused.weights_host, *self.parameters()])


class Run:
    """Its oracle is a copy of the state at each step at which a save was tried."""

    def __init__(self, disk, publish=False, **options):
        self.disk, self.model, self.step, self.states = disk, Model(), 0, {}
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        writer = Publisher if publish else Checkpointer
        self.writer = writer(
            self.model, disk.url, optimizer=self.optimizer, track="marks", **options
        )
        self._save = self.writer.publish if publish else self.writer.save
        self.reader = Model()
        self.train()
        self.save().result()
        disk.before = lambda operation, path: operation == "put" and time.sleep(0.001)

    def train(self):
        self.step += 1
        self.optimizer.zero_grad()
        self.model(torch.randint(600, (5,))).backward()
        self.optimizer.step()
        self.states[self.step] = self.model.weights()

    def save(self, **options):
        return self._save(self.step, **options)

    def assert_exact(self, only_newest=False):
        for version in DeltaStore(self.disk.url).versions()[-1 if only_newest else -3 :]:
            load(self.reader, self.disk.url, version=version.number)
            assert_same(self.reader.weights(), self.states[version.step], f"{version.number}")
        assert version.step == self.step


def sweep(prepare, recover, **options):
    """`prepare(run)` returns the call to interrupt, and `recover(run)` checks what came of it."""
    with Disk() as disk:
        run = Run(disk, **options)
        visits = collections.Counter(lines_of(prepare(run)))
        recover(run)
        run.writer.close()
    targets = []
    for at, (line, count) in enumerate(visits.items()):
        if EVERY_LINE:
            targets += [(line, visit) for visit in sorted({1, min(2, count), count})]
        elif at % STRIDES.get(Path(line[0]).stem, 36) == 0:
            targets.append((line, count))
    hit = 0
    for line, visit in targets:
        with Disk() as disk:
            run = Run(disk, **options)
            try:
                hit += interrupt(prepare(run), line, visit)
                recover(run)
            except BaseException as error:
                error.add_note(f"After an interrupt at {line}, visit {visit}.")
                raise
            run.writer.close()
    assert hit > 0.8 * len(targets)


def train_and_save(run):
    run.train()
    run.save()
    run.writer.wait()
    run.assert_exact()


def with_a_save_pending(run):
    run.train()
    run.save()
    run.train()


@pytest.mark.parametrize("staging_bytes", [1 << 20, 0])
def test_save(staging_bytes):
    def prepare(run):
        with_a_save_pending(run)
        return run.save

    sweep(prepare, train_and_save, staging_bytes=staging_bytes)


def test_publish():
    def prepare(run):
        with_a_save_pending(run)
        return run.save

    def recover(run):
        run.train()
        run.save(flush=True).result()
        run.assert_exact(only_newest=True)

    sweep(prepare, recover, publish=True, fraction=0.5, rank_by="weight_change")


def test_wait():
    sweep(lambda run: (with_a_save_pending(run), run.writer.wait)[1], train_and_save)


@pytest.mark.parametrize("version", [1, None])
def test_restore(version):
    def prepare(run):
        with_a_save_pending(run)
        return partial(run.writer.restore, version)

    def recover(run):
        run.train()
        try:
            run.save()
        except DeltaStoreError as error:
            assert "Call restore()" in str(error)
            step = run.writer.restore().step
            assert_same(run.model.weights(), run.states[step])
        train_and_save(run)

    sweep(prepare, recover)


def test_close():
    def recover(run):
        run.train()
        try:
            run.save()
        except DeltaStoreError as error:
            assert "Attach a new one" in str(error)
            run.step = 2
        run.writer.close()
        run.assert_exact()
        assert "forward" not in vars(run.model.fused)

    sweep(lambda run: (with_a_save_pending(run), run.writer.close)[1], recover, keep_last=3)


def test_refresh():
    def prepare(run):
        def copy_changed_rows(version, changed):
            for table in changed.keys() & {"sparse"}:
                ids = slice(None) if changed[table] is None else torch.tensor(changed[table])
                run.cache[ids] = run.server.sparse.weight.detach()[ids]

        run.server, run.cache = Model(), torch.zeros(600, 4)
        run.follower = Follower(run.server, run.disk.url, on_refresh=copy_changed_rows)
        run.follower.refresh()
        run.train()
        run.save().result()
        return run.follower.refresh

    def serve(run, seen):
        try:
            with run.follower.lock:
                seen.append((run.follower.version, run.server.weights()))
        except DeltaStoreError as error:
            assert "partly loaded" in str(error)
            seen.append((None, None))

    def recover(run):
        for _ in range(2):
            seen = []
            (request := threading.Thread(target=serve, args=(run, seen), daemon=True)).start()
            request.join(10)
            ((version, weights),) = seen
            if version is not None:
                assert_same(weights, run.states[version.step])
            run.follower.refresh()
        assert version.step == run.step
        assert run.cache.equal(run.server.sparse.weight)

    sweep(prepare, recover)


def interrupted_on(url, ranks, where):
    class Interrupting(Box):
        def state_dict(self):
            if self.value:
                raise KeyboardInterrupt
            return {"value": None}

    job, box, chosen = PlainJob(), Interrupting(), dist.get_rank() in ranks
    checkpointer = job.attach(url, state={"box": box}, timeout=600)
    checkpointer.save(0).result()
    job.train(1)
    if where == "copy":
        (line, *_) = [
            each for each in lines_of(lambda: checkpointer.save(1)) if "copying" in each[0]
        ]
        job.train(2)
        assert interrupt(lambda: checkpointer.save(2), line, visit=int(chosen) or -1) == chosen
        if len(ranks) == 1:
            with pytest.raises(DeltaStoreError, match=r"interrupted\. Save again"):
                checkpointer.save(3)
    else:
        box.value = chosen
        with pytest.raises(KeyboardInterrupt if chosen else CoordinationError):
            checkpointer.save(2)
        box.value = None
        with pytest.raises(CoordinationError, match="interrupted"):
            checkpointer.save(3)
        checkpointer.close()
        checkpointer = job.attach(url, start_over=True)
    checkpointer.save(3).result()
    assert_same(job.state(), restored(PlainJob, url))


@pytest.mark.parametrize("where", ["copy", "exchange"])
@pytest.mark.parametrize("ranks", [[1], [0, 1]])
def test_on_several_ranks_nobody_hangs_and_saving_goes_on(url, ranks, where):
    on_ranks(2, interrupted_on, url, ranks, where)
    assert 2 not in [version.step for version in DeltaStore(url).versions()]
