"""Stores here are not compressed, so a search of their bytes finds whatever is left of a row."""

import contextlib
import itertools
import shutil

import numpy as np
import pytest
import torch
from torch import nn

from deltastore import (
    Checkpointer,
    ConflictError,
    DeltaStore,
    DeltaStoreError,
    Follower,
    InvalidInputError,
    NotFoundError,
    Publisher,
    UnsupportedError,
    load,
)
from tests.promises import plain_reader
from tests.support.faults import Disk
from tests.support.layers import flip, new_stores_in
from tests.support.plain import settle
from tests.support.stores import contents, files, holders, rows, small_store, without

GONE = [2, 4, 40]


def everything(store):
    return {version.number: contents(store, version.number) for version in store.versions()}


def secrets(history, table, ids):
    found = (each[table].get(key) for each in history.values() if table in each for key in ids)
    return [np.frombuffer(row["weight"], np.uint8) for row in found if row]


def assert_erased(store, objects, before, table, ids, *, keyed):
    assert holders(objects, *secrets(before, table, ids)) == []
    after = everything(store)
    assert after.keys() >= before.keys() and store.verify().ok
    for number, found in after.items():
        assert found == without(before[min(number, max(before))], table, ids, keyed=keyed)


def model_of(seed=0, rows=60):
    torch.manual_seed(seed)
    return nn.ModuleDict({"user": nn.Embedding(rows, 4), "item": nn.Embedding(9, 4)})


def fixed_store(url, saves=3, **options):
    model = model_of()
    with Checkpointer(model, url, codec="none", chunk_bytes=128, **options) as checkpointer:
        for step in range(saves):
            model.user.weight.data[[2, (5 + 7 * step) % 60, 40]] += 1
            checkpointer.save(step)
            settle(checkpointer)
    return DeltaStore(url, codec="none")


def store_of(kind, url):
    return fixed_store(url) if kind == "fixed" else small_store(url, codec="none")[0]


@pytest.fixture(params=["fixed", "keyed"])
def kind(request):
    return request.param


@pytest.mark.parametrize("first_format", [1, 2, 3])
def test_rows_leave_tagged_abandoned_and_compacted_versions(url, kind, first_format):
    with new_stores_in(first_format):
        store = store_of(kind, url)
    store.compact(version=2)
    if first_format < 3:
        with pytest.raises(UnsupportedError, match="upgrade"):
            store.erase({"user": GONE})
    store.upgrade()
    store.tag("old", 1)
    store.rollback(2)
    before, stored = everything(store), files(url)
    assert holders(url, *secrets(before, "user", GONE))
    planned = store.erase({"user": GONE}, dry_run=True)
    assert files(url) == stored
    assert store.erase({"user": GONE}) == planned and planned.rows == {"user": 3}
    assert_erased(store, url, before, "user", GONE, keyed=kind == "keyed")
    assert store.tags()["old"].number == 1
    for number in before:
        ids, columns = plain_reader.table(url, number, "user")
        found = store.read("user", version=number)
        assert (ids == found.ids).all() and (columns["weight"] == found.columns["weight"]).all()
    stored = files(url)
    assert store.erase({"user": GONE}).rows == {"user": 0} and files(url) == stored


def test_a_keyed_table_may_lose_all_of_its_rows_and_take_the_same_ids_again(url):
    store, before = small_store(url, codec="none")
    store.erase({"user": range(50)})
    assert_erased(store, url, before, "user", range(50), keyed=True)
    store.commit({"user": rows([2], 9)}, step=30)
    store.compact()
    assert store.read("user").ids.tolist() == [2] and store.changes(1)["user"].ids.tolist() == [2]


