"""A small model with plain torch tables. Needs no TorchRec."""

import torch
from torch import nn

from deltastore import Checkpointer
from tests.support.states import assert_same, whole

ROWS = 500


class Net(nn.Module):
    def __init__(self, rows=ROWS, dim=8, sparse=True, **options):
        super().__init__()
        self.items = nn.Embedding(rows, dim, sparse=sparse, **options)
        self.bags = nn.EmbeddingBag(300, dim, sparse=sparse)
        self.head = nn.Sequential(
            nn.Linear(dim, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 1)
        )

    def forward(self, ids):
        return self.head(self.items(ids) * self.bags(ids.view(-1, 1) % 300)).square().mean()


class Box:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def ids_at(step):
    return torch.randint(ROWS, (8,), generator=torch.Generator().manual_seed(step))


class Job:
    def __init__(self, tables=torch.optim.Adagrad, seed=0, model=Net, device="cpu"):
        torch.manual_seed(seed)
        self.device = device
        self.model = self.forward = model().to(device)
        named = dict(self.model.named_parameters())
        self.optimizers = [
            tables([p for name, p in named.items() if "head" not in name], lr=0.1),
            torch.optim.Adam([p for name, p in named.items() if "head" in name], lr=0.01),
        ]

    def attach(self, url, **options):
        return Checkpointer(self.model, url, optimizer=self.optimizers, **options)

    def backward(self, step):
        self.model.zero_grad()
        self.forward(ids_at(step).to(self.device)).backward()

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()

    def train(self, *steps):
        for step in steps:
            self.backward(step)
            self.step()

    def state(self):
        optimizers = [optimizer.state_dict() for optimizer in self.optimizers]
        return whole([self.model.state_dict(), optimizers, torch.get_rng_state()])


def trained_and_saved(make, url):
    job = make()
    with job.attach(url) as checkpointer:
        for step in range(3):
            job.train(step)
            checkpointer.save(step)
    return job


def restored(make, url, version=None, **options):
    """The state of a freshly built, differently initialised job after a restore."""
    job = make(seed=99)
    with job.attach(url, **options) as checkpointer:
        checkpointer.restore(version)
    return job.state()


def assert_resumes_exactly(make, url, **options):
    """Every version restores into a fresh job, which then trains as the unbroken one did."""
    job, states, versions = make(), [], []
    with job.attach(url, **options) as checkpointer:
        for step in range(0, 8, 2):
            states.append(job.state())
            versions.append(checkpointer.save(step))
            job.train(step, step + 1)
        states.append(job.state())
    for number, state in enumerate(states[:-1], 1):
        job = make(seed=99)
        with job.attach(url, **options) as checkpointer:
            step = checkpointer.restore(number).step
            assert_same(job.state(), state)
            job.train(step, step + 1)
            assert_same(job.state(), states[number])
    return [future.result() for future in versions]


def train_and_save_at(job, checkpointer, steps):
    states = []
    for step in steps:
        job.train(step)
        checkpointer.save(step)
        states.append(job.state())
    return states


def settle(checkpointer):
    """Waits for the pending save and the maintenance after it, as a long pause would."""
    checkpointer.wait()
    checkpointer._saver._context.maintenance.finish()
