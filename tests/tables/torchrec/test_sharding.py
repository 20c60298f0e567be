"""Any plan on any number of ranks reads what any other wrote."""

import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.sharding.dynamic_sharding import output_sharding_plan_delta_single
from torchrec.distributed.types import (
    EmbeddingModuleShardingPlan,
    EnumerableShardingSpec,
    ParameterSharding,
    ShardingPlan,
    ShardMetadata,
)
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.optimizers import in_backward_optimizer_filter

from deltastore import Checkpointer, DeltaStore, MismatchError
from deltastore.storage.local import LocalBackend
from tests.support import plain
from tests.support.layers import open_array, unbundled
from tests.support.needs import has_torchrec
from tests.support.plain import assert_resumes_exactly, restored
from tests.support.processes import on_ranks
from tests.support.recommender import DIM, ROWS, Job, Recommender, collection, module_plan
from tests.support.states import assert_same, collect_warnings

SIZES = (1, 2, 3)
PLANS = ["table", "row", "uneven", "column", "data", "column3+row+data", "dense+data+row"]
UNSPLIT = ["table", "row", "data"]
CASES = [
    *({"plan": plan, "optimizer": "adagrad"} for plan in PLANS),
    {"plan": "column+row+table", "optimizer": "adagrad", "dtensor": True},
    *({"plan": plan, "optimizer": "rowwise"} for plan in UNSPLIT),
    *({"plan": plan, "pooled": False} for plan in ("table", "row")),
]


def save_run(job, url):
    with job.attach(url, chunk_bytes=8192) as checkpointer:
        for step in range(3):
            job.train(step)
            version = checkpointer.save(step)
    assert version.result().kind == "delta"
    assert 0 < version.result().rows < 150
    return job.state()


