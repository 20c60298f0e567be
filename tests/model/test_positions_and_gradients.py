"""State that an optimizer or a scheduler holds beside the model's own."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from deltastore import Checkpointer, MismatchError
from tests.support.plain import Job, Net, assert_resumes_exactly, ids_at, trained_and_saved
from tests.support.processes import on_ranks
from tests.support.states import assert_same


class Forwarding:
    """A wrapper with a `state_dict` of its own, which has none of the tensors that it steps."""

    def __init__(self, parameters, **options):
        self.inner = torch.optim.Adam(parameters, **options)

    param_groups = property(lambda self: self.inner.param_groups)

    def step(self):
        self.inner.step()

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])


class MasterWeights(Forwarding):
    def __init__(self, parameters, **options):
        self.pairs = [(each, each.detach().float()) for each in parameters]
        super().__init__([master for _, master in self.pairs], **options)

    def step(self):
        for parameter, master in self.pairs:
            master.grad = parameter.grad.to_dense().float()
        self.inner.step()
        for parameter, master in self.pairs:
            parameter.data.copy_(master)


class HiddenMasterWeights(MasterWeights):
    """Its groups show the model's parameters, and only the optimizer inside has the masters."""

    param_groups = property(lambda self: [{"params": [each for each, _ in self.pairs]}])


@pytest.mark.parametrize("wrapper", [MasterWeights, HiddenMasterWeights])
def test_the_fp32_masters_of_a_bf16_model_come_back(url, wrapper):
    assert_resumes_exactly(partial(Job, wrapper, model=lambda: Net().bfloat16()), url)


def test_a_loose_temperature_comes_back(url):
    class WithTemperature(Job):
        def __init__(self, seed=0):
            super().__init__(seed=seed)
            self.temperature = nn.Parameter(torch.ones(()))
            self.forward = lambda ids: self.model(ids) / self.temperature
            self.optimizers.append(Forwarding([self.temperature], lr=0.1))

        def backward(self, step):
            self.temperature.grad = None
            super().backward(step)

    assert_resumes_exactly(WithTemperature, url)


def twins(names, optimizer, grouped=False, scheduled=False):
    model = nn.ModuleDict({name: nn.Embedding(9, 2) for name in names})
    groups = [{"params": model[name].weight, "lr": {"a": 1, "b": 2}[name]} for name in names]
    optimizer = optimizer(groups if grouped else model.parameters())
    state = {"lr": lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)} if scheduled else {}
    (model.a.weight.sum() + 2 * model.b.weight.sum()).backward()
    optimizer.step()
    return partial(Checkpointer, model, optimizer=optimizer, state=state)


@pytest.mark.parametrize(
    ("options", "name", "message"),
    [
        (
            {"optimizer": Forwarding},
            "optimizer-whole/Forwarding#1",
            "Forwarding keeps its state by",
        ),
        (
            {"optimizer": torch.optim.Adam, "grouped": True, "scheduled": True},
            "state/lr",
            "'state/lr' goes by the order of parameter groups",
        ),
    ],
)
def test_state_that_is_kept_by_position_never_goes_to_another_parameter(
    url, options, name, message
):
    with twins("ab", **options)(url) as checkpointer:
        checkpointer.save(0)
        assert checkpointer.restore().skipped == {}
    with twins("ba", **options)(url) as checkpointer:
        with pytest.raises(MismatchError, match=f"{message}.*'b.weight', 'a.weight'"):
            checkpointer.restore()
        assert list(checkpointer.restore(strict=False).skipped) == [name]


def test_with_nothing_kept_by_position_any_order_will_do(url):
    with twins("ab", torch.optim.Adam, grouped=True)(url) as checkpointer:
        checkpointer.save(0)
    with twins("ba", torch.optim.Adam, grouped=True)(url) as checkpointer:
        assert checkpointer.restore().skipped == {}


