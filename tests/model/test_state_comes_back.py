"""Optimizers, generators and modules of every make come back as they were."""

import dataclasses
import random
from collections import defaultdict
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

from deltastore import Checkpointer, load
from tests.support import optimizer_sweep
from tests.support.plain import Box, Job, Net, assert_resumes_exactly, trained_and_saved
from tests.support.processes import on_ranks
from tests.support.states import assert_same, whole


class Counting(torch.optim.SGD):
    """Keeps no state, and adds a key to its groups."""

    def step(self):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            group["lr"] = 0.1 / group["step"]
        super().step()


class FlatMomentum(torch.optim.Optimizer):
    """Its state is views of one buffer. Loading rebuilds that, and finds its group again."""

    def __init__(self, parameters):
        super().__init__(parameters, {"calls": 0})
        self.link()

    def link(self):
        (self.group,) = self.param_groups
        parameters = self.group["params"]
        momenta = [self.state[p].get("m", torch.zeros_like(p)) for p in parameters]
        self.flat = torch.cat([each.flatten() for each in momenta])
        for p, view in zip(parameters, self.flat.split([*map(torch.numel, momenta)]), strict=True):
            self.state[p]["m"] = view.view_as(p)

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.link()

    def step(self):
        self.group["calls"] += 1
        self.flat.mul_(0.9).add_(torch.cat([p.grad.flatten() for p in self.group["params"]]))
        for p in self.group["params"]:
            p.data.sub_(self.state[p]["m"], alpha=0.01 / self.param_groups[0]["calls"])


class Anchored(torch.optim.SGD):
    """At some steps, two keys of its state hold the same tensor."""

    def step(self):
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            state["calls"], state["m"] = state.get("calls", 0) + 1, state.get("m", 0) + p.grad
            if state["calls"] in (1, optimizer_sweep.STEPS):
                state["anchor"] = state["m"]
            p.data.sub_(state["m"] + state["anchor"], alpha=0.01)


class SlowWeights(torch.optim.Optimizer):
    """Lookahead, with a stock `state_dict`."""

    def __init__(self, parameters):
        self.inner, self.calls = torch.optim.Adam(parameters, lr=0.01), 0
        super().__init__(self.inner.param_groups, {})
        self.param_groups, self.state = self.inner.param_groups, defaultdict(dict)

    def step(self):
        self.inner.step()
        self.calls += 1
        for parameter in self.param_groups[0]["params"]:
            slow = self.state[parameter].setdefault("slow", parameter.detach().clone())
            if self.calls % 5 == 0:
                parameter.data.copy_(slow.lerp_(parameter.data, 0.5))


class Forwarding(SlowWeights):
    """Its `state_dict` is only that of the optimizer inside."""

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
        self.param_groups = self.inner.param_groups


class OptimizerWrapper(SlowWeights):
    """It has the name of one of TorchRec's classes, and state that only it knows how to save."""

    def __init__(self, parameters):
        super().__init__(parameters)
        self.history = []

    def step(self):
        self.history.append(0)
        self.inner.param_groups[0]["lr"] = 0.1 / len(self.history)
        self.inner.step()

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "history": self.history}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])
        self.param_groups, self.history = self.inner.param_groups, state["history"]


class Deriving(torch.optim.SGD):
    """Rebuilds an attribute as it loads."""

    scale = 1

    def step(self):
        self.scale = self.param_groups[0]["scale"] = self.scale * 0.9
        self.param_groups[0]["lr"] = 0.1 * self.scale
        super().step()

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.scale = self.param_groups[0].get("scale", 1)


HOMEMADE = {k.__name__: k for k in (Counting, SlowWeights, Forwarding, OptimizerWrapper, Deriving)}
HOMEMADE |= {"FlatMomentum": FlatMomentum, "Anchored": Anchored}
PUBLIC = ["adabelief", "soap", "scion", "muon", "spam", "torch.LBFGS", "Lookahead", "TRAC", "SAM"]


@pytest.mark.parametrize("name", [*HOMEMADE, *PUBLIC])
def test_an_optimizer_resumes_and_rolls_back_exactly(url, name):
    optimizer_sweep.check((HOMEMADE | optimizer_sweep.optimizers())[name], url)


def test_a_wrapper_that_writes_to_a_sparse_table_resumes_exactly(url):
    class AroundAdagrad(SlowWeights):
        def __init__(self, parameters):
            super().__init__(parameters)
            self.inner = torch.optim.Adagrad(parameters)
            self.param_groups = self.inner.param_groups

    optimizer_sweep.check(AroundAdagrad, url, sparse=True)


def test_what_a_newer_script_has_added_to_a_group_stays(url):
    trained_and_saved(Job, url)
    job = Job()
    group = job.optimizers[1].param_groups[0]
    group.update(name="head", initial_lr=0.5, step=7)
    with job.attach(url) as checkpointer:
        checkpointer.restore()
    assert (group["name"], group["initial_lr"], "step" in group) == ("head", 0.5, False)


def test_tensors_keep_their_order_in_memory(url):
    saved, fresh = Box(torch.rand(2, 3, 4).permute(2, 0, 1)), Box()
    with Checkpointer(Net(), url, state={"box": saved}) as checkpointer:
        checkpointer.save(0)
    with Checkpointer(Net(), url, state={"box": fresh}) as checkpointer:
        checkpointer.restore()
    assert torch.equal(fresh.value, saved.value)
    assert fresh.value.stride() == saved.value.stride()


