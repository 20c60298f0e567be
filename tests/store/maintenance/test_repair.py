import shutil
from pathlib import Path

import pytest
from torch import nn

from deltastore import (
    Checkpointer,
    ConflictError,
    DamagedStoreError,
    DeltaStore,
    DeltaStoreError,
    Repaired,
    load,
)
from deltastore.store.maintenance.merging import merge_layers
from tests.support.layers import flip, new_stores_in
from tests.support.plain import Job, restored, train_and_save_at
from tests.support.states import assert_same
from tests.support.stores import contents, files, rows, small_store


def varied_store(url):
    """It has every kind of object."""
    store, expected = DeltaStore(url), {}
    for step in range(1, 13):
        expected[step] = contents(
            store, store.commit({"t": rows([0, step], step)}, step=step).number
        )
        if step == 3:
            store.compact()
            store.tag("old")
            store.prune(keep_last=1)
    history = store._open()
    merge_layers(history, history.newest(), history.chain(history.newest()), 5)
    store.compact(version=5)
    return expected


@pytest.mark.parametrize(
    ("damage", "has_mirror"),
    [
        (flip, False),
        (Path.unlink, True),
        pytest.param(flip, True, marks=pytest.mark.long),
        pytest.param(Path.unlink, False, marks=pytest.mark.long),
    ],
)
def test_any_one_object(tmp_path, damage, has_mirror):
    clean, url = tmp_path / "clean", tmp_path / "store"
    expected = varied_store(clean)
    source = shutil.copytree(clean, tmp_path / "mirror") if has_mirror else None
    for path in files(clean):
        shutil.rmtree(url, ignore_errors=True)
        damage(shutil.copytree(clean, url) / path)
        store, before = DeltaStore(url), files(url)
        try:
            planned = store.repair(source=source, dry_run=True)
        except DamagedStoreError:  # All versions rest on it, or nothing tells the store's kind.
            assert not has_mirror and path.startswith(("layers/3-full", "deltastore")), path
            continue
        assert files(url) == before
        assert store.repair(source=source) == planned, path
        assert contents(store) == expected[planned.rolled_back_to or 12], path
        if has_mirror:
            assert not planned.broken and planned.rolled_back_to is None, path
        else:
            assert {*store.verify().broken} <= {*planned.broken}, path
            for name in store.tags():
                store.untag(name)
            store.drop(*planned.broken)
        assert store.verify().ok, path
        shutil.rmtree(tmp_path / "copy", ignore_errors=True)
        store.copy(tmp_path / "copy")
        for version in store.versions():
            assert contents(store, version.number) == expected[version.step], path
        assert DeltaStore(tmp_path / "copy").verify().ok, path
        assert len(list(store.history("t", [0]))) and store.erase({"t": [0]}).rows, path
        store.commit({}, step=99)
        store.prune(keep_last=1)


def test_a_sound_store_is_left_as_it_is(url):
    store, _ = small_store(url)
    before = files(url)
    assert store.repair() == Repaired([], {}, None, []) and files(url) == before


@pytest.mark.parametrize("format", [1, 2, 3])
@pytest.mark.parametrize("pattern", ["layers/3-*/zarr.json", "versions/*4.json"])
def test_a_job_resumes_from_the_newest_version_that_restores(url, pattern, format):
    job = Job()
    with new_stores_in(format), job.attach(url, maintain=False) as checkpointer:
        states = train_and_save_at(job, checkpointer, range(4))
    flip(*url.glob(pattern))
    with pytest.raises(DamagedStoreError, match=f"`deltastore repair {url}`"):
        restored(Job, url)
    number = DeltaStore(url).repair().rolled_back_to
    assert number == (2 if "layers" in pattern else 3)
    assert_same(restored(Job, url), states[number - 1])


def test_a_pruned_version_whose_layers_are_left_is_the_last_resort(url):
    store, expected = small_store(url)
    store.prune(keep_last=1)
    flip(*url.glob("layers/2-*/zarr.json"))
    assert store.repair().rolled_back_to == 1
    assert contents(store) == expected[1]