@pytest.mark.parametrize("codec", ["none", "zstd"])
def test_only_the_objects_with_those_ids_are_written_again(url, codec):
    with Checkpointer(model := model_of(rows=1000), url, codec=codec, chunk_bytes=128) as saver:
        saver.save(0)
        model.user.weight.data[900] += 1
        saver.save(1)
    store, stored = DeltaStore(url), files(url)
    before = everything(store)
    assert store.erase({"user": [500]}).layers == 1
    after = files(url)
    changed = [name.split("/", 2)[-1] for name in stored if after.get(name) != stored[name]]
    assert changed == ["head.json", "user/weight/c.3.0", "zarr.json"]
    assert_erased(store, url, before, "user", [500], keyed=False)
    assert not plain_reader.table(url, 2, "user")[1]["weight"][500].any()


def test_merged_layers_and_debris_lose_the_rows_too(url):
    store = fixed_store(url, saves=40)
    assert list(url.glob("merged/*.json"))
    (first,) = url.glob("layers/1-*")
    suffix = first.name.partition("-")[2]
    for debris in ("layers/41-", "layers/7-", "layers/7-full-", "merged/39-from2-"):
        shutil.copytree(first, url / f"{debris}{suffix}")
    shutil.copy(next(first.glob("*.zip")), first / ".tmp-0123456789abcdef-0-0.zip")
    before = everything(store)
    store.erase({"user": GONE})
    assert_erased(store, url, before, "user", GONE, keyed=False)
    assert list(url.glob("merged/*.json"))


def test_bad_ids_are_refused_before_anything_changes(url):
    store = fixed_store(url)
    stored = files(url)
    for chosen, options, error, text in [
        ({"item": [1], "user": [2, 60]}, {}, InvalidInputError, "no 60"),
        ({"user": [-1]}, {}, InvalidInputError, "no -1"),
        ({"user": [2]}, {"raw": True}, InvalidInputError, "no raw ids"),
        ({"item": [1], "users": [2]}, {}, NotFoundError, "users"),
    ]:
        with pytest.raises(error, match=text):
            store.erase(chosen, **options)
        with pytest.raises(error, match=text):
            store.revert(chosen, 1, **options)
    assert files(url) == stored


def dies_at(position, when):
    count = itertools.count()

    def hook(operation, path):
        if operation in ("put", "create", "remove") and next(count) >= position:
            raise PermissionError("killed")

    return {when: hook}


def large_and_small(url):
    """A table in objects of its own, and deltas in bundles."""
    with Checkpointer(model := model_of(rows=300), url, codec="none", chunk_bytes=128) as saver:
        for step in range(2):
            model.user.weight.data[[2, 7]] += 1
            saver.save(step)
    return DeltaStore(url)


@pytest.mark.parametrize("target", ["store", "mirror"])
def test_a_kill_at_any_write_loses_nothing_else_and_the_next_run_finishes(disk, kind, target):
    keyed = kind == "keyed"
    store = store_of(kind, disk.url) if keyed else large_and_small(disk.url)
    before = everything(store)
    with Disk() as other:
        victim = disk if target == "store" else other
        if victim is other:
            store.copy(other.url)
            store.erase({"user": GONE})
        saved = dict(victim.objects)

        def run():
            fresh = DeltaStore(disk.url)
            return fresh.erase({"user": GONE}) if victim is disk else fresh.copy(other.url)

        for position in itertools.count():
            victim.objects = dict(saved)
            vars(victim).update(dies_at(position, "before"))
            with contextlib.suppress(DeltaStoreError):
                run()
                if holders(victim.objects, *secrets(before, "user", GONE)) == []:
                    break
            victim.heal()
            found = DeltaStore(victim.url)
            assert found.verify().ok
            for number, tables in before.items():
                left = without(contents(found, number), "user", GONE, keyed=keyed)
                assert left == without(tables, "user", GONE, keyed=keyed)
            run()
            assert_erased(found, victim.objects, before, "user", GONE, keyed=keyed)
        assert position > 8


