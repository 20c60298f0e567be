"""Writes what format 2 added to a store's life: an upgrade, tags, a mirror, a Lightning run."""

import shutil
import tarfile
import tempfile
from pathlib import Path

import torch
from torch import nn

from deltastore import Checkpointer, DeltaStore
from deltastore.lightning import DeltaCheckpoint
from tests.support import lit
from tests.support.states import whole


class Job:
    """Its table takes several objects. Its frozen layer and its average go by difference."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Embedding(400, 4, sparse=True), nn.Linear(4, 600))
        self.optimizer = torch.optim.Adagrad(self.model[0].parameters())
        self.average = nn.Embedding(700, 4)

    def attach(self, url):
        state = {"average": self.average}
        return Checkpointer(self.model, url, optimizer=self.optimizer, state=state, chunk_bytes=256)

    def train(self, step):
        self.model.zero_grad()
        self.model(torch.arange(3) + step).sum().backward()
        self.optimizer.step()
        self.average.weight.data[step] += 1

    def state(self):
        return whole([each.state_dict() for each in (self.model, self.optimizer, self.average)])


def write(folder, upgrade):
    """`upgrade(url)` saves to the store of format 1 at that URL, and says what that must hold."""
    with tempfile.TemporaryDirectory() as old:
        with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
            archive.extractall(old, filter="data")
        shutil.move(f"{old}/checkpoints", folder / "upgraded")
    DeltaStore(folder / "upgraded").upgrade()
    return {
        "upgraded": upgrade(folder / "upgraded"),
        "tagged": _tag(folder / "tagged", folder / "mirror"),
        "lightning": _fit(folder / "lightning"),
    }


def _tag(url, mirror):
    job, store, states = Job(seed=0), DeltaStore(url), {}
    with job.attach(url) as checkpointer:
        for step in range(1, 6):
            job.train(step)
            checkpointer.save(step, tag="ü/best" if step == 1 else None)
            states[step] = job.state()
    store.tag("production", 4)
    store.drop(2)
    del states[2]
    states[store.rollback(3).number] = states[3]
    store.copy(mirror)
    return states


def _fit(folder):
    trainer = lit.trainer(DeltaCheckpoint(folder, save_last=True), max_epochs=1)
    trainer.fit(lit.Module(rows=500))
    return lit.state_of(trainer)[:3]