def test_a_damaged_copy_is_not_taken(url):
    store, _ = small_store(url)
    store.copy(mirror := url.with_name("mirror"))
    flip(*url.glob("layers/3-*/*.zip"), "user/weight/c.0.0")
    flip(*mirror.glob("layers/3-*/*.zip"), "item/weight/c.0.0")
    before = files(url / "layers")
    assert store.repair(source=mirror) == Repaired([], {}, 2, [3])
    assert files(url / "layers").items() >= before.items()


def test_only_a_true_mirror_is_taken(url):
    store, _ = small_store(url)
    store.copy(mirror := url.with_name("mirror"))
    for each in (store, DeltaStore(mirror)):
        each.commit({"user": rows([1])}, step=30)
    for source in (mirror, small_store(url.with_name("other"))[0]):
        with pytest.raises(ConflictError, match="is no mirror"):
            store.repair(source=source)


def test_later_versions_do_without_a_compaction_that_their_job_resumed_from(url):
    model = nn.ModuleDict({"table": nn.Embedding(50, 4), "frozen": nn.Linear(100, 100)})
    for steps in (range(3), range(3, 5)):
        with Checkpointer(model, url, maintain=False) as checkpointer:
            checkpointer.restore()
            for step in steps:
                model.frozen.weight.data[step] += 1
                assert checkpointer.save(step).result().bytes < 20_000 or not step
        DeltaStore(url).compact(version=3)
    flip(*url.glob("layers/3-full-*/zarr.json"))
    assert DeltaStore(url).repair().broken == [] and not list(url.glob("full/*"))
    expected = model.frozen.weight.clone()
    model.frozen.weight.data.zero_()
    load(model, url)
    assert_same(model.frozen.weight.data, expected.data)


def test_a_compacted_layer_stays_if_its_sources_are_worse(url):
    store, expected = small_store(url)
    store.compact()
    flip(*url.glob("layers/2-*/zarr.json"))
    flip(*url.glob("layers/3-full-*/*.zip"), "zarr.json")
    assert store.repair() == Repaired([], {}, 3, [2, 3])
    assert contents(store, 3) == contents(store) == expected[3]
    store.drop(2, 3)
    assert store.verify().ok


@pytest.mark.parametrize("number", [1, 2, 3])
def test_damage_that_no_restore_reads_does_not_stop_copies_for_good(url, number):
    store, expected = small_store(url)
    flip(*url.glob(f"layers/{number}-*/*.zip"), "zarr.json")
    assert store.verify().restorable == [1, 2, 3] and not store.verify().ok
    assert store.repair(dry_run=True) == (done := store.repair())
    assert (done.rolled_back_to, done.broken) == (None, [])
    store.copy(mirror := url.with_name("mirror"))
    for each in (store, DeltaStore(mirror)):
        assert each.verify().ok and {n: contents(each, n) for n in expected} == expected
        assert each.changes(1, 2)["user"].ids.tolist() == [2, 5, 40]


def test_what_a_prune_takes_meanwhile_is_no_damage(url):
    store, _ = small_store(url)
    store.tag("old", 1)

    def compact_and_prune(done, total):
        if not (url / "full").exists():
            DeltaStore(url).compact()
            DeltaStore(url).prune(keep_last=1)

    assert store.repair(progress=compact_and_prune) == Repaired([], {}, None, [])


def test_a_lost_version_loses_its_tags_so_that_copies_go_on(url):
    store, _ = small_store(url)
    store.tag("best", 2)
    flip(url / "versions/000000000002.json")
    assert "its tag 'best'" in store.repair().rebuilt["versions/000000000002.json"]
    assert store.copy(url.with_name("mirror")).number == 3


def test_a_store_whose_identity_and_head_are_both_damaged(url):
    store, expected = small_store(url)
    for name in ("deltastore.json", "head.json"):
        flip(url / name)
    assert DeltaStore(url).repair().rebuilt.keys() == {"deltastore.json", "head.json"}
    assert contents(store) == expected[3]


@pytest.mark.parametrize("second", ["layers/8-*/*.zip", "merged/*/*.zip"])
def test_a_version_that_only_a_merged_layer_saves_is_kept(url, second):
    expected, store = varied_store(url), DeltaStore(url)
    flip(*url.glob("layers/10-*/zarr.json"))
    flip(*url.glob(second), "zarr.json")
    done = store.repair()
    store.drop(*done.broken)
    assert done.rolled_back_to is None and store.verify().ok and contents(store) == expected[12]


