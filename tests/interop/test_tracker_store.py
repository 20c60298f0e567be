import json
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchrec.distributed.model_tracker.delta_store import DeltaStoreTrec, RawIdTrackerStore
from torchrec.distributed.model_tracker.types import (
    DeltaTrackerConfig,
    ModelTrackerConfigs,
    RawIdTrackerConfig,
    TrackingMode,
    UpdateMode,
)

from deltastore import DeltaStore, InvalidInputError, MismatchError, TrackerStore
from deltastore.cli import main
from tests.support import zch
from tests.support.faults import Disk
from tests.support.plain import restored
from tests.support.processes import on_ranks
from tests.support.recommender import Job
from tests.support.states import assert_same
from tests.support.stores import holders

BATCH = st.integers(0, 8)
ACTIONS = st.lists(
    st.tuples(st.just("append"), st.sampled_from("ab"), st.lists(st.integers(0, 9), max_size=5))
    | st.tuples(
        st.just("append"), st.just("a"), st.lists(st.integers(0, 3), min_size=1, max_size=3)
    )
    | st.tuples(st.just("compact"), BATCH, st.integers(1, 5))
    | st.tuples(st.just("delete"), st.none() | BATCH)
    | st.tuples(st.sampled_from(["step", "step", "flush", "restart"])),
    min_size=8,
    max_size=20,
)


def lookups(store, fields, start=0, end=99):
    found = store.get_indexed_lookups(start, end)
    return {
        f: [[getattr(e, n) for n in ("batch_idx", "ids", *fields)] for e in found[f]] for f in found
    }


def unique(rows):
    return {fqn: [each.ids, each.states] for fqn, each in rows.items()}


@pytest.mark.parametrize("mode", UpdateMode)
@given(actions=ACTIONS, memory=st.sampled_from([0, 100, 1 << 20]), start=BATCH)
def test_it_matches_torchrecs_own_store(mode, actions, memory, start):
    with Disk() as disk:
        stock, ours, batch = (
            DeltaStoreTrec(mode),
            TrackerStore(disk.url, mode, memory_bytes=memory),
            0,
        )
        for serial, (action, *arguments) in enumerate(actions):
            batch += action == "step"
            for store in (stock, ours):
                if action == "append":
                    ids = torch.tensor(arguments[1], dtype=torch.long)
                    states = torch.arange(2.0 * len(ids)).view(-1, 2) + 100 * serial
                    store.append(
                        batch, arguments[0], ids, None if mode == UpdateMode.NONE else states
                    )
                elif action == "compact":
                    store.compact(arguments[0], sum(arguments))
                elif action == "delete":
                    store.delete(*arguments)
            if action in ("flush", "restart"):
                ours.flush()
            if action == "restart":
                ours = TrackerStore(disk.url, mode, memory_bytes=memory)
        assert_same(lookups(ours, ["states"]), lookups(stock, ["states"]))
        assert_same(lookups(ours, [], start, start + 2), lookups(stock, [], start, start + 2))
        # TorchRec's store raises where a table has nothing to report.
        recent = stock.get_indexed_lookups(start, 99)
        stock.per_fqn_lookups = {fqn: found for fqn, found in recent.items() if found}
        assert_same(unique(ours.get_unique(start)), unique(stock.get_unique(start)))