class Partitioned(Job):
    def __init__(self, seed=0):
        super().__init__(seed=seed, model=partial(Net, sparse=False))
        self.forward = nn.parallel.DistributedDataParallel(self.model)
        self.optimizers = [ZeroRedundancyOptimizer(self.model.parameters(), torch.optim.Adam, lr=1)]

    def state(self):
        (optimizer,) = self.optimizers
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        everyone = [None] * optimizer.world_size
        own = {names[parameter]: state for parameter, state in optimizer.optim.state.items()}
        torch.distributed.all_gather_object(everyone, own)
        return whole(
            [self.model.state_dict(), {k: v for each in everyone for k, v in each.items()}]
        )


def restore_partitioned(url):
    job = Partitioned(seed=5)
    job.train(0)
    with job.attach(url) as checkpointer:
        checkpointer.restore(1)
        assert job.state()[1] == {}
        checkpointer.restore(4)
    return job.state()


def test_a_zero_redundancy_optimizer_resumes_on_any_world_size(url):
    on_ranks(2, assert_resumes_exactly, Partitioned, url)
    expected = on_ranks(2, restore_partitioned, url)[0]
    assert len(expected[1]) == 8
    assert_same(on_ranks(3, restore_partitioned, url)[0], expected)


class Lazy(Net):
    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Linear(4, 1))


def test_a_lazy_module_is_restored_before_its_first_forward(url):
    saved, fresh = trained_and_saved(partial(Job, model=Lazy), url), Job(model=Lazy, seed=1)
    load(model := Lazy(), url)
    assert_same(model.state_dict(), saved.model.state_dict())
    with fresh.attach(url) as checkpointer:
        checkpointer.restore()
    for job in (saved, fresh):
        job.train(3, 4)
    assert_same(fresh.state(), saved.state())


@pytest.mark.parametrize("frozen_now", [True, False])
def test_a_change_of_requires_grad_is_named_and_left_alone(url, caplog, frozen_now):
    saved, fresh = Job(), Job()
    (fresh if frozen_now else saved).model.head[0].requires_grad_(False)
    with saved.attach(url) as checkpointer:
        checkpointer.save(0)
        checkpointer.restore()
    assert caplog.messages == []
    with fresh.attach(url) as checkpointer:
        checkpointer.restore()
    (message,) = caplog.messages
    assert f"['head.0.weight', 'head.0.bias'] have requires_grad={not frozen_now}" in message
    assert fresh.model.head[0].weight.requires_grad != frozen_now


@dataclasses.dataclass(frozen=True)
class Best:
    loss: float = 9.0


@dataclasses.dataclass
class Progress:
    epoch: int = 0
    seen: list = dataclasses.field(default_factory=list)
    best: Best = Best()
    noise: np.random.Generator = dataclasses.field(default_factory=np.random.default_rng)


def test_generators_and_dataclasses_are_restored_in_place(url):
    def build():
        generators = [torch.Generator(), np.random.default_rng(), np.random.RandomState()]
        generators += [np.random.Generator(np.random.MT19937()), random.Random()]
        return {f"g{at}": each for at, each in enumerate(generators)} | {"progress": Progress()}

    def draw(state):
        first, *others, progress = state.values()
        return [
            torch.rand(1, generator=first).item(),
            *(g.random() for g in [*others, progress.noise]),
        ]

    saved, fresh = build(), build()
    draw(saved)
    saved["progress"].epoch, saved["progress"].best = 3, Best(0.5)
    saved["progress"].seen.append("a")
    with Checkpointer(Net(), url, state=saved) as checkpointer:
        checkpointer.save(0)
    with Checkpointer(Net(), url, state=fresh) as checkpointer:
        checkpointer.restore()
    assert draw(fresh) == draw(saved)
    assert dataclasses.astuple(fresh["progress"])[:3] == (3, ["a"], (0.5,))
    assert Progress().best.loss == 9.0


@dataclasses.dataclass
class Tuning:
    temperature: nn.Parameter
    best: Best | None = None


def test_a_dataclass_keeps_its_parameter_and_gets_back_an_optional_field(url):
    saved = Tuning(nn.Parameter(torch.tensor(2.0)), Best(0.5))
    fresh = Tuning(parameter := nn.Parameter(torch.tensor(1.0)))
    with Checkpointer(Net(), url, state={"tuning": saved}) as checkpointer:
        checkpointer.save(0)
    with Checkpointer(Net(), url, state={"tuning": fresh}) as checkpointer:
        checkpointer.restore()
    assert fresh == saved and fresh.temperature is parameter


def test_a_numpy_generator_spawns_the_same_children(url):
    saved, fresh = np.random.default_rng(), np.random.default_rng()
    saved.spawn(3)
    with Checkpointer(nn.Embedding(4, 2), url, state={"rng": saved}) as checkpointer:
        checkpointer.save(0)
    with Checkpointer(nn.Embedding(4, 2), url, state={"rng": fresh}) as checkpointer:
        checkpointer.restore()
    assert fresh.spawn(1)[0].random() == saved.spawn(1)[0].random()
