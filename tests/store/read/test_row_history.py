from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from deltastore import DeltaStore, InvalidInputError, NotFoundError
from tests.support.plain import Job, trained_and_saved
from tests.support.stores import as_dict, rows, small_store


def test_it_gives_each_version_in_which_a_row_changed(url, each_format):
    store, history = small_store(url)
    store.compact(version=2)
    found = list(store.history("user", [4, 6]))
    assert [(v.number, r.ids.tolist(), r.deleted.tolist()) for v, r in found] == [
        (1, [4, 6], []),
        (2, [6], [4]),
        (3, [4, 6], []),
    ]
    assert as_dict(found[2][1]) == {key: history[3]["user"][key] for key in (4, 6)}
    assert [v.number for v, _ in store.history("user", [6])] == [1]
    assert [v.number for v, _ in store.history("user", [8], since=2)] == [2, 3]
    ((_, only),) = store.history("user", [8], until=2, columns=["momentum1"])
    assert list(only.columns) == ["momentum1"]


def test_bad_arguments_are_refused_at_the_call(url):
    trained_and_saved(Job, url)
    with pytest.raises(InvalidInputError, match="500"):
        DeltaStore(url).history("items", [500])
    with pytest.raises(NotFoundError, match="sum"):
        DeltaStore(url).history("items", [5], columns=["sum"])


def test_it_reads_only_the_chunks_that_can_hold_the_ids_each_once(disk, no_gaps):
    store = DeltaStore(disk.url, chunk_bytes=128)
    for step in range(80):
        store.commit({"user": rows(range(step % 2, 64, 2), step), "item": rows([1])}, step=step)
    disk.log.clear()
    assert len(list(DeltaStore(disk.url).history("user", [20], columns=["weight"]))) == 40
    chunks = [path for path in disk.fetched() if "/c." in path]
    assert len(chunks) == len(set(chunks)) == 80 + 40
    assert all(path.endswith(("user/ids/c.1", "user/weight/c.1.0")) for path in chunks)
    assert len(disk.log) < 80 * 6


def test_changes_gives_the_old_rows_and_the_distances(url):
    store, history = small_store(url)
    found = store.changes(1, 2, old=True)["user"]
    assert found.ids.tolist() == [2, 5, 40]
    assert as_dict(found.old) == {key: history[1]["user"][key] for key in (2, 4, 10)}
    moved = found.columns["weight"].copy()
    moved[0] -= found.old.columns["weight"][0]
    np.testing.assert_allclose(found.distances, np.linalg.norm(moved, axis=1), rtol=1e-6)
    top = store.changes(1, 2, top=1)["user"]
    assert top.ids == found.ids[found.distances.argmax()] and top.old is None
    np.testing.assert_allclose(top.distances, [found.distances.max()])


def test_a_time_names_the_newest_version_saved_by_then(url):
    store, history = small_store(url)
    first, second, third = (version.time for version in store.versions())
    just_before = third - timedelta(microseconds=1)
    for time in (second, just_before, just_before.astimezone().replace(tzinfo=None)):
        assert as_dict(store.read("user", version=time)) == history[2]["user"]
    assert store.changes(second, datetime.now(UTC))["user"].ids.tolist() == [4, 8]
    assert store.tag("then", first).number == 1
    assert len(list(store.history("user", [4], since=first - timedelta(1)))) == 3
    with pytest.raises(NotFoundError, match="oldest is from"):
        store.tables(version=first - timedelta(seconds=1))
