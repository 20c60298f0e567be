import copy
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    CounterBasedRegularizationDefinition,
    CounterWeightDecayMode,
    WeightDecayMode,
)
from torch import nn
from torchrec import KeyedJaggedTensor
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

from deltastore import Checkpointer, DeltaStore, UnsupportedError
from tests.support.plain import assert_resumes_exactly, restored
from tests.support.recommender import DIM, Job, Recommender, collection, features_at
from tests.support.ssd_native import plain_tbe
from tests.support.states import assert_same

pytestmark = pytest.mark.usefixtures("one_rank")
each_tracking = pytest.mark.parametrize("track", ["auto", "marks"])

COUNTER_DECAY = {
    "optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    "learning_rate": 0.1,
    "weight_decay": 0.1,
    "weight_decay_mode": WeightDecayMode.COUNTER,
    "counter_based_regularization": CounterBasedRegularizationDefinition(
        counter_weight_decay_mode=CounterWeightDecayMode.DECOUPLE, counter_halflife=3
    ),
}


def touched(*steps, **options):
    batches = [features_at(step, **options) for step in steps]
    return sum(
        len(torch.cat([batch[key].values() for batch in batches for key in keys]).unique())
        for keys in (["f0", "f1"], ["f1"], ["f2"])
    )


def kernel_of(job):
    return job.model.module.sparse._lookups[0]._emb_modules[0].emb_module


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"optimizer": "adagrad"},
        {"optimizer": "sgd"},
        {"pooled": False},
        {"pooled": False, "optimizer": "adagrad", "plan": "row"},
        {"weighted": True},
        {"sizes": [3, 1, 2]},
        {
            "dtype": "FP16",
            "fused": {"optimizer": EmbOptimType.EXACT_ADAGRAD, "stochastic_rounding": False},
        },
        {"fused": COUNTER_DECAY},
        {"plan": "table+dense+data"},
        {"plan": None},
        {"plan": None, "pooled": False, "optimizer": "adagrad"},
    ],
    ids=lambda options: str(options)[:60],
)
@each_tracking
def test_versions_are_exact_and_hold_only_touched_rows(url, options, track):
    versions = assert_resumes_exactly(partial(Job, **options), url, track=track)
    batch = {key: options[key] for key in ("sizes", "weighted") if key in options}
    expected = touched(4, 5, **batch)
    if track == "marks" and options.get("plan", "table") in ("table", "row"):
        assert versions[3].rows == expected
    else:
        assert expected / 2 < versions[3].rows <= expected


def test_columns_are_named_after_their_state(url):
    with Job(fused=COUNTER_DECAY).attach(url) as checkpointer:
        checkpointer.save(0)
    columns = DeltaStore(url).tables()["sparse.embedding_bags.a"].columns
    assert {name: column.shape for name, column in columns.items()} == {
        "weight": (DIM,),
        "momentum1": (),
        "prev_iter": (),
        "row_counter": (),
    }


def look_up_bad_ids(job):
    ids = torch.tensor([5000, 5000, 77])
    job.model(KeyedJaggedTensor(["f0", "f1", "f2"], ids, lengths=torch.ones_like(ids))).backward()


def look_up_nothing(job):
    lengths = torch.zeros(3, dtype=torch.long)
    job.model(KeyedJaggedTensor(["f0", "f1", "f2"], lengths[:0], lengths=lengths)).backward()


def train_in_eval_mode(job):
    job.model.eval()
    job.train(1)


def load_with_dcp(job, path):
    dcp.save(Job(seed=5).model.state_dict(), checkpoint_id=path)
    dcp.load(job.model.state_dict(), checkpoint_id=path)


def load_momentum(job):
    other = Job(seed=5)
    other.train(8)
    job.model.fused_optimizer.load_state_dict(other.model.fused_optimizer.state_dict())


WRITES = {
    "ids out of bounds": lambda job, _: look_up_bad_ids(job),
    "an empty batch": lambda job, _: look_up_nothing(job),
    "eval mode": lambda job, _: train_in_eval_mode(job),
    "load_state_dict": lambda job, _: job.model.load_state_dict(Job(seed=5).model.state_dict()),
    "optimizer.load_state_dict": lambda job, _: load_momentum(job),
    "dcp.load": load_with_dcp,
    "reset_parameters": lambda job, _: job.model.module.sparse.reset_parameters(),
}


