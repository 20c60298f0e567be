import pytest
from msgspec.structs import replace

from deltastore import DamagedStoreError, DeltaStore
from deltastore.store.format.records import Head, with_checksum
from deltastore.store.write.draft import PartPlan
from tests.support.layers import new_stores_in
from tests.support.stores import contents, rows, small_store


def flipped(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


DAMAGE = {
    "deleted": lambda data: None,
    "emptied": lambda data: b"",
    "truncated": lambda data: data[:-2],
    "extended": lambda data: data + b"\0",
    "altered": flipped,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("pruned", [False, True])
def test_damage_to_any_object_gives_the_right_data_or_names_it(disk, damage, pruned, each_format):
    # In format 2, that puts the first rows of `user` in objects of several chunks.
    store, expected = small_store(disk.url, chunk_bytes=128 if each_format == 1 else 16)
    store.compact(version=2)
    if pruned:
        store.prune(keep_last=2)
        del expected[1]
    sound = dict(disk.objects)
    for key, data in sound.items():
        path = key.removeprefix("store/")
        disk.objects = {
            k: v for k, v in {**sound, key: DAMAGE[damage](data)}.items() if v is not None
        }
        readable = []
        for number in (*expected, None):
            try:
                assert contents(DeltaStore(disk.url), number) == expected[number or 3]
                readable += [number] if number else []
            except DamagedStoreError as error:
                assert path in str(error)
        if path == "deltastore.json":
            assert not readable
            continue
        report = DeltaStore(disk.url).verify()
        assert report.restorable == readable or path.startswith("expired/"), path
        # Losing a compaction's marker loses nothing while the chain behind it is there, and
        # what a prune records is kept twice.
        harmless = damage == "deleted" and path.startswith("expired/" if pruned else "full/")
        if damage != "altered":
            assert DeltaStore(disk.url).verify(quick=True).problems[:1] or harmless, path
        named = [problem.path for problem in report.problems]
        assert named[:1] == ([] if harmless else [path])
        assert len(named) <= 1 or path.startswith("expired/")


def test_every_byte_of_a_layer_is_covered(disk):
    store = DeltaStore(disk.url, chunk_bytes=16)
    store.commit({"small": rows([1]), "large": rows(range(0, 20, 2))}, step=0)
    sound = dict(disk.objects)
    assert any(key.endswith(".zip") for key in sound)
    for key in [key for key in sound if key.endswith((".zip", "weight/c.0.0"))]:
        for at in range(0, len(sound[key]), 13):
            data = bytearray(sound[key])
            data[at] ^= 1
            disk.objects = sound | {key: bytes(data)}
            assert [f"store/{problem.path}" for problem in store.verify().problems] == [key]


@pytest.mark.parametrize(
    ("format", "first", "second"),
    [
        (1, "layers/1-*/user/weight/c.0.0", "layers/1-*/user/weight/c.1.0"),
        (2, "layers/2-*/0-0.zip", "layers/3-*/0-0.zip"),
        (2, "layers/2-*/zarr.json", "layers/3-*/zarr.json"),
        (2, "versions/*2.json", "versions/*3.json"),
    ],
)
def test_swapped_objects_are_named(url, format, first, second):
    with new_stores_in(format):
        store, _ = small_store(url)
    first, second = next(url.glob(first)), next(url.glob(second))
    data = first.read_bytes(), second.read_bytes()
    first.write_bytes(data[1])
    second.write_bytes(data[0])
    names = {str(path.relative_to(url)) for path in (first, second)}
    with pytest.raises(DamagedStoreError) as caught:
        contents(store)
    assert caught.value.path in names
    assert {problem.path for problem in store.verify().problems} == names


def test_a_lost_newest_record_does_not_pass_for_a_crash(url):
    small_store(url)
    (url / "versions/000000000003.json").unlink()
    for call in (DeltaStore.versions, lambda store: store.commit({"t": rows([1])}, step=0)):
        with pytest.raises(DamagedStoreError, match=r"versions/000000000003\.json"):
            call(DeltaStore(url))
    assert DeltaStore(url).verify().newest_restorable == 2


def test_a_head_far_past_the_records_is_damage(url):
    store, _ = small_store(url)
    (url / "head.json").write_bytes(with_checksum(Head(store._open().identity.id, 10**11)))
    report = store.verify()
    assert [problem.path for problem in report.problems] == ["head.json"]
    assert report.restorable == [1, 2, 3]
    assert list(store.repair().rebuilt) == ["head.json"] and len(store.versions()) == 3


def test_it_finds_a_false_chunk_size_under_right_checksums(url, each_format, monkeypatch):
    written = PartPlan.written
    monkeypatch.setattr(PartPlan, "written", lambda plan: replace(written(plan), chunk_rows=9))
    store = DeltaStore(url)
    store.commit({"t": rows([1, 5])}, step=0)
    with pytest.raises(DamagedStoreError):
        store.read("t")
    assert store.verify().broken == [1]
