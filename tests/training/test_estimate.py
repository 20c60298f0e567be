import re
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adagrad, Adam, AdamW, SparseAdam

from deltastore import Checkpointer, DeltaStore, estimate
from tests.support import recommender
from tests.support.hash_table import hashed
from tests.support.processes import on_ranks

ROWS = 20_000


def run(make, more=lambda table: 0, *, sparse=False, batch=20):
    table = nn.Embedding(ROWS, 8, sparse=sparse)
    optimizer = make(table.parameters(), lr=0.1)
    with estimate(nn.ModuleDict({"t": table}), optimizer=optimizer) as found:
        for step in range(3):
            optimizer.zero_grad()
            (table(torch.arange(batch) + batch * step).square().sum() + more(table)).backward()
            optimizer.step()
    assert not table._forward_pre_hooks and not table.weight._backward_hooks
    return found


@pytest.mark.parametrize(("make", "sparse"), [(Adagrad, False), (SparseAdam, True), (SGD, True)])
def test_where_it_pays(make, sparse):
    found = run(make, sparse=sparse)
    assert (found.tables["t"].changed, found.tables["t"].causes) == (60, ())
    assert found.gain > 10 and "0.3%" in str(found)


def l2(table):
    return 1e-5 * table.weight.square().sum()


def softmax(table):
    return (table.weight @ torch.ones(8) / 10).logsumexp(0)


def renormalise(table):
    table.weight.data *= 0.99
    return 0


@pytest.mark.parametrize(
    ("job", "causes"),
    [
        (partial(run, Adam), ["Adam's momentum.*Use Adagrad"]),
        (partial(run, AdamW), ["weight decay.*weight_decay=0, and Adagrad"]),
        (partial(run, Adagrad, l2), ["L2 or L1 term.*l2_reg_embedding=0"]),
        (partial(run, Adam, l2), ["L2 or L1 term", "momentum"]),
        (partial(run, Adagrad, softmax), ["softmax"]),
        (partial(run, Adagrad, renormalise), ["no gradient"]),
        (partial(run, Adagrad, batch=6000), ["look up"]),
    ],
)
def test_each_cause_is_told_from_the_others(job, causes):
    found = job()
    assert found.gain < 1.1
    for cause, said in zip(causes, found.tables["t"].causes, strict=True):
        assert re.search(cause, said) and said in str(found)


def beside_real_saves(url):
    job = recommender.Job("row+column+data", "adagrad")
    with job.attach(url) as checkpointer:
        checkpointer.save(0)
        with estimate(job.model, optimizer=job.optimizers) as found:
            job.train(0, 1)
        checkpointer.save(1).result()
    return {name: (each.rows, each.changed) for name, each in found.tables.items()}


def test_sharded_tables_agree_with_a_real_delta(url):
    first, second = on_ranks(2, beside_real_saves, url)
    store = DeltaStore(url)
    real = {name: (store.tables()[name].rows, len(rows)) for name, rows in store.changes(1).items()}
    assert first == second == real


def test_a_keyed_table(url):
    (model := hashed()).users.update(range(100))
    with Checkpointer(model, url), estimate(model) as found:
        model.users.update([1, 2, 500])
    assert (found.tables["users"].rows, found.tables["users"].changed) == (101, 3)