def test_the_rate_of_an_empty_group_comes_back(url):
    class WithEmptyGroups(Job):
        def __init__(self, seed=0):
            super().__init__(seed=seed)
            self.optimizers[1].add_param_group({"params": []})
            self.optimizers.append(torch.optim.SGD([{"params": []}], lr=1))

        def step(self):
            super().step()
            for optimizer in self.optimizers[1:]:
                optimizer.param_groups[-1]["lr"] *= 0.5

    assert_resumes_exactly(WithEmptyGroups, url)


class WarmUp(lr_scheduler.LRScheduler):
    """Its stock `state_dict` holds the schedulers that follow it."""

    def __init__(self, optimizer, after):
        self.after, self.others = after, {"more": (lr_scheduler.StepLR(optimizer, 9),)}
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch < 2:
            return [rate * (1 + self.last_epoch) / 3 for rate in self.base_lrs]
        for each in (self.after, *self.others["more"]):
            each.step()
        return self.after.get_last_lr()


def test_a_scheduler_inside_a_scheduler_is_restored_in_place(url):
    class Scheduled(Job):
        def __init__(self, seed=0):
            super().__init__(seed=seed)
            self.after = lr_scheduler.CosineAnnealingLR(self.optimizers[1], 10)
            self.scheduler = WarmUp(self.optimizers[1], self.after)

        def attach(self, url):
            return super().attach(url, state={"lr": self.scheduler})

        def step(self):
            super().step()
            self.scheduler.step()

        def state(self):
            assert self.scheduler.after is self.after
            return [super().state(), self.scheduler.others["more"][0].last_epoch]

    assert_resumes_exactly(Scheduled, url)


class Accumulating(Job):
    """Three batches make a step. It clears the gradients at the top of the loop, or at its end."""

    def __init__(self, sparse=True, at_top=True, seed=0):
        super().__init__(seed=seed, model=partial(Net, rows=5000, sparse=sparse))
        self.at_top, self.rank = at_top, 0
        if torch.distributed.is_initialized():
            self.forward = nn.parallel.DistributedDataParallel(self.model, broadcast_buffers=False)
            self.rank = torch.distributed.get_rank()

    def run(self, batches, checkpointer=None):
        for batch in batches:
            if self.at_top and batch % 3 == 0:
                self.model.zero_grad()
            self.forward.require_backward_grad_sync = batch % 3 == 2  # As `no_sync` does.
            self.forward(ids_at(batch + 100 * self.rank)).backward()
            if batch % 3 == 2:
                self.step()
            if checkpointer:
                checkpointer.save(batch)
            if not self.at_top and batch % 3 == 2:
                self.model.zero_grad()


def resume_after_each_batch(url, sparse, at_top):
    job = Accumulating(sparse, at_top)
    with job.attach(url) as checkpointer:
        job.run(range(4))
        job.run(range(4, 9), checkpointer)
    job.run(range(9, 12))
    expected = job.state()
    for batch in range(4, 9):
        job = Accumulating(sparse, at_top, seed=1)
        job.run([0])  # Its own half step must go.
        with job.attach(url) as checkpointer:
            checkpointer.restore(step=batch)
        job.run(range(batch + 1, 12))
        assert_same(job.state(), expected)


@pytest.mark.parametrize("at_top", [True, False])
@pytest.mark.parametrize("sparse", [True, False])
def test_a_save_in_the_middle_of_an_accumulated_step_is_exact(url, sparse, at_top):
    resume_after_each_batch(url, sparse, at_top)


def test_so_it_is_on_ranks_whose_gradients_differ(url):
    on_ranks(2, resume_after_each_batch, url, False, True)


def test_gradients_that_a_step_has_used_cost_nothing(url):
    class Clearing(Job):
        def step(self):
            super().step()
            self.model.zero_grad()

    sizes = []
    for kind in (Job, Clearing):
        make = partial(kind, model=partial(Net, sparse=False))
        job = trained_and_saved(make, url / kind.__name__)
        assert (job.model.items.weight.grad is None) == (kind is Clearing)
        sizes.append(sum(path.stat().st_size for path in (url / kind.__name__).rglob("*.zip")))
    assert sizes[0] == sizes[1]
