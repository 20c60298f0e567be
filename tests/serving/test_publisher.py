from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from deltastore import (
    ConflictError,
    DeltaStore,
    Follower,
    InvalidInputError,
    Publisher,
    StorageError,
    UnsupportedError,
    load,
)
from deltastore.cli import main
from deltastore.store.format.quantization import dequantize, quantize
from deltastore.store.format.schema import Column
from tests.support import recommender, zch
from tests.support.plain import Job, Net, restored
from tests.support.processes import on_ranks
from tests.support.states import assemble, assert_same

RANKINGS = ["weight_change", "momentum", "momentum_diff"]


class Table:
    """One table under Adagrad, whose rows get gradients of chosen sizes."""

    def __init__(self, url, **options):
        self.model = nn.Embedding.from_pretrained(torch.zeros(100, 4), freeze=False, sparse=True)
        self.optimizer = torch.optim.Adagrad(
            self.model.parameters(), 1, initial_accumulator_value=1e4
        )
        self.publisher = Publisher(self.model, url, optimizer=self.optimizer, **options)
        self.store, self.version = DeltaStore(url), self.publisher.publish(0).result()

    def train(self, sizes):
        self.optimizer.zero_grad()
        (
            self.model(torch.tensor(list(sizes))) * torch.tensor(list(sizes.values()))[:, None]
        ).sum().backward()
        self.optimizer.step()

    def publish(self, **options):
        before, self.version = self.version, self.publisher.publish(0, **options).result()
        sent = self.store.changes(before.number).get("")
        assert self.version.rows == len(sent or ())
        return sent.ids.tolist() if sent else []


@pytest.mark.parametrize(
    ("rank_by", "second"),
    [("weight_change", [2, 50]), ("momentum", [2, 4]), ("momentum_diff", [2, 50])],
)
def test_the_highest_ranked_rows_go_first_and_the_rest_wait(url, rank_by, second):
    table = Table(url, fraction=0.5, rank_by=rank_by)
    table.train({1: 1.0, 2: 20.0, 3: 30.0, 4: 40.0})
    assert table.publish() == [3, 4]
    table.train({4: 1.0, 50: 10.0, 51: 2.0, 52: 3.0})
    assert table.publish() == second
    assert table.publish() == []
    assert len(table.publish(flush=True)) == 4
    assert np.array_equal(table.store.read("").columns["weight"], table.model.weight.detach())


@pytest.mark.parametrize("rank_by", RANKINGS)
def test_no_row_starves(url, rank_by):
    table = Table(url, fraction=0.25, rank_by=rank_by)
    table.train({99: 0.1})
    for _ in range(80):
        table.train(dict.fromkeys(range(8), 50.0))
        sent = table.publish()
        assert len(sent) <= 2
        if 99 in sent:
            return
    pytest.fail("row 99 was never sent")


def test_a_failed_publish_forgets_no_row(disk):
    table = Table(disk.url, fraction=0.5)
    table.train({1: 1.0, 2: 20.0})
    disk.fail("put", "layers")
    table.publisher.publish(1)
    with pytest.raises(StorageError):
        table.publisher.wait()
    disk.heal()
    assert (table.publish(), table.publish(flush=True)) == ([2], [1])


@pytest.mark.parametrize("bits", [8, 4])
def test_errors_do_not_accumulate(url, bits):
    job = Job()
    with Publisher(
        job.model, url, precision=f"int{bits}", fraction=0.3, optimizer=job.optimizers, keep_last=2
    ) as publisher:
        for step in range(30):
            job.train(step, step + 1)
            publisher.publish(step, flush=step == 29)
    load(model := Net(), url)
    exact = job.model.items.weight.detach().numpy()
    once = dequantize(quantize(exact, bits), Column.quantized(bits, (0, 8)))
    assert np.array_equal(model.items.weight.detach(), once)
    assert np.array_equal(DeltaStore(url).read("items").columns["weight"], once)