@pytest.mark.parametrize("task", ["read", "compact", "copy", "verify"])
def test_an_erasure_at_any_point_of_another_task(disk, kind, task):
    keyed = kind == "keyed"
    store = store_of(kind, disk.url) if keyed else large_and_small(disk.url)
    before, saved = everything(store), dict(disk.objects)
    for position in itertools.count():
        disk.objects, count, erased = dict(saved), itertools.count(), []

        def hook(operation, path, position=position, count=count, erased=erased):
            if next(count) == position:
                erased.append(DeltaStore(disk.url).erase({"user": GONE}))

        with Disk() as other:
            store, disk.before = DeltaStore(disk.url), hook
            if task == "read":
                left = without(contents(store, 2), "user", GONE, keyed=keyed)
                assert left == without(before[2], "user", GONE, keyed=keyed)
            elif task == "verify":
                assert store.verify().ok
            else:
                store.compact(version=2) if task == "compact" else store.copy(other.url)
            disk.heal()
            if not erased:
                break
            assert_erased(store, disk.objects, before, "user", GONE, keyed=keyed)
            if task == "copy":
                store.copy(other.url)
                mirror = DeltaStore(other.url)
                assert_erased(mirror, other.objects, before, "user", GONE, keyed=keyed)
    assert position > 5


def test_a_mirror_loses_the_rows_also_from_its_own_compaction(url, kind, tmp_path):
    store, mirror = store_of(kind, url), DeltaStore(tmp_path / "mirror")
    store.copy(mirror)
    mirror.compact(version=2)
    before = everything(store)
    store.erase({"user": GONE})
    store.copy(mirror)
    assert_erased(mirror, tmp_path / "mirror", before, "user", GONE, keyed=kind == "keyed")


@pytest.mark.parametrize("pattern", ["zarr.json", "*.zip", "user/weight/c.0.0"])
def test_a_repair_from_an_old_mirror_brings_no_row_back(url, tmp_path, pattern):
    store = large_and_small(url)
    before = everything(store)
    store.copy(tmp_path / "mirror")
    store.erase({"user": GONE})
    for path in url.glob(f"layers/[12]-*/{pattern}"):
        flip(path)
    with contextlib.suppress(DeltaStoreError):
        store.repair(source=tmp_path / "mirror")
    assert holders(url, *secrets(before, "user", GONE)) == []


def test_a_repair_from_a_current_mirror_mends_an_erased_layer(url, tmp_path):
    store = large_and_small(url)
    before = everything(store)
    store.erase({"user": GONE})
    store.copy(tmp_path / "mirror")
    for path in [*url.glob("layers/1-*/zarr.json"), *url.glob("layers/2-*/*.zip")]:
        flip(path)
    assert store.repair(source=tmp_path / "mirror").broken == []
    assert_erased(store, url, before, "user", GONE, keyed=False)


@pytest.mark.parametrize("pinned", [None, 1, "stable"])
def test_a_follower_gets_the_erasure_at_its_next_refresh(url, pinned):
    store = fixed_store(url)
    store.tag("stable", 2)
    with Follower(server := model_of(1), url, version=pinned) as follower:
        follower.refresh()
        assert server.user.weight[GONE].all()
        expected = server.user.weight.detach().clone()
        expected[GONE] = 0
        store.erase({"user": GONE})
        follower.refresh()
        assert server.user.weight.equal(expected) and follower.refresh() is None


def test_a_publisher_erases_from_its_quantized_stream(url):
    with Publisher(model := model_of(), url, precision="int8") as publisher:
        publisher.publish(1)
        publisher.erase({"user": [2]})
        publisher.publish(2, flush=True)
    for version in DeltaStore(url).versions():
        load(server := model_of(1), url, version=version.number)
        assert not server.user.weight[2].any() and not model.user.weight[2].any()
        assert server.user.weight[3].allclose(model.user.weight[3], atol=0.05)


def test_a_job_that_was_not_told_cannot_write_the_rows_again(url):
    with Checkpointer(model := model_of(), url, codec="none") as checkpointer:
        checkpointer.save(0).result()
        DeltaStore(url).erase({"user": [2]})
        with pytest.raises(ConflictError):
            checkpointer.save(1, full=True)
            checkpointer.wait()
    assert holders(url, model.user.weight[2].detach()) == []
