"""Writes what format 3 added to a store's life: merges, reverts, erasures, repairs, a Trainer."""

import contextlib
import copy
import shutil
from unittest import mock

import torch
from torch import nn

from deltastore import Checkpointer, DeltaStore
from deltastore.store.maintenance.merging import merge_layers
from tests.promises.golden_job import OwnStateDict
from tests.support.layers import flip
from tests.support.plain import Box
from tests.support.states import whole
from tests.support.stores import small_store, without

REVERTED, ERASED = 3, 4


class Job:
    """A table of several objects, dense state that goes by blocks, and a loose tensor."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        self.model = nn.ModuleDict({"users": nn.Embedding(400, 4, sparse=True)})
        self.model.register_buffer("wide", torch.zeros(2, 3000))
        self.loose = torch.ones(4, requires_grad=True)
        self.optimizers = [torch.optim.Adagrad(self.model.parameters())]
        self.optimizers.append(OwnStateDict([self.loose], lr=0.1))
        self.counts = Box({f"user {n}": 0 for n in range(6000)})

    def attach(self, url):
        options = {"optimizer": self.optimizers, "state": {"counts": self.counts}}
        return Checkpointer(self.model, url, **options, maintain=False, chunk_bytes=256)

    def backward(self, step):
        (self.model.users(torch.arange(3) + step) * self.loose).sum().backward()

    def train(self, step):
        self.backward(step)
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        self.model.wide[1, 300 * step] = self.counts.value[f"user {step}"] = step

    def state(self):
        weight = self.model.users.weight
        found = {"weight": weight, "momentum1": self.optimizers[0].state[weight]["sum"]}
        found |= {"wide": self.model.wide, "loose": self.loose, "gradient": self.loose.grad}
        return whole(found | {"counts": dict(self.counts.value)})


def write(folder):
    return {
        "edited": _edit(folder / "edited"),
        "keyed": _erase_keys(folder / "keyed", folder / "half-erased"),
        "trainer": _train(folder / "trainer"),
    }


def _edit(url):
    """Returns what each kept version must hold."""
    job, store, states = Job(seed=0), DeltaStore(url), {}
    with job.attach(url) as checkpointer:
        for step in range(1, 9):
            job.train(step)
            if step == 7:
                job.backward(20)
            if step == 8:
                job.model.users.weight.data[99] = torch.inf
            checkpointer.save(step)
            states[step] = job.state()
    flip(*url.glob("layers/2-*/*.zip"), "zarr.json")
    flip(url / "versions/000000000003.json")
    store.repair()  # Version 2 is compacted and loses its own layer, and version 3 is lost.
    states[store.rollback(7).number] = states[7]
    reverted = states[store.revert({"users": [REVERTED]}, 1).number] = copy.deepcopy(states[7])
    for column in ("weight", "momentum1"):
        reverted[column][REVERTED] = states[1][column][REVERTED]
    store.erase({"users": [ERASED]})
    states[store.versions()[-1].number] = reverted
    for state in states.values():
        state["weight"][ERASED] = state["momentum1"][ERASED] = 0
    history = store._open()
    merge_layers(history, history.record(7), history.chain(history.record(7)), 1)
    (url / "expired-5-5").touch()  # What a prune leaves that is killed on a full disk.
    return {number: state for number, state in states.items() if number not in (3, 5)}


def _erase_keys(url, unfinished):
    """The second store's erasure was killed with its first layer half way."""
    store, versions = small_store(url, chunk_bytes=16)
    shutil.copytree(url, unfinished)
    store.erase({"user": [6, 12]})
    kill = mock.patch("deltastore.store.maintenance.erasing.settle", side_effect=SystemExit)
    with kill, contextlib.suppress(SystemExit):
        DeltaStore(unfinished).erase({"user": [6, 12]})
    return {n: without(tables, "user", [6, 12], keyed=True) for n, tables in versions.items()}


def _train(folder):
    from deltastore.transformers.trainer import DeltaTrainer
    from tests.support.hugging_face import state_of, trainer

    (made := trainer(DeltaTrainer, folder, rows=300, max_steps=2)).train()
    return state_of(made)
