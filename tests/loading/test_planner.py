"""What a plan holds, before anything is applied."""

import pytest

from deltastore import MismatchError
from deltastore.loading import LoadOptions
from deltastore.loading.options import Resume, by_new_name, renamed
from deltastore.loading.planner import plan_load
from deltastore.model import LiveModel
from deltastore.storage import Folder
from deltastore.store.read import History, Snapshot
from tests.support.plain import ROWS, Job, Net, trained_and_saved
from tests.support.states import assert_same


@pytest.fixture
def snapshot(disk):
    trained_and_saved(Job, disk.url)
    history = History.open(Folder(disk.url))
    return Snapshot.open(history, history.newest())


def sources(plan):
    return {each.shard.region.table: (each.table, each.names) for each in plan.streamed}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"items": ("items", ["weight"]), "bags": ("bags", ["weight"])}),
        ({"tables": ["bags"]}, {"bags": ("bags", ["weight"])}),
        (
            {"tables": ["bags"], "columns": ["momentum1"]},
            {"bags": ("bags", ["weight", "momentum1"])},
        ),
        ({"tables": ["bags"], "rename": {"bags": "items"}}, {"items": ("bags", ["weight"])}),
        (
            {"resume": Resume({}, ["items", "bags"], 0, 1)},
            {"items": ("items", None), "bags": ("bags", None)},
        ),
    ],
)
def test_the_options_choose_tables_and_columns_and_planning_changes_nothing(
    snapshot, disk, options, expected
):
    job = Job(seed=1)
    before = job.state()
    disk.log.clear()
    plan = plan_load(snapshot, LiveModel(job.model, job.optimizers), LoadOptions("", **options))
    assert sources(plan) == expected
    assert all("@dense" in path for path in disk.fetched())
    assert_same(job.state(), before)


def test_what_only_one_side_has_is_refused_or_skipped_side_by_side(snapshot):
    model = Net(rows=ROWS - 1)
    del model.bags
    for options, refused in [({"skip_unfit": True}, "bags"), ({"skip_unused": True}, "items")]:
        with pytest.raises(MismatchError, match=rf"store: '{refused}' [^;]*\. Try this\.$"):
            plan_load(snapshot, LiveModel(model), LoadOptions("Try this.", **options))
    plan = plan_load(snapshot, LiveModel(model), LoadOptions("", skip_unfit=True, skip_unused=True))
    assert (set(plan.skipped), plan.streamed) == ({"items", "bags"}, [])


def test_a_table_that_grew_fits_a_load_and_no_restore(snapshot):
    model = Net(rows=ROWS + 1)
    assert list(sources(plan_load(snapshot, LiveModel(model), LoadOptions("")))) == [
        "items",
        "bags",
    ]
    exact = LoadOptions("", resume=Resume({}, ["items", "bags"], 0, 1))
    with pytest.raises(MismatchError, match="501 x 8"):
        plan_load(snapshot, LiveModel(model), exact)


@pytest.mark.parametrize(
    ("name", "rename", "expected"),
    [
        ("a.b", {"a": "x"}, "x.b"),
        ("ab.c", {"a": "x"}, None),
        ("a.b.c", {"a": "x", "a.b.": "y"}, "y.c"),
        ("a", {"": "net"}, "net.a"),
        ("a.weight", {"a": ""}, "weight"),
    ],
)
def test_the_longest_prefix_that_ends_at_a_dot_renames(name, rename, expected):
    assert renamed(name, rename) == expected


def test_a_renamed_name_wins_over_one_that_was_there():
    assert by_new_name(["old", "new", "other"], {"old": "new"}) == {"new": "old", "other": "other"}
