import copy
import io
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adagrad, Adam, AdamW, SparseAdam

from deltastore import Checkpointer, DeltaStore, UnsupportedError
from tests.support.plain import ROWS, Job, Net, assert_resumes_exactly, ids_at, restored
from tests.support.states import assert_same


class Tied(Net):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(8, ROWS, bias=False)
        self.out.weight = self.items.weight

    def forward(self, ids):
        return super().forward(ids) + self.out(self.items(ids)).logsumexp(1).mean()


class Sneaky(SGD):
    """Writes through `.data`."""

    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            parameter.data[17] *= 0.5


def half(dtype):
    return lambda: Net().to(dtype)


def touched(*steps):
    ids = torch.cat([ids_at(step) for step in steps])
    return len(ids.unique()) + len((ids % 300).unique())


@pytest.mark.parametrize(
    ("tables", "sparse"),
    [(SGD, True), (Adagrad, True), (SparseAdam, True), (SGD, False), (Adagrad, False)],
)
def test_a_delta_holds_only_the_rows_that_training_touched(url, tables, sparse):
    make = partial(Job, tables, model=partial(Net, sparse=sparse))
    versions = assert_resumes_exactly(make, url)
    assert [version.kind for version in versions] == ["full", "delta", "delta", "delta"]
    assert touched(4, 5) / 2 < versions[3].rows <= touched(4, 5)


@pytest.mark.parametrize(
    ("tables", "model"),
    [
        (Adam, partial(Net, sparse=False)),
        (AdamW, partial(Net, sparse=False)),
        (partial(Adam, amsgrad=True), partial(Net, sparse=False)),
        (torch.optim.Adafactor, partial(Net, sparse=False)),
        (partial(SGD, weight_decay=0.1), partial(Net, sparse=False)),
        (partial(SGD, momentum=0.9), Net),
        (Sneaky, Net),
        (SGD, partial(Net, max_norm=0.5)),
        (SGD, Tied),
        (SGD, half(torch.bfloat16)),
        (SGD, half(torch.float16)),
    ],
)
def test_rows_that_change_without_a_lookup_are_still_exact(url, tables, model):
    assert_resumes_exactly(partial(Job, tables, model=model), url)


def test_a_tied_table_is_stored_once(url):
    with Job(SGD, model=Tied).attach(url) as checkpointer:
        assert checkpointer.save(0).result().bytes < (ROWS + 300) * 8 * 4 + 20_000


def halve(job):
    job.model.items.weight.detach().mul_(0.5)


def step_with_closure(job):
    job.optimizers[0].step(lambda: job.backward(5))


def step_twice_with_late_momentum(job):
    job.optimizers[0].param_groups[0]["momentum"] = 0.9
    job.train(5, 6)


def step_a_stranger(job):
    job.backward(5)
    SGD(job.model.parameters(), lr=1).step()


WRITES = {
    "closure": step_with_closure,
    "closure that writes": lambda job: job.optimizers[0].step(lambda: halve(job)),
    "step hook": lambda job: job.optimizers[0].register_step_pre_hook(lambda *_: halve(job)),
    "dtype round trip": lambda job: job.model.half().float(),
    "late momentum": step_twice_with_late_momentum,
    "another optimizer": step_a_stranger,
    "load_state_dict": lambda job: job.model.load_state_dict(Net().state_dict()),
    "reset_parameters": lambda job: job.model.items.reset_parameters(),
    "new storage": lambda job: setattr(job.model.items.weight, "data", torch.randn(ROWS, 8)),
}


@pytest.mark.parametrize("write", WRITES)
def test_the_save_after_an_unusual_write_is_exact(url, write):
    job = Job(SGD)
    with job.attach(url) as checkpointer:
        checkpointer.save(0)
        WRITES[write](job)
        job.train(1)
        checkpointer.save(1)
    assert_same(job.state(), restored(partial(Job, SGD), url))


def test_loading_an_optimizer_from_outside_is_noticed(url):
    job, other = Job(), Job(seed=1)
    other.train(7)
    with job.attach(url) as checkpointer:
        checkpointer.save(0)
        job.optimizers[0].load_state_dict(other.optimizers[0].state_dict())
        job.train(1)
        checkpointer.save(1)
    assert_same(job.state(), restored(Job, url))


def test_a_save_between_backward_and_step_loses_nothing(url):
    job = Job()
    job.backward(0)
    with job.attach(url) as checkpointer:
        checkpointer.save(0)
        job.step()
        assert checkpointer.save(1).result().rows == touched(0)
    assert_same(job.state(), restored(Job, url))


def test_an_optimizer_that_was_never_mentioned_is_safe(url):
    job, fresh = Job(Sneaky), Net()
    with Checkpointer(job.model, url) as checkpointer:
        checkpointer.save(0)
        job.train(0)
        checkpointer.save(1)
    with Checkpointer(fresh, url) as checkpointer:
        checkpointer.restore()
    assert_same(fresh.state_dict(), job.model.state_dict())


@pytest.mark.parametrize("sparse", [True, False])
def test_a_model_compiled_and_run_before_attaching_is_exact(url, sparse):
    make = partial(Job, model=partial(Net, sparse=sparse))
    job = make()
    job.forward = compiled = torch.compile(job.model, backend="eager" if sparse else "aot_eager")
    job.train(0)
    with Checkpointer(compiled, url, optimizer=job.optimizers) as checkpointer:
        checkpointer.save(0)
        job.train(1)
        assert 0 < checkpointer.save(1).result().rows <= touched(1)
    assert list(DeltaStore(url).tables()) == ["items", "bags"]
    assert_same(job.state(), restored(make, url))


def test_copies_and_pickles_work_and_are_not_tracked(url):
    job = Job()
    with job.attach(url) as checkpointer:
        checkpointer.save(0)
        torch.save(job, buffer := io.BytesIO())
        for twin in (
            copy.deepcopy(job),
            torch.load(io.BytesIO(buffer.getvalue()), weights_only=False),
        ):
            twin.train(1)
            assert not torch.equal(twin.model.items.weight, job.model.items.weight)
        assert checkpointer.save(1).result().rows == 0


def test_a_bare_embedding_is_a_model_too(url):
    saved, fresh = nn.Embedding(9, 2), nn.Embedding(9, 2)
    with Checkpointer(saved, url) as checkpointer:
        checkpointer.save(0)
    with Checkpointer(fresh, url) as checkpointer:
        checkpointer.restore()
    assert torch.equal(fresh.weight, saved.weight)


def test_a_model_without_values_is_refused(url):
    with pytest.raises(UnsupportedError, match="no values yet"):
        Checkpointer(Net().to("meta"), url)


def test_plain_tables_need_no_torchrec(url):
    code = (
        "import sys; sys.modules['torchrec'] = sys.modules['fbgemm_gpu'] = None\n"
        "from tests.support.plain import Job, assert_resumes_exactly\n"
        "assert_resumes_exactly(Job, sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", code, url], check=True)
    assert len(DeltaStore(url).versions()) == 4


@pytest.mark.parametrize("budget", [0, 1 << 30])
def test_memory_that_numpy_cannot_reach_goes_through_windows(url, monkeypatch, budget):
    monkeypatch.setattr("deltastore.tables.Shard.view", lambda *_: None)
    monkeypatch.setattr("deltastore.loading.rows.WINDOW_BYTES", 3000)
    assert_resumes_exactly(Job, url, staging_bytes=budget, chunk_bytes=512)