@pytest.mark.parametrize(
    ("write", "track"),
    [(write, "auto") for write in WRITES] + [(write, "marks") for write in list(WRITES)[:4]],
)
def test_the_save_after_an_unusual_write_is_exact(url, tmp_path, write, track):
    job = Job()
    with job.attach(url, track=track) as checkpointer:
        checkpointer.save(0)
        WRITES[write](job, tmp_path / "dcp")
        checkpointer.save(1)
        assert_same(job.state(), restored(Job, url, checkpointer.wait()))
        job.train(2)
        assert touched(2) / 2 < checkpointer.save(2).result().rows <= touched(2)


@pytest.mark.parametrize("attach_first", [True, False])
def test_a_save_between_forward_and_backward_loses_nothing(url, attach_first):
    job = Job()
    checkpointer = job.attach(url, track="marks") if attach_first else None
    loss = job.loss(0) + job.loss(1)
    with checkpointer or job.attach(url) as checkpointer:
        checkpointer.save(0)
        loss.backward()
        assert 0 < checkpointer.save(1).result().rows <= touched(0, 1)
    assert_same(job.state(), restored(Job, url))


def test_a_backward_from_before_attaching_is_saved_beside_later_ones(url):
    job = Job()
    loss = job.loss(0)
    with job.attach(url) as checkpointer:
        checkpointer.save(0)
        loss.backward()
        job.train(1)
        checkpointer.save(1)
    assert_same(job.state(), restored(Job, url))


def test_lookups_without_a_backward_are_not_saved(url):
    job = Job()
    job.train(0)
    with job.attach(url, track="marks") as checkpointer:
        checkpointer.save(0)
        job.loss(1)
        with torch.no_grad():
            job.loss(2)
        assert checkpointer.save(1).result().rows == 0


def test_a_model_compiled_and_run_before_attaching_is_exact(url):
    job = Job()
    kernel = job.model.module.sparse._lookups[0]._emb_modules[0]
    kernel.compile(backend="eager")  # A whole DistributedModelParallel does not compile on a CPU.
    job.train(0, 1)
    with job.attach(url, track="marks") as checkpointer:
        checkpointer.save(0)
        job.train(2, 3)
        assert checkpointer.save(1).result().rows == touched(2, 3)
    assert_same(job.state(), restored(Job, url))


def test_a_copy_is_not_tracked_and_close_removes_the_hooks(url):
    job = Job()
    with job.attach(url, track="marks") as checkpointer:
        checkpointer.save(0)
        twin = copy.deepcopy(kernel_of(job))
        twin(torch.tensor([1, 2, 3, 4]), torch.arange(5)).sum().backward()
        assert checkpointer.save(1).result().rows == 0
    assert not {"forward", "prepare_inputs"} & vars(kernel_of(job)).keys()


def test_an_optimizer_that_moves_untouched_rows_is_scanned_even_under_marks(url):
    job = Job()
    kernel_of(job).optimizer = EmbOptimType.EMAINPLACE_ROWWISE_ADAGRAD  # It needs a GPU to run.
    with job.attach(url, track="marks") as checkpointer:
        checkpointer.save(0)
        kernel_of(job).weights_host.data[: 3 * DIM] *= 0.5
        assert checkpointer.save(1).result().rows == 3


def test_a_sharded_model_inside_another_module_keeps_plain_names(url):
    def wrap(job):
        return nn.ModuleDict({"before": nn.Linear(2, 2), "net": job.model})

    job, fresh = Job(), Job(seed=1)
    saved, loaded = wrap(job), wrap(fresh)
    job.train(0)
    with Checkpointer(saved, url, optimizer=job.optimizers) as checkpointer:
        checkpointer.save(0)
    with Checkpointer(loaded, url, optimizer=fresh.optimizers) as checkpointer:
        checkpointer.restore()
    assert "net.sparse.embedding_bags.a" in DeltaStore(url).tables()
    assert_same([fresh.state(), loaded["before"].bias], [job.state(), saved["before"].bias])


