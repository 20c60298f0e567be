"""Any mix of what can happen to a store, against a dict per version."""

import contextlib
import itertools

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch import nn

from deltastore import (
    Checkpointer,
    DeltaStore,
    DeltaStoreError,
    InvalidInputError,
    NoStoreError,
    NotFoundError,
    UnsupportedError,
)
from tests.support.faults import Disk
from tests.support.layers import new_stores_in
from tests.support.stores import applied, as_dict, contents, rows, without

IDS = st.lists(st.integers(0, 15), max_size=6)
SOME_IDS = IDS.filter(bool)
FAULT = st.none() | st.tuples(
    st.integers(0, 8) | st.integers(0, 25), st.sampled_from(["before", "after"]), st.booleans()
)


class Machine(RuleBasedStateMachine):
    """A save's step is unique. It says what a version holds, but for those that a revert makes."""

    def __init__(self):
        super().__init__()
        self.stack = contextlib.ExitStack()
        self.disk = self.stack.enter_context(Disk())
        self.steps = itertools.count()
        self.attempted, self.promised, self.tagged = {}, set(), {}
        self.reverted, self.erased_at_the_mirror = {}, True
        self.mirror = self.stack.enter_context(Disk())
        self.reopen()

    def teardown(self):
        self.stack.close()

    @initialize(format=st.sampled_from([1, 2, 3, 3]))
    def choose_format(self, format):
        self.stack.enter_context(new_stores_in(format))

    @precondition(lambda self: self.versions())
    @rule(fault=FAULT)
    def upgrade(self, fault):
        with self.faulty(fault):
            DeltaStore(self.disk.url).upgrade()

    def versions(self):
        try:
            return DeltaStore(self.disk.url).versions()
        except NoStoreError:
            return []

    @contextlib.contextmanager
    def faulty(self, fault, disk=None):
        """Fails one operation, before or after it takes effect, or all from that one on."""
        if fault is None:
            yield
            return
        position, when, lasting = fault
        count = itertools.count()

        def hook(operation, path):
            if (at := next(count)) == position or (lasting and at > position):
                raise PermissionError("injected")

        disk = disk or self.disk
        setattr(disk, when, hook)
        with contextlib.suppress(DeltaStoreError):
            yield
        disk.heal()

    @precondition(lambda self: self.versions())
    @rule(pick=st.integers(0, 9), fault=FAULT)
    def compact(self, pick, fault):
        number = self.pick(pick).number
        with self.faulty(fault):
            DeltaStore(self.disk.url, chunk_bytes=64).compact(version=number)

    @precondition(lambda self: self.versions())
    @rule(keep=st.integers(1, 3), every=st.none() | st.just(4), fault=FAULT)
    def prune(self, keep, every, fault):
        self.promised &= {version.step for version in self.versions()[-keep:]}
        with self.faulty(fault):
            DeltaStore(self.disk.url).prune(keep_last=keep, keep_every=every)

    @precondition(lambda self: self.versions())
    @rule(name=st.sampled_from("xy"), pick=st.none() | st.integers(0, 9), fault=FAULT)
    def tag(self, name, pick, fault):
        store, number = DeltaStore(self.disk.url), pick is not None and self.pick(pick).number
        self.tagged.pop(name, None)
        with self.faulty(fault), contextlib.suppress(NotFoundError, UnsupportedError):
            if number:
                self.tagged[name] = store.tag(name, number).number
            else:
                store.untag(name)

    @precondition(lambda self: self.versions())
    @rule(pick=st.integers(0, 9), fault=FAULT)
    def drop(self, pick, fault):
        version = self.pick(pick)
        self.promised.discard(version.step)
        with self.faulty(fault), contextlib.suppress(InvalidInputError):
            DeltaStore(self.disk.url).drop(version.number)

    @precondition(lambda self: self.versions())
    @rule(pick=st.integers(0, 9), fault=FAULT)
    def roll_the_store_back(self, pick, fault):
        version = self.pick(pick)
        with self.adding(self.expected(version)), self.faulty(fault):
            DeltaStore(self.disk.url).rollback(version.number)
            assert DeltaStore(self.disk.url).versions()[-1].step == version.step

    def expected(self, version):
        return self.reverted.get(version.number, self.attempted[version.step])

    @contextlib.contextmanager
    def adding(self, tables):
        """For what may add a version with an old step."""
        last = self.versions()[-1].number
        yield
        self.reverted |= {each.number: tables for each in self.versions() if each.number > last}
        self.reopen()

    @precondition(lambda self: self.versions())
    @rule(pick=st.integers(0, 9), ids=SOME_IDS, fault=FAULT)
    def revert(self, pick, ids, fault):
        version, now = self.pick(pick), self.expected(self.versions()[-1])
        if tables := sorted(self.expected(version).keys() & now):
            table, old = tables[0], self.expected(version)[tables[0]]
            left = without(now, table, ids, keyed=True)[table]
            left |= {key: old[key] for key in ids if key in old}
            with self.adding(now | {table: left}), self.faulty(fault):
                DeltaStore(self.disk.url).revert({table: ids}, version.number)

    @precondition(lambda self: self.versions())
    @rule(ids=SOME_IDS, fault=FAULT)
    def erase(self, ids, fault):
        now = self.expected(self.versions()[-1])
        DeltaStore(self.disk.url).upgrade()
        with self.adding(now):
            with self.faulty(fault):
                DeltaStore(self.disk.url).erase({min(now): ids})
            DeltaStore(self.disk.url).erase({min(now): ids})
            for known in (self.attempted, self.reverted):
                known |= {k: without(v, min(now), ids, keyed=self.keyed) for k, v in known.items()}
            now.update(without(now, min(now), ids, keyed=self.keyed))
        self.erased_at_the_mirror = False

    @precondition(lambda self: self.versions())
    @rule(ids=SOME_IDS)
    def history(self, ids):
        table, expected = min(self.expected(self.versions()[-1])), []
        for version in self.versions():
            found = {k: v for k, v in self.expected(version).get(table, {}).items() if k in ids}
            if not expected or found != expected[-1][1]:
                expected.append((version.number, found))
        past = DeltaStore(self.disk.url).history(table, ids)
        assert [(version.number, as_dict(found)) for version, found in past] == expected

    @precondition(lambda self: self.versions())
    @rule(fault=FAULT, at_source=st.booleans())
    def copy(self, fault, at_source):
        store, mirror = DeltaStore(self.disk.url), DeltaStore(self.mirror.url)
        with self.faulty(fault, self.disk if at_source else self.mirror):
            store.copy(mirror)
            assert mirror.versions()[-1] == store.versions()[-1] and mirror.tags() == store.tags()
            self.erased_at_the_mirror = True
        with contextlib.suppress(NoStoreError):
            for version in mirror.versions() if self.erased_at_the_mirror else ():
                assert contents(mirror, version.number) == self.expected(version)

    def pick(self, pick):
        versions = self.versions()
        return versions[pick % len(versions)]

    @invariant()
    def every_kept_version_is_right(self):
        versions, store = self.versions(), DeltaStore(self.disk.url)
        assert self.promised <= {version.step for version in versions}
        for version in versions:
            assert contents(store, version.number) == self.expected(version)
        assert not versions or store.verify(quick=True).broken == []
        assert all(
            name in next(v for v in versions if v.number == n).tags
            for name, n in self.tagged.items()
        )


