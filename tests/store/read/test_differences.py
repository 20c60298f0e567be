import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deltastore import DeltaStore, NotFoundError, Rows
from deltastore.cli import main
from tests.support.faults import Disk
from tests.support.plain import Job, ids_at
from tests.support.stores import applied, as_dict, rows

IDS = st.lists(st.integers(0, 12), max_size=8, unique=True)


@given(
    st.lists(
        st.tuples(st.sampled_from("ab"), IDS, IDS, st.integers(0, 1), st.booleans()),
        min_size=2,
        max_size=5,
    ),
    st.data(),
)
def test_changes_are_the_net_difference_in_either_direction(commits, data):
    with Disk() as disk:
        store, expected = DeltaStore(disk.url, chunk_bytes=32), [{}]
        for table, ids, deleted, value, compact in commits:
            change = Rows(
                ids,
                {"weight": np.full((len(ids), 2), value, "f4")},
                sorted(set(deleted) - set(ids)),
            )
            store.commit({table: change}, step=0)
            expected.append(applied(expected[-1], {table: change}))
            if compact:
                store.compact()
        since, until = (data.draw(st.integers(1, len(commits))) for _ in range(2))
        changes = store.changes(since, until)
        for table in "ab":
            old, new = (expected[n].get(table, {}) for n in (since, until))
            found = changes.get(table, Rows([], {}))
            assert as_dict(found) == {key: row for key, row in new.items() if old.get(key) != row}
            assert found.deleted.tolist() == sorted(old.keys() - new.keys())


def test_diff_counts_rows_and_ranks_them_by_distance(url, capsys):
    store = DeltaStore(url)
    store.commit({"t": Rows([1, 2, 3, 4], {"weight": np.zeros((4, 2))})}, step=0)
    store.commit(
        {"t": Rows([1, 2, 3, 9], {"weight": [[0, 1.0], [3, 4], [0, 0], [2, 0]]}, [4])}, step=1
    )
    assert main(["diff", str(url), "1", "2", "--top", "2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tables"]["t"] == {
        "added": 1,
        "changed": 2,
        "deleted": 1,
        "top": [{"id": 2, "distance": 5}, {"id": 9, "distance": 2}],
    }
    assert store.changes(1, top=2)["t"].ids.tolist() == [2, 9]


def test_changes_reach_across_a_rollback(url):
    job = Job()
    with job.attach(url) as checkpointer:
        checkpointer.save(0)
        job.train(1)
        checkpointer.save(1)
        checkpointer.restore(1)
        job.train(2)
        checkpointer.save(1)
    assert set(DeltaStore(url).changes(2, 3)["items"].ids) == {
        *ids_at(1).tolist(),
        *ids_at(2).tolist(),
    }


def test_changes_can_be_limited_to_some_tables_and_columns(disk, no_gaps):
    store, first = DeltaStore(disk.url), rows([1, 2, 3])
    store.commit({"a": first, "b": first}, step=0)
    second = rows([1, 2, 3])
    second.columns["weight"][0] += 1
    second.columns["momentum1"][1] += 1
    store.commit({"a": second, "b": second}, step=1)
    disk.log.clear()
    for top in (None, 5):
        ((table, found),) = store.changes(1, top=top, tables=["a"], columns=["weight"]).items()
        assert (table, found.ids.tolist(), list(found.columns)) == ("a", [1], ["weight"])
    assert {path.split("/", 2)[2] for path in disk.fetched() if "/c." in path} == {"a/weight/c.0.0"}
    assert store.changes(1, columns=["momentum1"])["b"].ids.tolist() == [2]
    for options, message in [
        ({"tables": ["c"]}, "no table 'c'"),
        ({"columns": ["x"]}, "column 'x'"),
    ]:
        with pytest.raises(NotFoundError, match=message):
            store.changes(1, **options)


def test_the_top_changes_take_memory_for_a_batch_and_not_for_the_table(url, monkeypatch):
    monkeypatch.setattr("deltastore.store.read.differences._BATCH_BYTES", 1 << 18)
    store, values = DeltaStore(url, chunk_bytes=1 << 18), np.ones((50_000, 128), np.float32)
    for step in range(2):
        store.commit({"t": Rows(np.arange(50_000), {"weight": values + step})}, step=step)
    tracemalloc.start()
    assert len(store.changes(1, top=5)["t"]) == 5
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < values.nbytes / 4
