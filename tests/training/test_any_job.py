"""Any mix of what a job can do to a model and its store, against a deep copy at each save.

DELTASTORE_EXAMPLES sets the number of jobs, for a long run.
"""

import contextlib
import itertools
import os

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule
from torch import nn

from deltastore import Checkpointer, DeltaStore, DeltaStoreError, NoStoreError
from tests.support.faults import Disk
from tests.support.interrupts import interrupt
from tests.support.ssd_native import plain_tbe
from tests.support.states import assert_same, whole

ROWS = 1500  # More than the spot check samples.
ID = st.integers(0, ROWS - 1)
TABLE = st.sampled_from(["fused", "marked", "compared"])
FAULT = st.tuples(st.integers(0, 30), st.sampled_from(["before", "after"]), st.booleans())
LINE = st.integers(0, 10**6).map(lambda n: 1 + n * 7919 % 4000)  # Small draws reach all lines.
OPTIMIZERS = {
    "sgd": lambda tables: torch.optim.SGD(tables, lr=0.1),
    "adagrad": lambda tables: torch.optim.Adagrad(tables, lr=0.1),
    "sparse adam": lambda tables: torch.optim.SparseAdam(tables, lr=0.1),
}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fused = plain_tbe([(ROWS, 4)], [0], torch.float32)
        self.fused.init_embedding_weights_uniform(-1, 1)
        self.marked, self.compared = nn.Embedding(ROWS, 4, sparse=True), nn.Embedding(ROWS, 4)
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(4, 1))

    def forward(self, ids):
        rows = self.fused(ids, torch.arange(len(ids) + 1)) + self.marked(ids) + self.compared(ids)
        return self.head(rows).tanh().sum()

    def weight(self, table):
        module = getattr(self, table)
        return module.split_embedding_weights()[0] if table == "fused" else module.weight


class Job:
    def __init__(self, url, optimizer, **options):
        model = self.model = Model()
        dense = torch.optim.Adam([model.compared.weight, *model.head.parameters()])
        self.optimizers = [OPTIMIZERS[optimizer]([model.marked.weight]), dense]
        self.checkpointer = Checkpointer(model, url, optimizer=self.optimizers, **options)

    def state(self):
        fused = self.model.fused
        kernel = [fused.weights_host, fused.split_optimizer_states(), fused.get_learning_rate()]
        optimizers = [optimizer.state_dict() for optimizer in self.optimizers]
        return whole([kernel, [*self.model.parameters()], optimizers, torch.get_rng_state()])