def test_unsharded_fused_collections_keep_their_momentum(url):
    class Unsharded(Job):
        def __init__(self, seed=0):
            super().__init__(None, seed=seed)
            tables = collection().embedding_bag_configs()
            sparse = FusedEmbeddingBagCollection(tables, torch.optim.Adagrad, {"lr": 0.1})
            self.model = self.forward = Recommender(sparse)
            self.optimizers = [torch.optim.Adam(self.model.head.parameters())]

        def loss(self, step):
            return self.model(features_at(step))

    assert assert_resumes_exactly(Unsharded, url)[3].rows == touched(4, 5)


def test_an_unknown_kernel_is_refused_by_name(url):
    class CustomKernel(nn.Module):
        pass

    job = Job()
    kernels = job.model.module.sparse._lookups[0]._emb_modules
    config, kernels[0] = kernels[0].config, CustomKernel()
    kernels[0].config = config
    with pytest.raises(UnsupportedError, match=r"embedding_bags\.a.*CustomKernel"):
        job.attach(url)


def test_stashed_optimizer_memory_is_refused(url):
    job = Job()
    with job.attach(url) as checkpointer:
        kernel_of(job).momentum1_host.untyped_storage().resize_(0)
        with pytest.raises(UnsupportedError, match="stashed"):
            checkpointer.save(0)


def test_a_uvm_cache_is_flushed_before_reads_and_reset_after_writes(url):
    """The cache itself needs a GPU, so this one holds back a single row."""
    job, cache = Job(), {}
    tbe = kernel_of(job)
    tbe.flush = lambda: [tbe.weights_host.data[:DIM].copy_(row) for row in cache.values()]
    tbe.reset_cache_states = cache.clear
    with job.attach(url) as checkpointer:
        checkpointer.save(0)
        before, cache[0] = job.state(), torch.ones(DIM)
        checkpointer.save(1)
        checkpointer.restore(1)
    assert DeltaStore(url).read("sparse.embedding_bags.a", [0]).columns["weight"].sum() == DIM
    assert_same(job.state(), before)


def test_a_bare_tbe_called_through_forward_with_ids_that_it_casts_is_exact(url):
    tbe = plain_tbe([(100, 8)] * 2, [0, 1], torch.float32, embedding_table_index_type=torch.int32)
    with Checkpointer(tbe, url, track="marks") as checkpointer:
        checkpointer.save(0)
        tbe.forward(torch.tensor([3, 400, 5, 600]), torch.arange(5)).sum().backward()
        assert checkpointer.save(1).result().rows == 4
        assert checkpointer.audit() == {}


def test_what_a_subclass_adds_to_a_collection_is_saved(url):
    class Normed(FusedEmbeddingBagCollection):
        def __init__(self, value):
            super().__init__(collection().embedding_bag_configs(), torch.optim.SGD, {"lr": 1})
            self.norm = nn.Linear(2, 2)
            self.register_buffer("_seen", torch.tensor(value))

    saved, fresh = Normed(7), Normed(0)
    with Checkpointer(saved, url) as checkpointer:
        checkpointer.save(0)
    with Checkpointer(fresh, url) as checkpointer:
        checkpointer.restore()
    assert_same(fresh.state_dict(), saved.state_dict())


def test_what_a_subclass_adds_to_a_bare_kernel_is_saved(url):
    def kernel(seen=None):
        tbe = plain_tbe([(50, 4)], [0], torch.float32)
        tbe.__class__ = type("Counting", (type(tbe),), {})
        if seen is not None:
            tbe.register_buffer("seen", torch.tensor(seen))
        return tbe

    for step, saved in enumerate([kernel(), kernel(7)]):
        with Checkpointer(saved, url, start_over=True) as checkpointer:
            checkpointer.save(step)
    with Checkpointer(fresh := kernel(0), url) as checkpointer:
        checkpointer.restore(1)  # Like a version of release 0.1, it lacks the buffer.
        assert fresh.seen == 0
        checkpointer.restore(2)
        assert fresh.seen == 7
