import copy
import json
import pickle
from functools import partial

import pytest
import torch
from torchrec.modules.mc_modules import ManagedCollisionModule

from deltastore import DeltaStore, InvalidInputError, MismatchError, UnsupportedError
from deltastore.cli import main
from tests.support.needs import has_torchrec, needs_torchrec
from tests.support.plain import assert_resumes_exactly, restored
from tests.support.processes import on_ranks
from tests.support.states import assert_same
from tests.support.zch import SLOTS, UNIVERSE, Job, features, mch, mpzch, raw_ids

KINDS = {"mpzch": mpzch, "mch": mch}


def assert_exact_through_evictions(make, url):
    versions = assert_resumes_exactly(make, url)
    store, table = DeltaStore(url), make().table
    assert len(store.turnover(table, 1).evicted) > 3
    assert any(0 < version.rows < SLOTS for version in versions[1:])
    before = restored(make, url)
    store.compact()
    assert_same(restored(make, url), before)
    return store.tables()[table]


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize("sharded", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_training_resumes_exactly_through_evictions(url, one_rank, caplog, kind, sharded, pooled):
    table = assert_exact_through_evictions(partial(Job, KINDS[kind], sharded, pooled), url)
    own = {"mpzch": ["metadata", "runtime_meta"], "mch": ["counts", "last_access_iter"]}[kind]
    own = [name for name in own if name != "runtime_meta" or has_torchrec("1.5")]
    assert list(table.columns) == ["weight", "momentum1", "identities", *own]
    assert not (sharded and "The tables" in caplog.text)


@pytest.mark.parametrize("policy", ["LFU", "LRU"])
def test_every_mch_policy_resumes_exactly(url, one_rank, policy):
    assert_exact_through_evictions(partial(Job, mch, policy=policy), url)


@pytest.mark.parametrize("kind", KINDS)
def test_two_ranks_resume_exactly(url, kind):
    on_ranks(2, assert_resumes_exactly, partial(Job, KINDS[kind]), url)
    assert len(DeltaStore(url).turnover("sparse._embedding_module.embedding_bags.t", 1).evicted)


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_an_mch_rollback_between_two_evictions_is_exact(url, one_rank, version):
    job = Job(mch, warm=False)
    with job.attach(url) as checkpointer:
        for step in range(10):
            checkpointer.save(step)
            job.train(step)
        expected = job.state()
        job.train(*range(checkpointer.restore(version).step, 10))
    assert_same(job.state(), expected)


def test_insertions_without_a_backward_are_saved_for_their_slots_only(url, one_rank):
    job = Job()
    with job.attach(url) as checkpointer:
        checkpointer.save(0)
        with torch.no_grad():
            job.loss(1)
        assert 0 < checkpointer.save(1).result().rows <= len(raw_ids(1).unique())
        job.vectors(raw_ids(2))
        assert checkpointer.save(2).result().rows == 0
        assert checkpointer.audit() == {}
    assert_same(restored(Job, url), job.state())


@needs_torchrec("1.5", "MPZCH has no runtime_meta before")
def test_runtime_meta_written_by_the_user_is_saved(url, one_rank):
    make = partial(Job, track_id_freq=False, write_runtime_meta_dim=2)
    job = make()
    slots = (job.collisions._hash_zch_identities[:, 0] >= 0).nonzero()[[0, -1], 0]
    with job.attach(url) as checkpointer:
        checkpointer.save(0)
        ids = job.collisions._hash_zch_identities[slots, 0]
        job.collisions.update_runtime_meta(ids, slots, torch.full((2, 2), 777))
        assert checkpointer.save(1).result().rows == 2
    assert (
        DeltaStore(url).read_raw(job.table, ids).columns["runtime_meta"].tolist() == [[777] * 2] * 2
    )


def save_and_look_up(url, kind):
    job = Job(KINDS[kind])
    with job.attach(url) as checkpointer:
        for step in range(3):
            job.train(step)
            checkpointer.save(step)
    return job.vectors(torch.cat([raw_ids(step, 0) for step in range(3)]))


def restore_and_look_up(url, kind, options):
    job = Job(KINDS[kind], seed=1, **options)
    before = job.state()
    with job.attach(url) as checkpointer:
        try:
            checkpointer.restore()
        except MismatchError as error:
            assert_same(job.state(), before)
            return str(error)
    return job.vectors(torch.cat([raw_ids(step, 0) for step in range(3)]))


def test_mpzch_ids_find_their_vectors_on_any_world_size(url):
    vectors = on_ranks(4, save_and_look_up, url, "mpzch")[0]
    uneven = [(3, {})] if has_torchrec("1.5") else []
    for size, options in [(2, {}), *uneven, (1, {"sharded": False})]:
        assert_same(on_ranks(size, restore_and_look_up, url, "mpzch", options)[0], vectors)
    assert "same buckets" in on_ranks(2, restore_and_look_up, url, "mpzch", {"buckets": 2})[0]


@pytest.mark.parametrize(
    "options",
    [
        {"kind": mch},
        {},
        {"inference_dispatch_div_train_world_size": True},
        {"inference_dispatch_div_train_world_size": True, "input_hash_size": UNIVERSE},
    ],
    ids=["mch", "mpzch", "divided", "divided in blocks"],
)
def test_rows_are_found_by_raw_id(url, capsys, options):
    job, store, residents = Job(sharded=False, **options), DeltaStore(url), []
    seen = torch.cat([raw_ids(step) for step in [*range(6), *range(100, 110)]]).unique()
    with job.attach(url) as checkpointer:
        for steps in (range(3), range(3, 6)):
            job.train(*steps)
            checkpointer.save(steps[-1]).result()
            found = store.read_raw(job.table, [*seen.tolist(), 12345])
            assert SLOTS * 0.8 < len(found) <= SLOTS
            assert_same(
                torch.from_numpy(found.columns["weight"]), job.vectors(torch.from_numpy(found.ids))
            )
            residents.append(set(found.ids.tolist()))
    assert main(["turnover", str(url), job.table, "1", "2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {
        "admitted": sorted(residents[1] - residents[0]),
        "evicted": sorted(residents[0] - residents[1]),
    }
    assert main(["get", str(url), job.table, str(found.ids[0]), "12345", "--raw", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["rows"][0]["columns"]["weight"] == found.columns["weight"][0].tolist()
    assert printed["absent"] == [12345]


def test_a_plain_table_has_no_raw_ids(url):
    from tests.support import plain

    with plain.Job().attach(url) as checkpointer:
        checkpointer.save(0)
    with pytest.raises(InvalidInputError, match="no managed collisions"):
        DeltaStore(url).read_raw("items", [1])


def test_copies_are_not_tracked(url, one_rank):
    job = Job()
    with job.attach(url) as checkpointer:
        checkpointer.save(0)
        before = job.state()
        for twin in (copy.deepcopy(job.collisions), pickle.loads(pickle.dumps(job.collisions))):
            twin.remap(features(raw_ids(1)).to_dict())
            assert not torch.equal(twin._hash_zch_identities, job.collisions._hash_zch_identities)
        assert checkpointer.save(1).result().rows == 0
    assert "remap" not in vars(job.collisions)
    assert_same(job.state(), before)


def test_an_unknown_collision_module_is_refused_by_name(url):
    class Homemade(ManagedCollisionModule):
        pass

    job = Job(sharded=False)
    modules = job.module.sparse._managed_collision_collection._managed_collision_modules
    modules["t"] = Homemade(torch.device("cpu"), [0, SLOTS])
    with pytest.raises(UnsupportedError, match=r"modules\.t is a Homemade"):
        job.attach(url)


def replicas_that_count_apart(url):
    """Two replicas that `sync` has brought together, but for their counts of lookups."""
    make = partial(Job, sharded=False, warm=False)
    job, rank = make(), torch.distributed.get_rank()
    job.collisions._hash_zch_runtime_meta.data[3] = 5 + rank
    with job.attach(url) as checkpointer:
        checkpointer.save(0).result()
        job.collisions._hash_zch_identities.data[3] = rank
        with pytest.raises(MismatchError, match="different copies"):
            checkpointer.save(1).result()
        with pytest.raises(MismatchError):
            checkpointer.wait()
        checkpointer.restore()
    return int(job.collisions._hash_zch_runtime_meta[3])


@needs_torchrec("1.5", "track_id_freq")
def test_replicas_may_differ_in_their_counts_of_lookups_alone(url):
    assert on_ranks(2, replicas_that_count_apart, url) == [5, 5]
