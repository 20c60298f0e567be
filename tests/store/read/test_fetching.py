from collections import Counter

import numpy as np
import pytest

from deltastore import DeltaStore
from deltastore.storage.views import ReadAhead
from deltastore.store.read import RowRequest, fetching
from tests.support.plain import Job, settle
from tests.support.stores import rows


@pytest.mark.parametrize(("budget", "once"), [(1 << 20, True), (1000, False)])
def test_a_chunk_that_spans_windows_is_fetched_once_if_it_fits(
    disk, monkeypatch, no_gaps, budget, once
):
    monkeypatch.setattr(fetching, "BUDGET", budget)
    store, expected = DeltaStore(disk.url, chunk_bytes=1600), rows(range(1000)).columns["weight"]
    store.commit({"t": rows(range(1000))}, step=0)
    for step in range(1, 4):
        delta = rows(range(step, 1000, 7), seed=step)
        store.commit({"t": delta}, step=step)
        expected[delta.ids] = delta.columns["weight"]
    disk.log.clear()
    batches = list(store.read_batches("t", batch_rows=30))
    assert np.array_equal(np.concatenate([b.columns["weight"] for b in batches]), expected)
    fetches = Counter(path for path in disk.fetched() if "/weight/" in path)
    assert (max(fetches.values()) == 1) == once


def test_many_small_tables_take_one_request_for_each_layer(disk):
    store = DeltaStore(disk.url)
    for step in range(4):
        store.commit({f"t{at}": rows(range(step, 90, 3), step) for at in range(30)}, step=step)
    snapshot = store._snapshot(None, None)
    out = {name: {"weight": np.empty((90, 4), np.float32)} for name in snapshot.tables}
    disk.log.clear()
    snapshot.fill([RowRequest(name, range(90), columns) for name, columns in out.items()])
    assert len(disk.log) == 4
    assert np.array_equal(out["t7"]["weight"][3::3], rows(range(3, 90, 3), 3).columns["weight"])


def test_a_restore_finds_its_version_and_chain_in_two_rounds_of_requests(disk, monkeypatch):
    job, rounds, fetch = Job(), [], ReadAhead.fetch

    def fetch_and_count(*arguments):
        fetch(*arguments)
        rounds.append(len(disk.log))

    with job.attach(disk.url) as checkpointer:
        for step in range(20):
            job.train(step)
            checkpointer.save(step, tag="last")
            settle(checkpointer)
        monkeypatch.setattr(ReadAhead, "fetch", fetch_and_count)
        disk.log.clear()
        assert checkpointer.restore().tags == ("last",)
        later = [path for _, path in disk.log[rounds[1] :]]
    assert len(rounds) == 2 and all(path.endswith((".zip", "zarr.json")) for path in later)
