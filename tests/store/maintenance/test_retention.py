from datetime import timedelta

import pytest

from deltastore.store.maintenance import Retention
from deltastore.store.maintenance.compaction import compaction_is_due
from deltastore.store.maintenance.retention import chain_starts, needed_numbers
from tests.support.records import START, layer, record

RECORDS = [record(number, step=number * 30) for number in range(1, 11)]
MB = 1 << 20


@pytest.mark.parametrize(
    ("retention", "abandoned", "kept"),
    [
        (Retention(), [], list(range(1, 11))),
        (Retention(keep_last=3), [], [8, 9, 10]),
        (Retention(keep_last=99), [], list(range(1, 11))),
        (Retention(keep_every=100), [], [1, 4, 7, 10]),
        (Retention(keep_every=100), [4, 5], [1, 6, 7, 10]),
        (Retention(keep_within=timedelta(hours=4)), [], [8, 9, 10]),
        (Retention(keep_within=timedelta(0)), [], [10]),
        (Retention(keep_last=2, keep_every=200), [], [1, 7, 9, 10]),
    ],
)
def test_a_version_stays_if_any_rule_keeps_it(retention, abandoned, kept):
    live, now = set(range(1, 11)) - set(abandoned), START + timedelta(hours=12)
    assert [each.number for each in retention.select(RECORDS, live, now)] == kept


def test_a_kept_version_needs_its_chain_back_to_the_nearest_full_layer():
    kept = [record(3), record(7), record(12, base=10)]
    assert chain_starts(kept, compacted=[5, 9, 13]) == {3: 1, 7: 5, 12: 10}
    assert needed_numbers(kept, compacted=[5, 9, 13]) == {1, 2, 3, 5, 6, 7, 10, 11, 12}


@pytest.mark.parametrize(
    ("delta", "due_at"),
    [(layer(30 * MB), 4), (layer(30 * MB, dense=30 * MB), 4), (layer(objects=1000), 4)],
    ids=["rows", "dense state", "objects"],
)
def test_compaction_is_due_once_the_deltas_cost_more_than_the_full_layer(delta, due_at):
    due = [compaction_is_due([layer(100 * MB), *[delta] * count]) for count in range(6)]
    assert due.index(True) == due_at
