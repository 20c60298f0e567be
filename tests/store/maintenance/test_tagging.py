import itertools
import json
import math

import pytest

from deltastore import (
    DamagedStoreError,
    DeltaStore,
    InvalidInputError,
    NotFoundError,
    StorageError,
    UnsupportedError,
)
from deltastore.cli import main
from deltastore.store.maintenance.tagging import tag_version
from tests.support.faults import Disk
from tests.support.layers import new_stores_in
from tests.support.stores import contents, files, rows, small_store


def numbers(store):
    return [version.number for version in store.versions()]


def test_a_tag_names_a_version_wherever_a_number_does(url):
    store, expected = small_store(url)
    assert store.tag("best", step=10).tags == ("best",)
    store.tag("first", 1)
    assert contents(store, "best") == expected[2]
    assert store.changes("first", "best")["user"].deleted.tolist() == [4, 10]
    assert store.tag("best").number == store.tags()["best"].number == 3
    assert [version.tags for version in store.versions()] == [("first",), (), ("best",)]
    store.untag("first")
    for call in (lambda: store.read("user", version="first"), lambda: store.untag("first")):
        with pytest.raises(NotFoundError, match="no tag 'first'"):
            call()


@pytest.mark.parametrize("name", ["../../up", "a/b", ".", "Ünï 好", "x\ny", "v" * 200, "1e3"])
def test_a_name_is_only_text(url, name):
    store, _ = small_store(url)
    before = files(url.parent)
    store.tag(name, 2)
    assert list(store.tags()) == [name]
    added = files(url.parent).keys() - before.keys()
    assert added == {"store/tags/000000000001.json", "store/tags/head.json"}


@pytest.mark.parametrize("name", ["", "12", " -3", "v" * 201, 5, "\ud800"])
def test_a_name_that_could_be_misread_is_refused(url, name):
    with pytest.raises(InvalidInputError, match="name"):
        small_store(url)[0].tag(name)


def test_format_1_has_no_tags_until_it_is_upgraded(url):
    with new_stores_in(1):
        store, _ = small_store(url)
    store.prune(keep_last=2)
    with pytest.raises(UnsupportedError, match="deltastore upgrade"):
        store.tag("best")
    assert not (url / "tags").exists() and store.tags() == {}
    DeltaStore(url).upgrade()
    assert store.tag("best", 2).number == 2
    with pytest.raises(NotFoundError, match="pruned"):
        store.tag("gone", 1)


def test_no_prune_drops_a_tagged_version(url):
    store, expected = small_store(url)
    store.tag("keep", 1)
    store.compact()
    assert store.prune(keep_last=1).kept == [1, 3]
    assert contents(store, "keep") == expected[1]
    store.untag("keep")
    assert store.prune(keep_last=1).kept == [3]


@pytest.mark.parametrize("outer", ["prune", "tag"])
def test_of_a_tag_and_a_prune_that_race_the_version_stays_or_the_tag_fails(outer):
    """The other call runs whole, before each operation of the outer one in turn."""
    outcomes = set()
    for position in itertools.count():
        with Disk() as disk:
            store, expected = small_store(disk.url)
            store.compact()
            tagged, count = [], itertools.count()

            def tag():
                try:
                    tagged.append(DeltaStore(disk.url).tag("keep", 2))
                except NotFoundError:
                    tagged.append(None)

            calls = {"tag": tag, "prune": lambda: DeltaStore(disk.url).prune(keep_last=1)}
            run_outer, (run_inner,) = calls.pop(outer), calls.values()

            def hook(operation, path):
                if next(count) == position:
                    disk.heal()
                    run_inner()

            disk.before = hook
            run_outer()
            disk.heal()
            if next(count) <= position:
                break
            if tagged[0]:
                assert contents(store, "keep") == expected[2]
            assert (2 in numbers(store)) == bool(tagged[0]) == ("keep" in store.tags())
            assert store.verify().ok
            outcomes.add(bool(tagged[0]))
    assert outcomes == {True, False}


def test_the_next_prune_finishes_one_that_was_killed_after_closing_its_versions(disk):
    store, _ = small_store(disk.url)
    disk.fail("create", "expired/", PermissionError())
    with pytest.raises(StorageError):
        store.prune(keep_last=1)
    disk.heal()
    with pytest.raises(NotFoundError, match="pruned"):
        store.tag("late", 2)
    assert store.prune().dropped == [1, 2]


