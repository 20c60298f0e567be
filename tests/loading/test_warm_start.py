from functools import partial

import pytest
import torch
from torch import nn

from deltastore import (
    Checkpointer,
    ConflictError,
    DeltaStore,
    InvalidInputError,
    MismatchError,
    NoStoreError,
)
from tests.support.plain import ROWS, Box, Job, Net, restored, trained_and_saved
from tests.support.states import assert_same, whole


@pytest.fixture
def today(tmp_path):
    return tmp_path / "today"


def row_state(job, table="items"):
    weight = getattr(job.model, table).weight
    state = {
        k: v for k, v in job.optimizers[0].state[weight].items() if torch.is_tensor(v) and v.ndim
    }
    return whole({"weight": weight, **state})


def test_from_another_store_it_is_exact_and_the_next_save_is_a_first_one(url, today):
    old, job = trained_and_saved(Job, url), Job(seed=1)
    with job.attach(today) as checkpointer:
        assert (checkpointer.restore() or checkpointer.restore(source=url)).step == 2
        state = job.state()
        assert_same(state, old.state())
        version = checkpointer.save(0).result()
    assert (version.number, version.kind, version.restored_from) == (1, "full", None)
    assert_same(restored(Job, today), state)
    with job.attach(today) as checkpointer:
        checkpointer.restore()
        checkpointer.restore(source=url)
        with pytest.raises(ConflictError, match="already has versions"):
            checkpointer.save(1)
        with pytest.raises(NoStoreError):
            checkpointer.restore(source=url.with_name("typo"))


@pytest.mark.parametrize(
    "tables", [partial(torch.optim.Adagrad, initial_accumulator_value=0.5), torch.optim.SparseAdam]
)
@pytest.mark.parametrize("own_store", [True, False])
def test_a_grown_table_gets_its_old_rows_with_their_state(url, today, tables, own_store):
    old = trained_and_saved(partial(Job, tables), url)
    make = partial(Job, tables, model=partial(Net, rows=ROWS + 100))
    job, target = make(seed=1), url if own_store else today
    before, untouched = row_state(job), job.state()
    with job.attach(target) as checkpointer:
        with pytest.raises(MismatchError, match="strict=False"):
            checkpointer.restore(source=url)
        assert_same(job.state(), untouched)
        assert checkpointer.restore(source=url, strict=False).skipped == {}
        for key, values in row_state(job).items():
            assert_same(values[:ROWS], row_state(old)[key])
            assert_same(values[ROWS:], before.get(key, torch.zeros_like(values))[ROWS:])
        assert_same(whole(job.optimizers[1].state_dict()), whole(old.optimizers[1].state_dict()))
        job.train(5)
        checkpointer.save(5)
    assert_same(job.state(), restored(make, target))


def test_what_does_not_fit_is_reported_and_left_alone(url, today):
    def net(**tables):
        model = nn.ModuleDict({k: nn.Embedding(*size, sparse=True) for k, size in tables.items()})
        optimizer = torch.optim.Adagrad(model.parameters())
        sum(table(torch.tensor([1, 2])).square().sum() for table in model.values()).backward()
        optimizer.step()
        return model, optimizer

    def states(model, optimizer):
        return whole({k: [t.weight, optimizer.state[t.weight]] for k, t in model.items()})

    old = net(same=(9, 2), old_name=(9, 2), shrank=(9, 2), wider=(9, 2), gone=(9, 2))
    with Checkpointer(old[0], url, optimizer=old[1], state={"a": Box(1), "b": Box(2)}) as saving:
        saving.save(0, tag="best")
    model, optimizer = new = net(new=(9, 2), wider=(12, 4), shrank=(5, 2), name=(9, 2), same=(9, 2))
    boxes, before = {"a": Box(), "b": Box()}, states(*new)
    with Checkpointer(model, today, optimizer=optimizer, state=boxes) as checkpointer:
        with pytest.raises(InvalidInputError, match="'c'"):
            checkpointer.restore(source=url, state=["c"])
        version = checkpointer.restore(
            "best", source=url, strict=False, rename={"old_name": "name"}, state=["b"]
        )
    assert version.skipped.keys() == {"new", "wider", "shrank", "gone"} and version.tags == (
        "best",
    )
    was = states(*old)
    assert_same(states(*new), before | {"same": was["same"], "name": was["old_name"]})
    assert (boxes["a"].value, boxes["b"].value) == (None, 2)


def test_another_kind_of_optimizer_keeps_its_state_and_the_weights_load(url):
    old, make = trained_and_saved(Job, url), partial(Job, torch.optim.SparseAdam)
    job = make(seed=1)
    job.train(0)
    before = row_state(job)
    with job.attach(url) as checkpointer:
        skipped = checkpointer.restore(strict=False).skipped
        assert checkpointer.save(3).result().kind == "full"
    assert skipped.keys() == {"optimizer/items.weight", "optimizer/bags.weight"}
    assert_same(row_state(job), before | {"weight": row_state(old)["weight"]})
    assert_same(job.state(), restored(make, url))


class OwnState(torch.optim.Adagrad):
    def state_dict(self):
        return super().state_dict()


def test_state_that_is_kept_by_position_is_skipped_where_the_model_has_changed(url, today):
    trained_and_saved(partial(Job, OwnState), url)
    job = Job(OwnState, model=partial(Net, rows=ROWS + 1))
    with job.attach(today) as checkpointer:
        skipped = checkpointer.restore(source=DeltaStore(url), strict=False).skipped
    assert list(skipped) == ["optimizer-whole/OwnState#1"]
    job.train(0)


@pytest.mark.parametrize("how", ["left out", "new", "restored"])
def test_a_schedule_that_starts_afresh_starts_at_its_own_rate(url, how):
    def job(name):
        model = nn.Embedding(9, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3)
        return schedule, Checkpointer(model, url, optimizer=optimizer, state={name: schedule})

    schedule, checkpointer = job("lr")
    with checkpointer:
        for _ in range(3):
            schedule.optimizer.step()
            schedule.step()
        checkpointer.save(3)
    schedule, checkpointer = job("cosine" if how == "new" else "lr")
    with checkpointer:
        checkpointer.restore(state=[] if how == "left out" else None)
    assert schedule.optimizer.param_groups[0]["lr"] == (0 if how == "restored" else 0.1)
