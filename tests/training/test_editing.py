"""Reverts and erasures inside a running job."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

from deltastore import Checkpointer, DeltaStore, InvalidInputError, MismatchError, UnsupportedError
from tests.support import plain, recommender, zch
from tests.support.hash_table import hashed
from tests.support.processes import on_ranks
from tests.support.states import assert_same
from tests.support.stores import as_dict, holders

TABLE = "sparse.embedding_bags.a"


def edit_shards(url, plans):
    for plan, track in plans:
        place, job = url / f"{plan}-{track}", recommender.Job(plan, "adagrad")
        ids = torch.cat([recommender.features_at(1, rank=r)["f0"].values()[:2] for r in (0, 1)])
        keys = [f"{TABLE}.weight", f"{TABLE}.weight/momentum1"]

        def stored(version=None, plan=plan, place=place):
            return plain.restored(
                lambda seed: recommender.Job(plan, "adagrad", seed), place, version
            )

        job.train(1)  # Shards start with the same values as each other.
        with job.attach(place, codec="none", track=track) as checkpointer:
            old, expected = plain.train_and_save_at(job, checkpointer, [0, 1])
            secrets = [state[keys[0]][at, :4].clone() for state in (old, expected) for at in ids]
            assert not expected[keys[0]][ids].equal(old[keys[0]][ids])
            checkpointer.revert({TABLE: ids}, step=0)
            for key in keys:
                expected[key][ids] = old[key][ids]
            assert_same(job.state(), expected)
            assert checkpointer.save(2).result().kind == "delta"
            assert_same(stored(), expected)
            assert holders(place, *secrets)
            with pytest.raises(MismatchError, match="different rows"):
                checkpointer.erase({TABLE: [dist.get_rank()]})
            assert checkpointer.erase({TABLE: ids}).rows == {TABLE: len(ids.unique())}
            for key in keys:
                expected[key][ids] = old[key][ids] = 0
            assert_same(job.state(), expected)
            (expected,) = plain.train_and_save_at(job, checkpointer, [3])
            assert checkpointer.save(3).result().kind == "delta"
            assert_same(stored(), expected)
            checkpointer.save(4, full=True)
        assert_same(stored(1), old)
        assert holders(place, *secrets) == []
        assert DeltaStore(place).verify().ok


def test_on_any_sharding(url):
    plans = [(name, "auto") for name in ("table", "row", "column", "data")] + [("row", "marks")]
    on_ranks(2, edit_shards, url, plans)


def test_a_refused_edit_changes_nothing_and_the_job_goes_on(url):
    job = plain.Job()
    with job.attach(url) as checkpointer:
        (state,) = plain.train_and_save_at(job, checkpointer, [0])
        with pytest.raises(InvalidInputError, match="no 500"):
            checkpointer.erase({"bags": [1], "items": [500]})
        with pytest.raises(InvalidInputError, match="Name the version"):
            checkpointer.revert({"items": [5]})
        assert_same(job.state(), state)
        assert checkpointer.save(1).result().rows == 0


@pytest.mark.parametrize("reports", [False, True])
def test_a_keyed_table(url, reports):
    model, key = hashed(reports=reports), 0x1122334455667788
    with Checkpointer(model, url, codec="none") as checkpointer:
        model.users.update([1, 2, key])
        checkpointer.save(0)
        old = model.users.contents()
        model.users.update([1, 3, 4, key])
        model.users.evict([2])
        checkpointer.save(1)
        expected = {4: model.users.contents()[4], 1: old[1], 2: old[2]}
        checkpointer.revert({"users": [1, 2, 3]}, 1)
        checkpointer.erase({"users": [key]})
        assert model.users.contents() == expected
        checkpointer.save(2)
    Checkpointer(fresh := hashed(), url).restore()
    assert fresh.users.contents() == expected and holders(url, np.int64(key)) == []


@pytest.mark.parametrize("in_job", [False, True])
@pytest.mark.parametrize("kind", [zch.mpzch, zch.mch])
def test_raw_ids_follow_their_slots(url, one_rank, kind, in_job):
    job, store, seen = zch.Job(kind), DeltaStore(url), torch.cat([zch.raw_ids(n) for n in range(8)])
    table, checkpointer = job.table, job.attach(url, codec="none")
    plain.train_and_save_at(job, checkpointer, range(7))
    checkpointer.wait()

    def by_raw_id(version=None):
        return as_dict(store.read_raw(table, seen, version=version))

    def values(row):
        return row["weight"], row["momentum1"]

    old, now = by_raw_id(1), by_raw_id()
    stayed = next(
        key for key in sorted(old.keys() & now)[1:] if values(old[key]) != values(now[key])
    )
    evicted = max(old.keys() - now)
    chosen, editor = {table: [stayed, evicted]}, checkpointer if in_job else store

    past = [as_dict(rows) for _, rows in store.history(table, [evicted], raw=True)]
    assert past[0] == {evicted: old[evicted]} and past[-1] == {}

    editor.revert(chosen, 1, raw=True)
    if in_job:
        checkpointer.save(7).result()
    reverted = by_raw_id()
    assert values(reverted.pop(stayed)) == values(old[stayed])
    assert reverted == {key: row for key, row in now.items() if key != stayed}

    before = {version.number: by_raw_id(version.number) for version in store.versions()}
    secrets = [np.int64(key) for key in chosen[table]]
    secrets += [np.frombuffer(old[key]["weight"], np.uint8) for key in chosen[table]]
    assert holders(url, *secrets)
    editor.erase(chosen, raw=True)
    if in_job:
        checkpointer.save(8, full=True)
    checkpointer.close()
    assert holders(url, *secrets) == [] and store.verify().ok
    for number, found in before.items():
        assert by_raw_id(number) == {k: v for k, v in found.items() if k not in chosen[table]}

    fresh, others = zch.Job(kind, seed=1), torch.tensor(list(reverted))
    with fresh.attach(url) as resumed:
        resumed.restore()
        assert fresh.vectors(others).equal(job.vectors(others))
        fresh.train(20, 21, 22)
        resumed.save(22)


def with_momentum(sparse):
    torch.manual_seed(0)
    model = torch.nn.Embedding(3000, 4, sparse=sparse)
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("in_job", [True, False])
def test_neither_momentum_nor_a_waiting_gradient_brings_an_erased_row_back(url, sparse, in_job):
    def backward(model):
        model(torch.tensor([3, 17])).square().sum().backward()

    model, optimizer = with_momentum(sparse)
    with Checkpointer(model, url, optimizer=optimizer) as checkpointer:
        backward(model)
        optimizer.step()
        optimizer.zero_grad()
        for step in range(2):  # The second has a dense gradient as a patch.
            backward(model)
            checkpointer.save(step).result()
        erased = (checkpointer if in_job else DeltaStore(url)).erase({"": [17]})
        if in_job:
            checkpointer.save(2)
    optimizer.step()
    assert erased.untouched == [] and bool(model.weight[17].any()) != in_job
    for version in DeltaStore(url).versions():
        other, its_optimizer = with_momentum(sparse)
        with Checkpointer(other, url, optimizer=its_optimizer) as checkpointer:
            checkpointer.restore(version.number)
        its_optimizer.step()
        assert not other.weight[17].any()
        assert version.step == 0 or other.weight[3].equal(model.weight[3])


@pytest.mark.parametrize("version", [1, 2])
def test_a_revert_that_sparse_momentum_would_undo_is_refused(url, version):
    model, optimizer = with_momentum(sparse=True)
    with Checkpointer(model, url, optimizer=optimizer) as checkpointer:
        checkpointer.save(0)  # There is no momentum yet.
        model(torch.tensor([3])).sum().backward()
        optimizer.step()
        checkpointer.save(1).result()
        for editor in (checkpointer, DeltaStore(url)):
            with pytest.raises(UnsupportedError, match="sparse momentum"):
                editor.revert({"": [3]}, version)


def test_an_erased_row_that_gets_its_old_value_back_is_saved(url):
    model = torch.nn.Embedding(50, 4)
    before = model.weight.detach().clone()
    with Checkpointer(model, url) as checkpointer:
        checkpointer.save(0)
        checkpointer.erase({"": [17]})
        model.weight.data.copy_(before)
        checkpointer.save(1)
    assert np.array_equal(DeltaStore(url).read("").columns["weight"], before)


def test_an_unused_slot_is_erased_in_the_model_too(url, one_rank):
    job = zch.Job(zch.mch, warm=False)
    with job.attach(url) as checkpointer:
        checkpointer.save(0)
        assert checkpointer.erase({job.table: range(zch.SLOTS)}).rows[job.table]
        checkpointer.save(1)
    stored = plain.restored(lambda seed: zch.Job(zch.mch, seed=seed), url)
    assert_same(stored, job.state())


def test_what_only_older_versions_have_counts(url):
    state = {"average": torch.nn.Linear(4, 100, bias=False)}
    with Checkpointer(torch.nn.Embedding(100, 4), url, state=state) as checkpointer:
        checkpointer.save(0)
    with Checkpointer(torch.nn.Embedding(50, 4), url, start_over=True) as checkpointer:
        checkpointer.save(1)
    assert DeltaStore(url).erase({"": [77]}).untouched == ["state/average"]
    assert not DeltaStore(url).read("", [77], version=1).columns["weight"].any()
    with pytest.raises(InvalidInputError, match="no 100"):
        DeltaStore(url).erase({"": [100]})