@pytest.mark.parametrize("spoil", [lambda path: path.unlink(), lambda path: path.write_text("{}")])
def test_damaged_tags_stop_a_prune_and_no_read(url, caplog, spoil):
    store, expected = small_store(url)
    store.tag("a", 1)
    store.tag("b", 2)
    spoil(url / "tags/000000000002.json")
    with pytest.raises(DamagedStoreError, match="tags/000000000002"):
        store.prune(keep_last=1)
    assert [problem.path for problem in store.verify().problems] == ["tags/000000000002.json"]
    assert numbers(store) == [1, 2, 3] and "Tags and rollbacks are not shown" in caplog.text
    assert contents(store, 2) == expected[2]


@pytest.mark.parametrize(("mode", "kept"), [("min", [2, 6, 8]), ("max", [1, 6, 8])])
def test_the_best_are_kept_and_only_a_finite_number_counts(url, mode, kept):
    store = DeltaStore(url)
    for step, loss in enumerate([0.9, 0.2, math.nan, -math.inf, None, 0.5, None]):
        store.commit({"t": rows([step])}, step=step, extra={"loss": loss})
    store.commit({}, step=9)
    with pytest.raises(InvalidInputError, match="los'"):
        store.prune(keep_best=1, best_by="los")
    assert store.prune(keep_best=2, best_by="loss", best_mode=mode).kept == kept


def test_drop_takes_just_those_and_refuses_the_newest_and_the_tagged(url):
    store, expected = small_store(url)
    store.tag("keep", 1)
    for versions, cause in [((2, 3), "newest"), ((2, "keep"), "tagged"), ((1,), "tagged")]:
        with pytest.raises(InvalidInputError, match=cause):
            store.drop(*versions)
    assert store.drop(2, dry_run=True).dropped == [2] and numbers(store) == [1, 2, 3]
    assert store.drop(2).dropped == [2] and store.drop(2).dropped == []
    assert [contents(store, number) for number in numbers(store)] == [expected[1], expected[3]]


def test_the_commands(url, capsys):
    def run(command, *arguments):
        assert main([command, str(url), *arguments]) == 0
        return capsys.readouterr().out

    small_store(url)
    run("tag", "a\x1b[2Jb", "--step", "0")
    run("tag", "best", "--version", "2")
    assert "\x1b" not in run("tag") + run("log")
    assert json.loads(run("tag", "--json"))["best"]["tags"] == ["best"]
    assert json.loads(run("diff", "best", "--json"))["since"] == 2
    run("rollback", "--version", "best")
    lines = run("log").splitlines()
    assert "tag: best" in lines[2] and "abandoned" in lines[3] and "rolled back to 2" in lines[4]
    run("tag", "best", "--delete")
    assert json.loads(run("prune", "--drop", "2", "3", "--json"))["kept"] == [1, 4]
    assert main(["prune", str(url), "--drop", "1", "--keep-last", "1"]) == 2
    assert main(["tag", str(url), "--delete"]) == 2


@pytest.mark.parametrize("score", ["0.1", True, [0.1]])
def test_a_score_that_is_no_number_is_refused(url, score):
    store = DeltaStore(url)
    for step, loss in enumerate([score, 0.5, 0.7]):
        store.commit({}, step=step, extra={"loss": loss})
    with pytest.raises(InvalidInputError, match="needs a number, and version 1"):
        store.prune(keep_best=1, best_by="loss")
    assert len(store.versions()) == 3


def test_abandoned_versions_are_not_among_the_best(url):
    store = DeltaStore(url)
    for step, loss in enumerate([0.5, 0.4, 0.6, 0.1, 0.2]):
        store.commit({"t": rows([step])}, step=step, extra={"loss": loss})
    store.rollback(3)
    assert store.prune(keep_best=2, best_by="loss").kept == [1, 2, 6]


@pytest.mark.parametrize("stored", ["Caf\u00e9", "Cafe\u0301"])
@pytest.mark.parametrize("typed", ["Caf\u00e9", "Cafe\u0301"])
def test_an_accent_is_found_however_it_was_typed(url, stored, typed):
    store, _ = small_store(url)
    tag_version(store._open(), stored, store._open().record(1))  # As release 0.2 took it.
    assert store.rollback(typed).restored_from == 1
    store.tag(typed, 2)
    assert [version.number for version in store.tags().values()] == [2]
    store.untag(typed)
    assert store.tags() == {}
