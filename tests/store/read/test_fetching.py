from collections import Counter

import numpy as np
import pytest

from deltastore import DeltaStore
from deltastore.store.read import fetching
from tests.support.stores import rows


@pytest.mark.parametrize(("budget", "once"), [(1 << 20, True), (1000, False)])
def test_a_chunk_that_spans_windows_is_fetched_once_if_it_fits(disk, monkeypatch, budget, once):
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