def test_a_changed_identity_is_always_sent(url, tmp_path, one_rank):
    job = zch.Job()
    with Publisher(job.model, url, fraction=0.01) as publisher:
        for step in range(4):
            job.train(step)
            publisher.publish(step).result()
            found = DeltaStore(url).read(job.table).columns
            assert list(found) == ["weight", "identities"]
            assert np.array_equal(found["identities"], job.collisions._hash_zch_identities)
    assert main(["restore", str(url), str(tmp_path / "out.safetensors")]) == 0


def publish_on_ranks(folder, precision):
    make = partial(recommender.Job, "column+row+data")
    job, server = make(), recommender.Job(None, seed=4).model
    follower = Follower(server, folder / "stream")
    with (
        job.attach(folder / "exact") as checkpointer,
        Publisher(job.model, folder / "stream", precision=precision, fraction=0.25) as publisher,
    ):
        for step in range(4):
            job.train(2 * step, 2 * step + 1)
            exact, sent = checkpointer.save(step).result(), publisher.publish(step).result()
            assert not step or 0 < sent.rows <= exact.rows * 0.3
            follower.refresh()
        checkpointer.restore(2)
        publisher.publish(4, flush=True).result()
    follower.refresh()
    assert_same(job.state(), restored(make, folder / "exact", 2))
    return dict(server.state_dict()), assemble(job.model.state_dict())


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_it_runs_on_several_ranks_beside_a_checkpointer(tmp_path, precision):
    served, trained = on_ranks(2, publish_on_ranks, tmp_path, precision)[1]
    if precision == "fp32":
        assert_same(served, trained)
    torch.testing.assert_close(served, trained, atol=0.005, rtol=0)


def test_a_lossy_store_says_so_and_does_not_resume(url, capsys):
    job = Job()
    for _ in range(2):
        with Publisher(job.model, url, precision="int4") as publisher:
            assert publisher.publish(0).result().kind == "full"
    assert [version.restored_from for version in DeltaStore(url).versions()] == [None, None]
    main(["show", str(url)])
    assert "int4[8] (lossy)" in capsys.readouterr().out
    with job.attach(url) as checkpointer, pytest.raises(ConflictError, match="lossy"):
        checkpointer.restore()


@pytest.mark.parametrize(
    "options", [{"precision": "int3"}, {"fraction": 0}, {"fraction": 25}, {"rank_by": "luck"}]
)
def test_bad_options_are_named(url, options):
    with pytest.raises(InvalidInputError, match=next(iter(options))):
        Publisher(Net(), url, **options)


def test_ranking_by_momentum_needs_momentum(url):
    with Publisher(Net(), url, fraction=0.5) as publisher:
        assert [publisher.publish(step).result().rows for step in range(2)] == [800, 0]
    with pytest.raises(UnsupportedError, match="'items' has none"):
        Publisher(Net(), url, fraction=0.5, rank_by="momentum")


def test_shares_of_less_than_a_row_add_up(url):
    table, sent = Table(url, fraction=0.25), []
    for row in range(8):
        table.train({row: 1.0})
        sent += table.publish()
    assert len(sent) == 2


def test_tables_are_described_as_they_are_read(url):
    with Publisher(torch.nn.Embedding(10, 16), url, precision="int4") as publisher:
        publisher.publish(0)
    column, values = DeltaStore(url).tables()[""].columns["weight"], DeltaStore(url).read("")
    assert (column.dtype, column.shape) == ("float32", (16,))
    assert values.columns["weight"].shape == (10, 16)


def test_impact_prefers_a_row_that_keeps_being_touched(url):
    found = {}
    for rank_by in ("weight_change", "impact"):
        table = Table(url / rank_by, fraction=0.5, rank_by=rank_by)
        for _ in range(4):
            table.train({1: 1.0})
            table.publish(flush=True)
        table.model.weight.data[1] += 1.0
        table.model.weight.data[2] += 1.5
        table.publisher.mark_dirty("", [1, 2])
        found[rank_by] = table.publish()
    assert found == {"weight_change": [2], "impact": [1]}  # 1.5 squared is less than 3.4 touches.
