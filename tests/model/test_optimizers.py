"""Optimizers as users stack them, restored into ones that have never stepped."""

from functools import partial

import pytest
import torch
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.optim import lr_scheduler
from torchrec.optim import (
    CombinedOptimizer,
    GradientClipping,
    GradientClippingOptimizer,
    KeyedOptimizerWrapper,
    WarmupOptimizer,
    WarmupPolicy,
    WarmupStage,
)
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.optim.semi_sync import SemisyncOptimizer

from deltastore import Checkpointer, InvalidInputError, MismatchError
from tests.support import plain, recommender
from tests.support.plain import assert_resumes_exactly
from tests.support.states import assert_same, whole

pytestmark = pytest.mark.usefixtures("one_rank")


def keyed(model):
    named = dict(in_backward_optimizer_filter(model.named_parameters()))
    return KeyedOptimizerWrapper(named, partial(torch.optim.AdamW, lr=0.01, weight_decay=0.1))


def warm(optimizer, name="__warmup"):
    stages = [WarmupStage(WarmupPolicy.LINEAR, 5, 0.1), WarmupStage(WarmupPolicy.INVSQRT, 99)]
    return WarmupOptimizer(optimizer, stages, lr=0.1, param_name=name)


def clip(optimizer):
    return GradientClippingOptimizer(optimizer, GradientClipping.NORM, 0.05)


def per_table(model):
    tables = in_backward_optimizer_filter(model.named_parameters(), include=True)
    return [(name, parameter._in_backward_optimizers[0]) for name, parameter in tables]


STACKS = {
    "combined": lambda m: CombinedOptimizer([m.fused_optimizer, keyed(m)]),
    "warm-up outside": lambda m: warm(CombinedOptimizer([m.fused_optimizer, clip(keyed(m))])),
    "warm-up inside": lambda m: CombinedOptimizer(
        [warm(m.fused_optimizer, "sparse"), clip(warm(keyed(m), "dense"))]
    ),
    "per table": lambda m: CombinedOptimizer([*per_table(m), keyed(m)]),
}
SCHEDULERS = {
    "none": None,
    "step": partial(lr_scheduler.StepLR, step_size=1, gamma=0.7),
    "multistep": partial(lr_scheduler.MultiStepLR, milestones=[1, 5]),
}


class Stacked(recommender.Job):
    def __init__(self, stack, scheduler, seed=0):
        super().__init__("table+table+data", seed=seed)
        self.optimizer = STACKS[stack](self.model)
        self.optimizers = [self.optimizer]
        self.extra = {"lr": SCHEDULERS[scheduler](self.optimizer)} if SCHEDULERS[scheduler] else {}

    def attach(self, url):
        return Checkpointer(self.model, url, optimizer=self.optimizer, state=self.extra)

    def train(self, *steps):
        for step in steps:
            super().train(step)
            for scheduler in self.extra.values():
                scheduler.step()

    def state(self):
        self.optimizers = []
        state = super().state()
        self.optimizers = [self.optimizer]
        rates = [group["lr"] for group in self.optimizer.param_groups]
        moments = {k: v for k, v in self.optimizer.state_dict()["state"].items() if "head" in k}
        return [state, rates, whole(moments), whole([s.state_dict() for s in self.extra.values()])]


@pytest.mark.parametrize(
    ("stack", "scheduler"),
    [(stack, "none") for stack in STACKS]
    + [("combined", "step"), ("combined", "multistep"), ("per table", "step")],
)
def test_stacked_optimizers_resume_exactly(url, stack, scheduler):
    assert_resumes_exactly(partial(Stacked, stack, scheduler), url)


@pytest.mark.parametrize("version", [1, 2])
def test_a_rollback_rewinds_optimizers_that_have_stepped(url, version):
    job, states = Stacked("warm-up inside", "none"), []
    with job.attach(url) as checkpointer:
        for step in range(3):
            checkpointer.save(step)
            job.train(step)
            states.append(job.state())
        job.train(checkpointer.restore(version).step)
    assert_same(job.state(), states[version - 1])


def test_in_backward_optimizers_are_found_without_being_named(url):
    class InBackward(plain.Job):
        def __init__(self, seed=0):
            super().__init__(seed=seed)
            model, self.optimizers = self.model, []
            tables = [model.items.weight, model.bags.weight]
            _apply_optimizer_in_backward(torch.optim.Adagrad, tables, {"lr": 0.1})
            _apply_optimizer_in_backward(torch.optim.Adam, model.head.parameters(), {"lr": 0.1})

    assert 0 < assert_resumes_exactly(InBackward, url)[3].rows <= 32


def test_an_optimizer_with_its_own_state_dict_is_trusted(url):
    class Slowing(torch.optim.Adagrad):
        calls = 0

        def step(self):
            self.calls += 1
            self.param_groups[0]["lr"] = 0.1 / self.calls
            super().step()

        def state_dict(self):
            return {**super().state_dict(), "calls": self.calls}

        def load_state_dict(self, state):
            self.calls = state.pop("calls")
            super().load_state_dict(state)

    assert_resumes_exactly(partial(plain.Job, Slowing), url)


def test_another_or_a_forgotten_optimizer_is_refused_before_any_write(url):
    with plain.Job().attach(url) as checkpointer:
        checkpointer.save(0)
    job = plain.Job(torch.optim.SGD, seed=1)
    before = job.state()
    for optimizer, message in [
        (job.optimizers, "sgd in the model, but adagrad in the store"),
        (None, "Pass the same optimizer="),
    ]:
        with (
            Checkpointer(job.model, url, optimizer=optimizer) as checkpointer,
            pytest.raises(MismatchError, match=message),
        ):
            checkpointer.restore()
    assert_same(job.state(), before)


def test_a_scheduler_is_not_an_optimizer(url):
    job = plain.Job()
    with pytest.raises(InvalidInputError, match="go in state="):
        Checkpointer(job.model, url, optimizer=lr_scheduler.StepLR(job.optimizers[0], 1))


def test_state_and_parameters_that_the_model_does_not_hold_are_saved(url):
    class Counting(torch.optim.SGD):
        def step(self):
            self.state["calls"] = self.state.get("calls", 0) + 1
            super().step()

    class WithTemperature(plain.Job):
        def __init__(self, seed=0):
            super().__init__(seed=seed)
            self.temperature = torch.nn.Parameter(torch.ones(()))
            self.forward = lambda ids: self.model(ids) / self.temperature
            self.optimizers.append(Counting([self.temperature], lr=0.1))

        def backward(self, step):
            self.temperature.grad = None
            super().backward(step)

    assert_resumes_exactly(WithTemperature, url)


def test_a_semi_synchronous_optimizer_resumes_exactly(url):
    class Outer(torch.optim.SGD):
        def global_step(self, *_):
            self.step()

    class Semisync(plain.Job):
        def __init__(self, seed=0):
            super().__init__(seed=seed)
            head = dict(self.model.head.named_parameters())
            self.inner = [
                KeyedOptimizerWrapper(head, partial(kind, lr=0.1))
                for kind in (torch.optim.Adam, Outer)
            ]
            self.optimizers[1] = SemisyncOptimizer(head.values(), *self.inner, num_local_steps=3)

        def state(self):
            return whole([self.model.state_dict(), self.inner[0].state_dict()])

    assert_resumes_exactly(Semisync, url)