class Machine(RuleBasedStateMachine):
    """Steps are unique, so a version's step says what it must hold."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.disk, self.job = Disk().__enter__(), None
        self.store = DeltaStore(self.disk.url)
        self.steps, self.states, self.futures, self.verified = itertools.count(), {}, [], set()

    @initialize(
        optimizer=st.sampled_from(list(OPTIMIZERS)), staging_bytes=st.sampled_from([1 << 20, 0])
    )
    def start(self, optimizer, staging_bytes):
        options = {"staging_bytes": staging_bytes, "chunk_bytes": 4096}
        self.make = lambda: Job(self.disk.url, optimizer, **options)
        self.job = self.make()
        self.save()

    def teardown(self):
        if self.job:
            self.settle()
            self.save()
            self.check_every_version()
            assert self.store.verify().ok
            self.job.checkpointer.close()
        self.disk.__exit__()

    def versions(self):
        with contextlib.suppress(NoStoreError):
            return self.store.versions()
        return []

    def settle(self):
        """Hears of the pending save, as a job does that catches errors and carries on."""
        try:
            self.job.checkpointer.wait()
        except DeltaStoreError as error:
            assert "injected" in str(error) or "interrupted" in str(error), error

    @contextlib.contextmanager
    def faulty(self, position, when, lasting):
        """Fails one operation, before or after it takes effect, or all from that one on."""
        count = itertools.count()

        def hook(operation, path):
            if (at := next(count)) == position or (lasting and at > position):
                raise PermissionError("injected")

        self.settle()
        setattr(self.disk, when, hook)
        with contextlib.suppress(DeltaStoreError):
            yield
        self.disk.heal()

    def start_save(self, **options):
        step = next(self.steps)
        self.states[step] = self.job.state()
        self.futures.append(self.job.checkpointer.save(step, **options))

    @rule(ids=st.lists(ID, min_size=1, max_size=6), save_before_step=st.booleans())
    def train(self, ids, save_before_step):
        self.job.model.zero_grad()
        self.job.model(torch.tensor(ids)).backward()
        if save_before_step:
            self.save()
        for optimizer in self.job.optimizers:
            optimizer.step()

    @rule(table=TABLE, row=ID, how=st.sampled_from(["in place", "announced", "unseen", "moved"]))
    def write_outside_training(self, table, row, how):
        weight = self.job.model.weight(table)
        if how == "unseen":
            weight.data.mul_(0.99)
        elif how == "moved" and table != "fused":
            weight.data = weight.data.index_fill(0, torch.tensor([row]), 0.5)
        elif how == "in place" and table != "fused":
            with torch.no_grad():
                weight[row] += 1
        else:
            weight.data[row] += 1
            self.job.checkpointer.mark_dirty("fused.0" if table == "fused" else table, [row])

    @rule(how=st.sampled_from(["rate", "decay", "new key", "forget", "second"]), row=ID)
    def change_optimizers(self, how, row):
        sparse, dense = self.job.optimizers
        if how == "rate":
            sparse.param_groups[0]["lr"] *= 0.5
            self.job.model.fused.set_learning_rate(1 / (2 + row))
        elif how == "decay":
            dense.param_groups[0]["weight_decay"] = 0.1
        elif how == "new key":
            dense.param_groups[0]["step"] = row
        elif how == "forget":
            dense.state.clear()
        else:
            weight = self.job.model.marked.weight
            weight.grad = torch.zeros_like(weight).index_fill_(0, torch.tensor([row]), 1)
            torch.optim.Adam([weight], fused=True).step()

    @rule(full=st.sampled_from([False, False, False, True]))
    def save(self, full=False):
        """Leaves the save pending, so that it overlaps whatever comes next."""
        self.settle()
        self.start_save(full=full)

    @rule(fault=FAULT)
    def save_with_a_fault(self, fault):
        with self.faulty(*fault):
            self.start_save()
            self.job.checkpointer.wait()

    @rule(line=LINE)
    def save_with_an_interrupt(self, line):
        self.settle()
        interrupt(self.start_save, None, line)

    @rule(pick=st.integers(0, 9), mishap=st.none() | FAULT | LINE, restart=st.booleans())
    def restore(self, pick, mishap, restart):
        self.settle()
        if restart:
            self.job.checkpointer.close()
            self.job = self.make()
        versions = self.versions()
        version, restore = versions[-1 - pick % len(versions)], self.job.checkpointer.restore
        if isinstance(mishap, int):
            interrupt(lambda: restore(version.number), None, mishap)
        elif mishap:
            with self.faulty(*mishap):
                restore(version.number)
        assert restore(version.number) == version
        assert_same(self.job.state(), self.states[version.step])

    @rule(keep=st.integers(1, 3), compact=st.booleans(), fault=st.none() | FAULT)
    def compact_or_prune(self, keep, compact, fault):
        self.check_every_version()
        with self.faulty(*fault) if fault else contextlib.nullcontext():
            self.store.compact() if compact else self.store.prune(keep_last=keep)
        self.verified.clear()

    def check_every_version(self):
        self.settle()
        versions, generator = self.versions(), torch.get_rng_state()
        assert all(each.result() in versions for each in self.futures if not each.exception())
        self.futures.clear()
        reader = self.make()
        with reader.checkpointer:
            for version in versions:
                if version.number not in self.verified:
                    reader.checkpointer.restore(version.number)
                    assert_same(reader.state(), self.states[version.step], f"{version.number}")
                    self.verified.add(version.number)
        torch.set_rng_state(generator)


TestAnyJob = Machine.TestCase
TestAnyJob.settings = settings(
    max_examples=int(os.environ.get("DELTASTORE_EXAMPLES", "15")), stateful_step_count=25
)
