import pytest

from deltastore.saving.decision import Baseline, decide
from deltastore.storage import Encoding
from deltastore.store.format import Column, Table
from deltastore.store.write import Draft
from tests.support.records import record

WEIGHT = {"weight": Column("float32", (4,))}
TABLES = {"a": Table(10, WEIGHT), "b": Table(20, WEIGHT)}
WITH_MOMENTUM = TABLES | {"b": Table(20, WEIGHT | {"momentum1": Column("float32", ())})}
AT_THREE = Baseline(record(3), TABLES)


def full(restored_from=None):
    return True, frozenset("ab"), restored_from


def delta(*whole):
    return False, frozenset(whole), None


CASES = {
    "an empty store": (None, None, TABLES, {}, full()),
    "in step": (AT_THREE, record(3), TABLES, {}, delta()),
    "full=True": (AT_THREE, record(3), TABLES, {"force_full": True}, full()),
    "a table gained a column": (AT_THREE, record(3), WITH_MOMENTUM, {}, delta("b")),
    "a new table": (Baseline(record(3), {"a": TABLES["a"]}), record(3), TABLES, {}, delta("b")),
    "a rollback": (AT_THREE, record(7), TABLES, {}, full(restored_from=3)),
    "starting over": (None, record(7), TABLES, {}, full(restored_from=0)),
    "a restarted publisher": (None, record(7), TABLES, {"continues_stream": True}, full()),
    "after restoring an import": (Baseline(record(1), {}), record(1), TABLES, {}, full()),
    "a model with no table": (Baseline(record(3), {}), record(3), {}, {}, delta()),
}


@pytest.mark.parametrize("case", CASES)
def test_the_kind_of_the_next_version(case):
    baseline, newest, tables, options, expected = CASES[case]
    draft = decide(Draft.of_full_layer("", 3, Encoding(), tables), baseline, newest, **options)
    assert (draft.full, draft.whole, draft.restored_from) == expected
