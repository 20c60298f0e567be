"""Reverts and erasures inside a running job."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

from deltastore import Checkpointer, DeltaStore, InvalidInputError, MismatchError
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