def save_all(folder):
    size = dist.get_world_size()
    return [save_run(Job(**case), f"{folder}/{size}-{at}") for at, case in enumerate(CASES)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("matrix")
    return folder, {size: on_ranks(size, save_all, folder)[0] for size in SIZES}


def kind_of(case):
    return case.get("optimizer", "rowwise"), case.get("pooled", True)


def restore_all(folder, states):
    unsharded = [{**CASES[at], "plan": None} for at in (0, 8, 11) if dist.get_world_size() == 1]
    count = 0
    for turn, case in enumerate(CASES + unsharded, dist.get_world_size()):
        job = Job(**case, seed=9)
        for at, source in enumerate(CASES):
            if kind_of(source) == kind_of(case):
                size = SIZES[(turn + at) % len(SIZES)]  # Each pair of plans meets each size once.
                with job.attach(f"{folder}/{size}-{at}") as checkpointer:
                    checkpointer.restore()
                assert_same(job.state(), states[size][at], f"{source} on {size} as {case}")
                count += 1
    return count


@pytest.mark.xdist_group("matrix")
@pytest.mark.parametrize("size", SIZES)
def test_every_plan_restores_every_other_bit_for_bit(saved, size):
    assert on_ranks(size, restore_all, *saved)[0] >= 8 * 8 + 3 * 3 + 2 * 2


def resume_all(folder):
    for at, case in enumerate(
        [
            {"plan": "column+row+data"},
            {"plan": "column3+uneven+table", "weighted": True},
            {"plan": "column+row+table", "dtensor": True},
            {"plan": "column+table+table0", "sizes": [3, 1, 2]},
            {"plan": "column+row+table", "pooled": False},
            {"plan": "dense+data+table", "optimizer": "sgd"},
        ]
    ):
        versions = assert_resumes_exactly(partial(Job, **case), f"{folder}/{at}")
        assert 0 < versions[3].rows < 120, case


def test_training_on_two_ranks_resumes_exactly(tmp_path):
    on_ranks(2, resume_all, tmp_path)


def save_one(url, case):
    return save_run(Job(**case), url)


def go_on(url, case):
    warnings, job = collect_warnings(), Job(**case, seed=9)
    with job.attach(url) as checkpointer:
        checkpointer.restore()
        before = job.state()
        job.train(7)
        version = checkpointer.save(7).result()
    assert_same(job.state(), restored(partial(Job, **case), url))
    return before, version, warnings


def test_deltas_stay_small_and_compact_across_a_change_of_world_size(url):
    on_ranks(2, save_one, url, {"plan": "column+row+data", "optimizer": "adagrad"})
    case = {"plan": "row+column3+table", "optimizer": "adagrad"}
    _, version, _ = on_ranks(3, go_on, url, case)[0]
    assert version.kind == "delta"
    assert version.rows < 100
    chain = on_ranks(1, restored, partial(Job, **case), url)[0]
    DeltaStore(url).compact()
    assert_same(on_ranks(2, restored, partial(Job, **case), url)[0], chain)
    assert DeltaStore(url).verify().ok
    assert unbundled(url, "layers/4-full-*/sparse.embedding_bags.b/weight/zarr.json")


@pytest.mark.parametrize(
    ("plan", "mix"), [("table", [[0.5, 0.5]]), ("column3", [[1, 0], [0.5, 0.5], [0, 1]])]
)
def test_row_wise_momentum_is_converted_for_another_column_split(url, plan, mix):
    key = "sparse.embedding_bags.a.weight"
    old = on_ranks(2, save_one, url, {"plan": "column"})[0]
    new, version, warnings = on_ranks(2, go_on, url, {"plan": plan})[1]
    halves = old[f"{key}/momentum1"].view(2, -1).double()
    assert not torch.equal(halves[0], halves[1])
    assert_same(new[f"{key}/momentum1"], (torch.tensor(mix).double() @ halves).float().flatten())
    assert_same(new[key], old[key])
    assert version.rows == sum(ROWS.values())
    assert any("column split" in warning for warning in warnings)


def watch_io(url):
    read, get = set(), LocalBackend.get

    def watch(self, path, limit, start=0):
        read.add((url / path, range(start, start + limit)))
        return get(self, path, limit, start)

    with Job("row+column+data").attach(url, chunk_bytes=1 << 14, maintain=False) as checkpointer:
        checkpointer.save(0).result()
        LocalBackend.get = watch
        checkpointer.restore()
    seen = {"get": set(), "put": set()}
    for name, (path, at) in unbundled(url, "*/weight/c.*").items():
        array = name.split("/", 2)[2].rpartition("/")[0]
        seen["get"] |= {array} if any(path == p and at.start in some for p, some in read) else set()
        seen["put"] |= {array} if path.name.startswith(f"{dist.get_rank()}-") else set()
    return seen


def test_each_rank_writes_and_reads_only_its_own_shards(url):
    first, second = on_ranks(2, watch_io, url)
    a, b, c = (f"sparse.embedding_bags.{name}" for name in "abc")
    assert first["put"] == first["get"] == {f"{a}/0_0/weight", f"{b}/0_0/weight", f"{c}/weight"}
    assert second["put"] == {f"{a}/501_0/weight", f"{b}/0_12/weight"}
    assert second["get"] == second["put"] | {f"{c}/weight"}
    assert "head." not in str(open_array(*url.glob("layers/*"), "@dense/1").attrs["entries"])


def save_untrained(url, plan):
    job = Job(plan)
    with job.attach(url) as checkpointer:
        checkpointer.save(0)
        checkpointer.save(1)
    assert_same(job.state(), restored(partial(Job, plan), url))
    return job.state()


def test_a_rank_may_hold_an_empty_shard(url):
    state = on_ranks(4, save_untrained, url, "row")[0]
    assert len(unbundled(url, "layers/1-*/sparse.embedding_bags.c/*/weight/zarr.json")) == 3
    assert_same(on_ranks(1, restored, Job, url)[0], state)


def reshard(url):
    job, sharder = Job("column+table+table0"), EmbeddingBagCollectionSharder()
    with job.attach(url) as checkpointer:
        job.train(0)
        checkpointer.save(0)
        job.train(1)
        old = job.model.plan.plan["sparse"]
        new = module_plan(collection(), "column+table+table", sharder, 2)
        job.model.reshard({"sparse": output_sharding_plan_delta_single(old, new, True)}, "sparse")
        job.train(2)
        first = checkpointer.save(2).result()
        assert_same(job.state(), restored(partial(Job, "column+table+table"), url))
        job.train(3)
        second = checkpointer.save(3).result()
    assert_same(job.state(), restored(partial(Job, "column+table+table"), url))
    return first.rows, second.rows


def test_the_delta_after_a_reshard_is_exact_and_small(url):
    first, second = on_ranks(2, reshard, url)[0]
    assert 0 < second < first < 120
    assert unbundled(url, "layers/2-*/sparse.embedding_bags.c/weight/zarr.json")


def rectangles(url, kind):
    """Two hosts of two ranks. TorchRec builds these on a CPU, but trains them only on GPUs."""
    os.environ["LOCAL_WORLD_SIZE"] = "2"

    def place(rows):
        boxes = [((0, 0), (rows // 2, DIM)), ((rows // 2, 0), (rows - rows // 2, DIM))]
        if kind == "grid_shard":
            boxes = [
                ((top, left), (n, DIM // 2)) for left in (0, DIM // 2) for (top, _), (n, _) in boxes
            ]
        ranks = list(range(4 - len(boxes), 4))
        shards = [
            ShardMetadata(list(at), list(size), f"rank:{rank}/cpu")
            for rank, (at, size) in zip(ranks, boxes, strict=True)
        ]
        return ParameterSharding(kind, "fused", ranks, EnumerableShardingSpec(shards))

    job = Job(None, "adagrad")
    job.model = Recommender(collection())
    _apply_optimizer_in_backward(torch.optim.Adagrad, job.model.sparse.parameters(), {"lr": 0.1})
    plan = EmbeddingModuleShardingPlan({name: place(rows) for name, rows in ROWS.items()})
    job.model = DistributedModelParallel(job.model, plan=ShardingPlan({"sparse": plan}))
    job.optimizers = [torch.optim.Adam(job.model.module.head.parameters())]
    with job.attach(url) as checkpointer:
        checkpointer.save(0)
        for shard in job.model.state_dict()["sparse.embedding_bags.a.weight"].local_shards():
            shard.tensor.data[5] += 1
        assert checkpointer.save(1).result().rows == 2
    assert_same(restored(partial(Job, "row", "adagrad"), url), job.state())


@pytest.mark.parametrize("kind", ["grid_shard", "table_row_wise"])
def test_grid_and_table_row_wise_shards_are_rectangles_like_any_other(url, kind):
    on_ranks(4, rectangles, url, kind)


class FeatureProcessed(Job):
    def __init__(self, seed=0):
        super().__init__(None, seed=seed)
        positions = PositionWeightedModuleCollection({"f0": 3, "f1": 3, "f2": 3})
        sparse = FeatureProcessedEmbeddingBagCollection(collection(weighted=True), positions)
        tables = sparse._embedding_bag_collection.parameters()
        _apply_optimizer_in_backward(RowWiseAdagrad, tables, {"lr": 0.1})
        sharder = FeatureProcessedEmbeddingBagCollectionSharder()
        plan = ShardingPlan({"sparse": module_plan(sparse, "table", sharder, 2)})
        self.model = DistributedModelParallel(Recommender(sparse), plan=plan, sharders=[sharder])
        self.forward = self.model
        dense = dict(in_backward_optimizer_filter(self.model.named_parameters()))
        self.optimizers = [torch.optim.Adam(dense.values(), lr=0.1)]


def test_feature_processed_bags_resume_exactly(url):
    versions = on_ranks(2, assert_resumes_exactly, FeatureProcessed, url)[0]
    assert 0 < versions[3].rows < 120


class Parallel(plain.Job):
    """Plain tables under DDP or FSDP2, with different data on each rank."""

    def __init__(self, wrap, seed=0):
        super().__init__(seed=seed, model=partial(plain.Net, sparse=False))
        if wrap == "ddp":
            self.forward = DistributedDataParallel(self.model, broadcast_buffers=False)
        elif wrap == "fsdp":
            mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
            fully_shard(self.model.head, mesh=mesh)
            fully_shard(self.model, mesh=mesh)
        self.optimizers = [torch.optim.Adam(self.model.parameters(), lr=0.1)]

    def backward(self, step):
        super().backward(step * 10 + dist.get_rank())

    def attach(self, url):
        return Checkpointer(self.forward, url, optimizer=self.optimizers)


def resume_parallel(wrap, url):
    assert_resumes_exactly(partial(Parallel, wrap), url)
    return restored(partial(Parallel, wrap), url)


def restore_parallel(wrap, url):
    warnings = collect_warnings()
    return restored(partial(Parallel, wrap), url), warnings


@pytest.mark.parametrize(("first", "second"), [("fsdp", "fsdp"), ("fsdp", "ddp"), ("ddp", "fsdp")])
def test_dense_parts_move_between_ddp_and_fsdp2(url, first, second):
    states = on_ranks(2, resume_parallel, first, url)
    mean = "head.1.running_mean"
    assert not torch.equal(states[0][0][mean], states[1][0][mean])
    assert list(DeltaStore(url).tables()) == ["items", "bags"]
    for state, warnings in on_ranks(3, restore_parallel, second, url):
        assert_same(state[:2], states[0][:2])
        assert any(mean in warning and "rank 0's" in warning for warning in warnings)


def two_dimensions(url):
    """`DMPCollection` needs GPUs, so its replicas are built from the same `ShardingEnv2D`."""
    from torchrec.distributed.types import ShardingEnv2D

    def build(seed):
        job, rank = Job(None, seed=seed), dist.get_rank()
        mesh = dist.init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
        groups = [mesh.get_group(1), mesh.get_group(0)][: 2 if has_torchrec("1.5") else 1]
        env = ShardingEnv2D(*groups, dist.group.WORLD, mesh)
        torch.manual_seed(seed)
        module, sharder = Recommender(collection()), EmbeddingBagCollectionSharder()
        _apply_optimizer_in_backward(RowWiseAdagrad, module.sparse.parameters(), {"lr": 0.1})
        plan = module_plan(module.sparse, "table0", sharder, 1)
        for table in plan.values():
            table.ranks = [rank]
            table.sharding_spec.shards[0].placement._rank = rank
        job.model = job.forward = DistributedModelParallel(
            module, env, plan=ShardingPlan({"sparse": plan}), sharders=[sharder]
        )
        job.optimizers = [torch.optim.Adam(job.model.module.head.parameters())]
        return job

    job = build(0)
    tbe = job.model.module.sparse._lookups[0]._emb_modules[0].emb_module
    with job.attach(url) as checkpointer:
        checkpointer.save(0)
        job.train(0)
        with pytest.raises(MismatchError, match=r"different copies.*sync\(\)"):
            checkpointer.save(1).result()
        with pytest.raises(MismatchError):
            checkpointer.wait()
        for tensor in (tbe.weights_host.data, tbe.momentum1_host.data):  # What sync() does.
            dist.all_reduce(tensor)
            tensor /= 2
        version = checkpointer.save(1).result()
    assert version.number == 2
    assert 0 < version.rows < 80
    assert_same(restored(Job, url), job.state())


def test_2d_replicas_are_saved_once_and_only_in_sync(url):
    on_ranks(2, two_dimensions, url)
