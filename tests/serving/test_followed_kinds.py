"""Following a tag, and keyed, pruned and feature-processed tables."""

import copy

import numpy as np
import pytest
import torch
import torchrec
from torch import nn
from torchrec.distributed.global_settings import set_propogate_device
from torchrec.inference.modules import quantize_inference_model, set_pruning_data, shard_quant_model
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

from deltastore import Checkpointer, DeltaStore, Follower, UnsupportedError
from tests.support.plain import Job, Net, train_and_save_at
from tests.support.states import assert_same
from tests.support.stores import rows, small_store


def test_it_waits_for_its_tag_and_follows_it_both_ways(url, caplog):
    job, server, store = Job(), Net(), DeltaStore(url)
    with job.attach(url) as checkpointer:
        states = train_and_save_at(job, checkpointer, range(4))
    follower = Follower(server, url, version="production")
    assert follower.refresh() is None and "Waiting for the tag 'production'" in caplog.text
    for number in (2, 4, 1, 3):
        store.tag("production", number)
        assert follower.refresh().number == number
        assert_same(dict(server.state_dict()), states[number - 1][0])
        assert follower.refresh() is None
    store.untag("production")
    assert follower.refresh() is None and follower.version.number == 3


def test_a_fixed_table_follows_a_keyed_one_and_absent_ids_are_zeros(url):
    (store, _), server = small_store(url), nn.ModuleDict({"user": nn.Embedding(50, 4)})
    store.commit({"user": rows([], deleted=[0, 40])}, step=30)
    follower = Follower(server, url)
    for number in (1, 2, 4, 3):
        follower.pin(number)
        follower.refresh()
        stored, expected = store.read("user", version=number), np.zeros((50, 4), np.float32)
        expected[stored.ids] = stored.columns["weight"]
        assert_same(server["user"].weight.detach(), torch.from_numpy(expected))


def collection(rows, weighted=False):
    config = torchrec.EmbeddingBagConfig(rows, 16, name="t", feature_names=["f"])
    return torchrec.EmbeddingBagCollection([config], weighted)


def lookup(model, ids, bag=1):
    ids = torch.tensor(ids)
    features = torchrec.KeyedJaggedTensor(["f"], ids, lengths=torch.full((len(ids) // bag,), bag))
    with torch.no_grad():
        return model.sparse(features).values()


def assert_follows(url, trainer, server, expected, ids, bag=1):
    follower = Follower(server, url)
    with Checkpointer(trainer, url) as checkpointer:
        for step in range(3):
            for parameter in trainer.parameters():
                parameter.data[step::2] += torch.rand_like(parameter[step::2])
            checkpointer.save(step).result()
            follower.refresh()
            assert_same(lookup(server, ids, bag), lookup(expected(), ids, bag))


def quantize(model):
    """TorchRec needs two levels above a module with feature processors."""
    return quantize_inference_model(nn.Sequential(copy.deepcopy(model)).eval())[0]


@pytest.mark.parametrize("sharded", [False, True])
def test_feature_processors_follow_with_their_tables(url, sharded, monkeypatch):
    # TorchRec's copying names this class, which a CPU build of torch lacks.
    stand_in = type("ProcessGroupNCCL", (), {})
    monkeypatch.setattr(torch._C._distributed_c10d, "ProcessGroupNCCL", stand_in, raising=False)

    def make():
        processors = PositionWeightedModuleCollection({"f": 3})
        sparse = FeatureProcessedEmbeddingBagCollection(collection(30, True), processors)
        return nn.ModuleDict({"sparse": sparse})

    trainer, server = make(), quantize(make())
    assert "FeatureProcessed" in type(server.sparse).__name__
    if sharded:
        set_propogate_device(True)
        server = shard_quant_model(server, 2, "cpu", "cpu")[0]
    assert_follows(url, trainer, server, lambda: quantize(trainer), list(range(30)), bag=3)
    for each in getattr(server.sparse, "feature_processors_per_rank", ()):
        assert_same(each.state_dict(), trainer.sparse._feature_processors.state_dict())


def test_a_table_that_was_trained_pruned_keeps_its_configs_larger_size(url):
    trainer, unpruned = (nn.ModuleDict({"sparse": collection(n)}) for n in (20, 100))
    server = quantize(set_pruning_data(unpruned, {"t": 20}))
    assert_follows(url, trainer, server, lambda: quantize(trainer), list(range(20)))


@pytest.mark.parametrize("as_array", [True, False])
def test_a_table_that_was_pruned_for_serving_gets_the_rows_that_it_kept(url, as_array):
    trainer, small = (nn.ModuleDict({"sparse": collection(n)}) for n in (100, 20))
    kept, row_of = list(range(3, 100, 5)), torch.full((100,), -1, dtype=torch.int32)
    row_of[kept] = torch.arange(19, -1, -1, dtype=torch.int32)
    server = quantize(small)
    server.sparse._emb_modules[0].set_index_remappings([row_of], 0.5, as_array)
    if as_array:
        assert_follows(url, trainer, server, lambda: quantize(trainer), kept)
    else:
        with pytest.raises(UnsupportedError, match="use_array_for_index_remapping"):
            Follower(server, url)