def test_a_damaged_old_change_of_the_tags_stops_no_copy(url):
    store, _ = small_store(url)
    store.tag("best", 1)
    store.copy(mirror := url.with_name("mirror"))
    store.tag("best", 2)
    flip(url / "tags/000000000001.json")
    store.copy(mirror)
    assert DeltaStore(mirror).tags()["best"].number == 2


def mirrored(url, saves=2):
    store = DeltaStore(url / "store")
    for step in range(1, saves + 1):
        store.commit({"t": rows([step, 17 * step], step)}, step=step)
    return store, DeltaStore(url / "mirror")


def test_a_lost_count_of_erasures_is_damage_and_brings_no_row_back(url):
    store, mirror = mirrored(url)
    store.copy(mirror)
    store.erase({"t": [34]})
    (url / "store/erasures.json").unlink()
    assert [problem.path for problem in store.verify().problems] == ["erasures.json"]
    with pytest.raises(DamagedStoreError, match=r"erasures\.json"):
        store.copy(mirror)
    twin = DeltaStore(shutil.copytree(url / "store", url / "twin"))
    next((url / "twin").glob("layers/2-*/zarr.json")).unlink()
    assert twin.repair(source=mirror).copied == [] and 34 not in twin.read("t").ids
    store.repair()
    store.copy(mirror)
    assert mirror.read("t").ids.tolist() == [1, 2, 17]


def test_a_marker_is_not_taken_from_a_mirror_that_lacks_an_erasure(url):
    store, mirror = mirrored(url)
    store.copy(mirror)
    mirror.compact()
    store.compact()
    store.prune(keep_last=1)
    store.erase({"t": [17]})
    flip(url / "store/full/000000000002.json")
    assert not store.repair(source=mirror).broken
    assert store.read("t").ids.tolist() == [1, 2, 34]


def test_a_repaired_mirror_gets_an_erasure(url):
    store, mirror = mirrored(url)
    store.compact()
    store.copy(mirror)
    flip(url / "mirror" / store._open().record(2).layer.path / "zarr.json")
    mirror.repair()
    store.erase({"t": [34]})
    store.copy(mirror)
    assert mirror.verify().ok and mirror.read("t", version=2).ids.tolist() == [1, 2, 17]


def test_a_stand_in_for_a_mirrors_newest_record_stops_no_copy_and_no_erasure(url):
    store, mirror = mirrored(url)
    store.copy(mirror)
    store.commit({"t": rows([3], 3)}, step=3)
    flip(url / "store/versions/000000000002.json")
    store.repair()
    store.copy(mirror)
    assert contents(mirror) == contents(store)
    store.erase({"t": [34]})
    store.copy(mirror)
    assert mirror.verify().ok and mirror.read("t").ids.tolist() == [1, 2, 3, 17]


@pytest.mark.parametrize("copy", ["refused", "cut off"])
def test_a_mirror_keeps_no_part_of_a_layer_that_a_repair_has_deleted(url, disk, copy):
    expected, store, mirror = varied_store(url), DeltaStore(url), DeltaStore(disk.url)
    if copy == "refused":
        flip(*url.glob("layers/10-*/0-0.zip"))
    else:
        disk.fail("put", str(next(url.glob("layers/10-*/0-0.zip")).relative_to(url)))
    with pytest.raises(DeltaStoreError):
        store.copy(mirror)
    disk.heal()
    assert [path for path in disk.objects if "layers/10-" in path]
    if copy == "cut off":
        flip(*url.glob("layers/10-*/0-0.zip"))
    store.repair()
    store.copy(mirror)
    assert mirror.verify().ok and contents(mirror) == expected[12]


def test_an_identity_with_a_flipped_bit_in_both_its_fields_and_its_checksum(url):
    store, expected = small_store(url)
    data = bytearray(sound := (url / "deltastore.json").read_bytes())
    data[30] ^= 1
    data[-10] ^= 1
    (url / "deltastore.json").write_bytes(data)
    DeltaStore(url).repair()
    assert (url / "deltastore.json").read_bytes() == sound and contents(store) == expected[3]
