from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from deltastore import DeltaStore, InvalidInputError, MismatchError, NoStoreError, Rows, load
from tests.support import recommender, zch
from tests.support.plain import ROWS, Job, Net, trained_and_saved
from tests.support.processes import on_ranks
from tests.support.states import assemble, assert_same, whole


def save(make, url):
    return assemble(trained_and_saved(make, url).model.state_dict())


def test_it_reads_no_optimizer_column_and_leaves_the_generators_alone(disk, no_gaps):
    expected, model = save(Job, disk.url), Net()
    disk.log.clear()
    before = torch.get_rng_state()
    assert load(model, disk.url).step == 2
    assert_same([dict(model.state_dict()), torch.get_rng_state()], [expected, before])
    assert not any("momentum" in path for path in disk.fetched())


def warm_start(make, url):
    job = make(seed=7)
    load(job.model, url)
    assert not any(value.any() for key, value in job.state().items() if "momentum" in key)
    return assemble(job.model.state_dict())


def test_any_sharding_starts_from_any_other(url):
    expected = on_ranks(2, save, partial(recommender.Job, "column+row+data"), url)[0]
    assert_same(
        on_ranks(3, warm_start, partial(recommender.Job, "row+column3+table", "adagrad"), url)[0],
        expected,
    )


@pytest.mark.parametrize("kind", [zch.mpzch, zch.mch])
def test_identities_come_with_their_rows(url, one_rank, kind):
    expected = save(partial(zch.Job, kind), url)
    assert_same(warm_start(partial(zch.Job, kind, False), url), expected)


def test_rows_never_load_without_their_identities(url, one_rank):
    save(partial(zch.Job, zch.mpzch), url)
    job = zch.Job(zch.mpzch, sharded=False, seed=7)
    job.collisions._hash_zch_identities.data = job.collisions._hash_zch_identities.int()
    with pytest.raises(MismatchError, match=r"int32\[1\] identities in the model, but int64"):
        load(job.model, url)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_a_grown_table_of_another_dtype_keeps_its_new_rows(url, dtype):
    saved, model = save(Job, url), Net(rows=ROWS + 50).to(dtype)
    new_rows = model.items.weight[ROWS:].detach().clone()
    load(model, url)
    assert_same(model.items.weight.detach(), torch.cat([saved["items.weight"].to(dtype), new_rows]))
    assert_same(model.head[0].weight.detach(), saved["head.0.weight"].to(dtype))


def test_chosen_and_renamed_parts_load_and_nothing_else(url):
    saved, model = save(Job, url), Net()
    before = whole(dict(model.state_dict()))
    load(model, url, tables=["bags"])
    assert_same(dict(model.state_dict()), before | {"bags.weight": saved["bags.weight"]})
    tower = nn.ModuleDict({"ids": Net().items, "mlp": Net().head})
    load(tower, url, tables=["items"], rename={"items": "ids", "head": "mlp"})
    assert_same(
        [tower.ids.weight.detach(), tower.mlp[3].bias.detach()],
        [saved["items.weight"], saved["head.3.bias"]],
    )
    outer = nn.ModuleDict({"net": Net()})
    load(outer, url, rename={"": "net"}, step=2)
    assert_same(dict(outer.net.state_dict()), saved)


def test_what_does_not_match_is_refused_or_reported_exactly(url, caplog):
    saved, model = save(Job, url), Net(rows=ROWS - 1)
    model.head[3], model.new = nn.Linear(4, 2, bias=False), nn.Embedding(2, 2)
    before = whole(dict(model.state_dict()))
    with pytest.raises(MismatchError, match=r"'items' is 499 x 8 in the model, but has 500 rows"):
        load(model, url)
    assert_same(dict(model.state_dict()), before)
    skipped = load(model, url, strict=False).skipped
    assert set(skipped) == {"items", "new", "head.3.weight", "head.3.bias"}
    assert (
        skipped["head.3.weight"] == "is float32[2, 4] in the model, but float32[1, 4] in the store"
    )
    assert len(caplog.messages) == 4
    kept = ("items.weight", "new.weight", "head.3.weight")
    assert_same(dict(model.state_dict()), {k: (before if k in kept else saved)[k] for k in before})


def test_committed_rows_load_into_their_places(url):
    DeltaStore(url).commit({"t": Rows([1, 3], {"weight": np.ones((2, 2))})}, step=0)
    model = nn.ModuleDict({"t": nn.Embedding.from_pretrained(torch.zeros(4, 2))})
    load(model, url)
    assert model.t.weight[:, 0].tolist() == [0, 1, 0, 1]
    with pytest.raises(MismatchError, match="outside the model's table"):
        load(nn.ModuleDict({"t": nn.Embedding(3, 2)}), url)


def test_bad_arguments_are_named(url):
    with pytest.raises(NoStoreError):
        load(Net(), url)
    save(Job, url)
    with pytest.raises(InvalidInputError, match="list of names"):
        load(Net(), url, tables="items")
    with pytest.raises(InvalidInputError, match="same name"):
        load(Net(), url, rename={"items": "x", "bags": "x"})
    with pytest.raises(MismatchError, match="'heads' is in rename="):
        load(Net(), url, rename={"heads": "mlp"})
    with pytest.raises(MismatchError, match="'item' is no table"):
        load(Net(), url, tables=["item"])