def test_raw_ids_and_runtime_meta_survive_a_restart(url, capsys):
    stock, ours = RawIdTrackerStore(), TrackerStore(url)
    for store in (stock, ours):
        store.append(0, "t", torch.tensor([1, 2]), raw_ids=torch.tensor([[70], [80]]))
        store.append(
            1, "t", torch.tensor([3], dtype=torch.int32), None, torch.tensor([90]), torch.ones(1, 3)
        )
        store.compact(0, 2)
    ours.flush()
    fields = ["raw_ids", "runtime_meta"]
    assert_same(lookups(TrackerStore(url), fields), lookups(stock, fields))
    assert main(["show", str(url), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tables"]["t/raw_ids"]["rows"] == 2
    with pytest.raises(MismatchError, match="update mode NONE"):
        TrackerStore(url, UpdateMode.LAST)


def test_memory_stays_bounded(url):
    store = TrackerStore(url, UpdateMode.LAST, memory_bytes=50_000)
    for batch in range(30):
        store.append(batch, "t", torch.arange(100), torch.full((100, 16), float(batch)))
        assert store._log.bytes_in_memory <= 50_000
    assert store.get_unique()["t"].states.unique().tolist() == [29]


def make(mode, seed=0):
    optimizer = "adagrad" if mode == TrackingMode.MOMENTUM_LAST else "rowwise"
    return Job("row", optimizer, pooled=False, seed=seed)


def tracked(mode, seed=0):
    job = make(mode, seed)
    for lookup in job.model.module.sparse._lookups:
        for tbe in (kernel.emb_module for kernel in lookup._emb_modules):
            tbe.momentum1_dev = tbe.momentum1_host  # MOMENTUM_LAST looks only where GPUs keep it.
    config = DeltaTrackerConfig(mode, consumers=["fast", "slow"], auto_compact=True)
    return job, job.model.init_torchrec_delta_tracker(config)


def report(job, tracker, steps):
    found = []
    for step in steps:
        job.train(step)
        found += [
            unique(tracker.get_unique(c))
            for c in ("fast", "slow")[: 1 + (step % 4 == 3)]
            if step % 2
        ]
    return found


@pytest.mark.parametrize("mode", TrackingMode)
def test_a_stock_tracker_reports_the_same_with_it_and_a_checkpointer(tmp_path, one_rank, mode):
    expected = report(*tracked(mode), range(8))
    job, tracker = tracked(mode)
    job.train(0)
    store = TrackerStore.attach(job.model, tmp_path / "tracker", memory_bytes=100)
    with job.attach(tmp_path / "model") as checkpointer:
        checkpointer.save(0)
        assert_same(report(job, tracker, range(1, 8)), expected)
        checkpointer.save(1)
    assert tracker.store is store
    assert len(DeltaStore(tmp_path / "tracker").versions()) > 0
    assert_same(job.state(), restored(partial(make, mode), tmp_path / "model"))


def restart(url):
    expected = report(*tracked(TrackingMode.ID_ONLY), range(8))
    job, tracker = tracked(TrackingMode.ID_ONLY)
    store = TrackerStore.attach(tracker, url)
    found = report(job, tracker, range(3))
    store.flush()
    job, tracker = tracked(TrackingMode.ID_ONLY)
    TrackerStore.attach(tracker, url)
    assert_same(found + report(job, tracker, range(3, 8)), expected)


def test_each_rank_keeps_its_own_and_consumers_go_on_after_a_restart(url):
    on_ranks(2, restart, url)
    assert sorted(path.name for path in url.iterdir()) == ["rank-0", "rank-1"]


def test_a_raw_id_tracker_made_from_the_config_reports_the_same(tmp_path, one_rank, monkeypatch):
    real, configs = zch.DistributedModelParallel, ModelTrackerConfigs(RawIdTrackerConfig())
    monkeypatch.setattr(
        zch,
        "DistributedModelParallel",
        lambda *a, **k: real(*a, **k, model_tracker_configs=configs),
    )
    found = []
    for attached in (False, True):
        job = zch.Job(warm=False)
        (tracker,) = job.model.model_trackers.values()
        tracker.per_consumer_batch_idx["mine"] = -1  # The TBE is a consumer too.
        if attached:
            store = TrackerStore.attach(job.model, tmp_path / "tracker", memory_bytes=0)
            job.attach(tmp_path / "model").save(0).result()
        job.train(0, 1, 2)
        found.append(tracker.get_indexed_lookups(["t"], "mine"))
    assert len(found[0]["t"][0]) == 3
    assert_same(*found)
    with pytest.raises(InvalidInputError, match="has its own store"):
        TrackerStore.attach(job.model, tmp_path / "again")
    tracker._delete_on_read = False
    for step in range(3, 9):
        job.train(step)
        assert len(tracker.get_indexed_lookups(["t"], "mine")["t"][0]) == 1
        tracker.per_consumer_batch_idx.update(
            dict.fromkeys(tracker.per_consumer_batch_idx, tracker.per_consumer_batch_idx["mine"])
        )
    ((read, unread),) = store.per_fqn_lookups.values()
    assert len(read.ids) == len(read.ids.unique()) > len(unread.ids)


def test_a_model_without_a_tracker_is_refused(url, one_rank):
    with pytest.raises(InvalidInputError, match="DistributedModelParallel is neither"):
        TrackerStore.attach(Job().model, url)


def test_it_takes_torchrecs_keyword_and_shows_its_lookups_as_torchrecs_store_does(url):
    stores = [
        kind(updateMode=UpdateMode.LAST)
        for kind in (DeltaStoreTrec, partial(TrackerStore, url, memory_bytes=0))
    ]
    for store in stores:
        assert store.per_fqn_lookups == {}
        for batch in range(3):
            store.append(batch, "t", torch.tensor([batch]), torch.full((1, 1), batch))
        store.delete(1)
        with pytest.raises(AssertionError, match="start_idx 2"):
            store.compact(2, 1)
    assert stores[1].updateMode is UpdateMode.LAST
    assert stores[1].per_fqn_lookups == stores[0].per_fqn_lookups != {}
    with pytest.raises(InvalidInputError):
        stores[1].compact(2, 1)
    with pytest.raises(InvalidInputError, match="not both"):
        TrackerStore(url, UpdateMode.LAST, updateMode=UpdateMode.FIRST)


@pytest.mark.parametrize("memory", [0, 1 << 20])
def test_compacting_keeps_the_last_raw_id_of_each_slot(url, memory):
    store = TrackerStore(url, memory_bytes=memory)
    for batch, slots in enumerate([[1, 2], [2, 3], [1], [2]]):
        ids = torch.tensor(slots)
        store.append(batch, "t", ids, None, ids[:, None] * 10 + batch, ids[:, None] * 0 + batch)
    store.compact(0, 3)
    merged, last = store.per_fqn_lookups["t"]
    found = zip(
        *(t.view(-1).tolist() for t in (merged.ids, merged.raw_ids, merged.runtime_meta)),
        strict=True,
    )
    assert sorted(found) == [(1, 12, 2), (2, 21, 1), (3, 31, 1)]
    assert (merged.batch_idx, last.batch_idx, last.raw_ids.tolist()) == (0, 3, [[23]])


@pytest.mark.parametrize("raw", [False, True])
def test_an_erasure_reaches_the_logged_states_and_raw_ids(url, raw):
    ids, raw_ids, states = torch.arange(3), torch.arange(3) + 0x1122334455667700, torch.rand(3, 4)
    log = TrackerStore(url, UpdateMode.LAST)
    log.append(0, "t", ids, states, raw_ids=raw_ids)
    log.flush()  # So little does not compress.
    assert holders(url, states[1]) and holders(url, raw_ids[1])
    assert DeltaStore(url).erase({"t": raw_ids[1:2] if raw else [1]}, raw=raw).rows == {"t": 1}
    assert holders(url, states[1], raw_ids[1]) == []
    states[1], raw_ids[1] = 0, -1
    found = lookups(TrackerStore(url, UpdateMode.LAST), ["states", "raw_ids"])
    assert_same(found, {"t": [[0, ids, states, raw_ids]]})
