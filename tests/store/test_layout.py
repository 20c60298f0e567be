"""What format 2 is for: few objects, few requests, and no dense state written twice."""

import zipfile

import numpy as np
import pytest
import torch
from torch import nn

from deltastore import Checkpointer, DamagedStoreError, DeltaStore, Follower, Rows, load
from deltastore.storage.folder import Folder
from deltastore.storage.places import stamp_of
from deltastore.store.write.bundle import Bundle
from deltastore.store.write.output import Output
from tests.promises import plain_reader
from tests.support.layers import spoil
from tests.support.processes import on_ranks
from tests.support.recommender import Job
from tests.support.states import assert_same
from tests.support.stores import rows


def tables(seed=0):
    torch.manual_seed(seed)
    return nn.ModuleList(nn.Embedding(1000, 8, sparse=True) for _ in range(26))


def test_a_delta_is_three_objects_and_a_chain_of_them_takes_few_requests(disk):
    model = tables()
    optimizer = torch.optim.Adagrad(model.parameters())
    with Checkpointer(model, disk.url, optimizer=optimizer, maintain=False) as checkpointer:
        for step in range(11):
            optimizer.zero_grad()
            sum(table(torch.randint(1000, (50,))).sum() for table in model).backward()
            optimizer.step()
            before = len(disk.objects)
            checkpointer.save(step).result()
    assert len(disk.objects) - before == 3
    fresh = tables(1)
    with Checkpointer(fresh, disk.url, optimizer=torch.optim.Adagrad(fresh.parameters())) as other:
        disk.log.clear()
        other.restore()
    assert len(disk.log) <= 60
    assert_same(fresh.state_dict(), model.state_dict())


def test_a_large_array_has_sixteen_chunks_in_each_object(url):
    values = np.ones((128 * 16, 64), np.float32)
    DeltaStore(url, chunk_bytes=4096).commit({"t": Rows(range(2048), {"weight": values})}, step=0)
    assert len(list(url.glob("layers/*/t/weight/c.*"))) == 8


def test_bundles_stay_within_the_size_of_an_object(url):
    store = DeltaStore(url, chunk_bytes=1024, codec="none")
    store.commit({str(n): rows(range(200), n) for n in range(10)}, step=0)  # 5,600 bytes each.
    assert len(list(url.glob("layers/*/*.zip"))) == 5
    assert store.verify().ok


def backbone(seed=0):
    torch.manual_seed(seed)
    return nn.ModuleDict(
        {"table": nn.Embedding(9, 2), "a": nn.Linear(99, 99), "b": nn.Linear(99, 99)}
    )


def save_with_changes(url, changes):
    """Before each save, it changes the layers that `changes` names."""
    model, states = backbone(), {}
    with Checkpointer(model, url) as checkpointer:
        for step, names in enumerate(changes):
            for name in names:
                model[name].weight.data += 1
            number = checkpointer.save(step).result().number
            states[number] = {key: value.clone() for key, value in model.state_dict().items()}
    return states


def assert_loads(url, states, numbers):
    for number in numbers:
        load(fresh := backbone(1), url, version=number)
        assert_same(dict(fresh.state_dict()), states[number])
        found = plain_reader.dense_tensor(url, number, "model/a.weight")
        assert np.array_equal(found, states[number]["a.weight"])


@pytest.mark.parametrize("ranks", [1, 2])
def test_dense_entries_that_did_not_change_are_not_written_again(url, ranks):
    states = on_ranks(ranks, save_with_changes, url, ["", "", "a", "b", "", ""])[0]
    store, layer = DeltaStore(url), 99 * 99 * 4
    sizes = [version.bytes for version in store.versions()]
    assert [round((size - sizes[1]) / layer) for size in sizes] == [2, 0, 1, 1, 0, 0]
    assert_loads(url, states, range(1, 7))
    store.compact(version=4)
    store.prune(keep_last=2)
    assert not list(url.glob("layers/[123]-*"))
    assert_loads(url, states, [5, 6])
    assert store.verify().restorable == [5, 6]


@pytest.mark.parametrize("compact", [None, 3, 4])
def test_a_follower_finds_dense_entries_that_are_older_than_its_deltas(url, compact):
    states = save_with_changes(url, ["", "a", "", "b", ""])
    follower = Follower(model := backbone(1), url, version=3)
    follower.refresh()
    if compact:
        DeltaStore(url).compact(version=compact)
        DeltaStore(url).prune(keep_last=2)
    model["a"].weight.data.zero_()
    follower.pin()
    follower.refresh()
    assert_same(dict(model.state_dict()), states[5])


def test_damage_to_dense_state_breaks_the_versions_that_inherit_it(url):
    states = save_with_changes(url, ["", "a", "", "a", ""])
    spoil(url, "layers/2-*/@dense/0/c.0")
    assert DeltaStore(url).verify().broken == [2, 3]
    with pytest.raises(DamagedStoreError, match="layers/2-"):
        load(backbone(), url, version=3)
    assert_loads(url, states, [1, 4, 5])


def save_a_shard_each(url):
    job = Job("row")
    with job.attach(url) as checkpointer:
        for step in range(2):
            job.train(step)
            checkpointer.save(step)


def test_a_reader_fetches_only_the_indexes_of_its_rows_and_names_a_damaged_one(url):
    on_ranks(3, save_a_shard_each, url)
    store, table = DeltaStore(url), "sparse.embedding_bags.a"
    first = store.read(table, [0]).columns["weight"]
    for pattern in ("layers/1-*/2.json", "layers/2-*/2.json"):
        spoil(url, pattern)
    assert np.array_equal(store.read(table, [0]).columns["weight"], first)
    with pytest.raises(DamagedStoreError, match=r"2\.json"):
        store.read(table)
    assert [problem.path[-6:] for problem in store.verify().problems] == ["2.json"] * 2


@pytest.mark.parametrize("members", [3, 70_000])
def test_a_bundle_is_a_sound_zip_of_any_number_of_members(tmp_path, members):
    bundle = Bundle("layer", "0-0", output := Output(Folder(tmp_path)))
    pieces = [[b"a" * (3 << 20), b"b"], *([str(at).encode()] for at in range(members))]
    offsets = [bundle.add(f"layer/{at}", *each) for at, each in enumerate(pieces)]
    stamp = bundle.finish({})
    output.finish()
    data = (tmp_path / "layer/0-0.zip").read_bytes()
    with zipfile.ZipFile(tmp_path / "layer/0-0.zip") as archive:
        assert archive.testzip() is None and len(archive.namelist()) == members + 2
        assert archive.read("0") == b"".join(pieces[0])
    assert stamp == stamp_of(data) and data[offsets[-1] :].startswith(pieces[-1][0])
