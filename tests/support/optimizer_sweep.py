"""Resumes and rolls back each optimizer of a public collection, beside an unbroken run.

The suite runs a sample. To run all of them:

    python -m tests.support.optimizer_sweep
"""

import collections
import copy
import functools
import logging
import tempfile
import warnings

import pytorch_optimizer
import torch
from torch import nn

from deltastore import Checkpointer, DeltaStoreError
from tests.support.states import assert_same, whole

STEPS, SAVES = 14, (0, 3, 8)


def around(wrapper, **options):
    return lambda parameters: wrapper(torch.optim.AdamW(parameters, lr=0.01), **options)


def with_base(kind):
    return lambda parameters: kind(parameters, torch.optim.AdamW, lr=0.01)


def with_matrices_apart(kind):
    def groups(parameters):
        matrices = [p for p in parameters if p.ndim == 2]
        rest = [p for p in parameters if p.ndim != 2]
        return [{"params": matrices, "use_muon": True}, {"params": rest, "use_muon": False}]

    return lambda parameters: kind(groups(parameters))


def optimizers():
    """By name, functions that take a list of parameters."""
    found = {
        name: pytorch_optimizer.load_optimizer(name)
        for name in pytorch_optimizer.get_supported_optimizers()
    }
    for name, kind in vars(torch.optim).items():
        if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer):
            found[f"torch.{name}"] = kind
    found["ranger21"] = functools.partial(found["ranger21"], num_iterations=100)
    for name in ("muon", "adamuon", "adago", "normuon"):
        found[name] = with_matrices_apart(found[name])
    for name in ("Lookahead", "OrthoGrad", "ScheduleFreeWrapper", "TRAC", "Magma"):
        found[name] = around(getattr(pytorch_optimizer, name))
    for name in ("SAM", "LookSAM", "FriendlySAM"):
        found[name] = with_base(getattr(pytorch_optimizer, name))
    return found


class Job:
    def __init__(self, make, sparse, seed=0):
        torch.manual_seed(seed)
        table = nn.Embedding(40, 8, sparse=sparse)
        self.model = nn.Sequential(table, nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 1))
        self.optimizer = make([table.weight] if sparse else list(self.model.parameters()))
        if hasattr(self.optimizer, "train"):
            self.optimizer.train()

    def train(self, steps):
        for step in steps:
            ids = torch.randint(40, (6,), generator=torch.Generator().manual_seed(step))

            def closure():
                self.model.zero_grad()
                loss = (self.model(ids) - 1).square().mean()
                loss.backward()
                return loss

            closure()
            needs_closure = "SAM" in (name := type(self.optimizer).__name__) or name == "LBFGS"
            self.optimizer.step(*[closure] * needs_closure)
        return whole(self.model.state_dict())


def resumes_by_itself(job, expected):
    """Whether the optimizer's own state_dict is enough, which is the most that can be asked."""
    for at in SAVES[1:]:
        first = job()
        first.train(range(at))
        saved = copy.deepcopy([first.model.state_dict(), first.optimizer.state_dict()])
        generator, second = torch.get_rng_state(), job(seed=1)
        try:
            second.model.load_state_dict(saved[0])
            second.optimizer.load_state_dict(saved[1])
            torch.set_rng_state(generator)
            assert_same(second.train(range(at, STEPS)), expected)
        except Exception:
            return False
    return True


def check(make, url, sparse=False):
    """Raises unless a resume and a rollback both train on as the unbroken run did."""
    job, groups = Job(make, sparse), []
    with Checkpointer(job.model, url, optimizer=job.optimizer) as checkpointer:
        for at, until in zip(SAVES, (*SAVES[1:], STEPS), strict=True):
            checkpointer.save(at)
            groups.append([set(group) for group in job.optimizer.param_groups])
            expected = job.train(range(at, until))
        for at, keys in zip(SAVES, groups, strict=True):
            checkpointer.restore(step=at)
            assert [set(group) for group in job.optimizer.param_groups] == keys
            assert_same(job.train(range(at, STEPS)), expected, f"after a rollback to {at}")
    for at in SAVES:
        job = Job(make, sparse, seed=1)
        with Checkpointer(job.model, url, optimizer=job.optimizer) as checkpointer:
            checkpointer.restore(step=at)
            assert_same(job.train(range(at, STEPS)), expected, f"after a resume at {at}")


def verdict(make, sparse):
    job = functools.partial(Job, make, sparse)
    try:
        expected = job().train(range(STEPS))
        assert_same(job().train(range(STEPS)), expected)
    except Exception:
        return "does not train on this model", ""
    try:
        with tempfile.TemporaryDirectory() as url:
            check(make, url, sparse)
    except Exception as error:
        if isinstance(error, DeltaStoreError):
            return "refused", str(error)
        blame = "FAILS" if resumes_by_itself(job, expected) else "its state_dict is incomplete"
        return blame, repr(error)
    return "exact", ""


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    counts = collections.Counter()
    for name, make in optimizers().items():
        for sparse in (False, True):
            result, detail = verdict(make, sparse)
            counts[result] += 1
            if detail:
                print(f"{name}{' (sparse)' * sparse}: {result}: {detail[:150]}", flush=True)
    print(dict(counts))