class RowsMachine(Machine):
    keyed = True

    @rule()
    def reopen(self):
        self.store = DeltaStore(self.disk.url, chunk_bytes=64)

    @rule(table=st.sampled_from("ab"), ids=IDS, deleted=IDS, fault=FAULT)
    def commit(self, table, ids, deleted, fault):
        step, before = next(self.steps), self.versions()
        changes = {table: rows(ids, step, [key for key in deleted if key not in ids])}
        self.attempted[step] = applied(self.expected(before[-1]) if before else {}, changes)
        with self.faulty(fault):
            self.store.commit(changes, step=step)
            self.promised.add(step)


class ModelMachine(Machine):
    keyed = False

    @rule()
    def reopen(self):
        self.model = nn.Embedding(16, 2, sparse=True)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1)
        self.checkpointer = Checkpointer(
            self.model, self.disk.url, optimizer=self.optimizer, chunk_bytes=32
        )
        if resumed := self.checkpointer.restore():
            assert self.contents() == self.expected(resumed)

    def contents(self):
        return {
            "": {
                at: {"weight": row.numpy().tobytes()}
                for at, row in enumerate(self.model.weight.detach())
            }
        }

    @rule(ids=IDS, fault=FAULT)
    def train_and_save(self, ids, fault):
        self.optimizer.zero_grad()
        self.model(torch.tensor([0, *ids])).sum().backward()
        self.optimizer.step()
        self.attempted[step := next(self.steps)] = self.contents()
        with self.faulty(fault):
            self.checkpointer.save(step)
            self.checkpointer.wait()
            self.promised.add(step)

    @precondition(lambda self: self.versions())
    @rule(pick=st.integers(0, 9))
    def roll_back(self, pick):
        version = self.checkpointer.restore(self.pick(pick).number)
        assert self.contents() == self.expected(version)


TestRows, TestModel = RowsMachine.TestCase, ModelMachine.TestCase
TestRows.settings = TestModel.settings = settings(max_examples=25, stateful_step_count=25)
