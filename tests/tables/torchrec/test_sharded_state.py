"""Sharded modules whose state is not in tables: ITEP's buffers, pools, and the user's own."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.distributed.tensor import DTensor, Shard
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, ShardingEnv
from torchrec.distributed.itep_embeddingbag import ITEPEmbeddingBagCollectionSharder
from torchrec.distributed.keyed_jagged_tensor_pool import KeyedJaggedTensorPoolSharder
from torchrec.distributed.tensor_pool import TensorPoolSharder
from torchrec.distributed.types import ObjectPoolShardingPlan, ObjectPoolShardingType, ShardingPlan
from torchrec.modules import itep_modules
from torchrec.modules.itep_embedding_modules import ITEPEmbeddingBagCollection
from torchrec.modules.keyed_jagged_tensor_pool import KeyedJaggedTensorPool
from torchrec.modules.tensor_pool import TensorPool

from deltastore import Checkpointer, MismatchError, load
from tests.support import recommender
from tests.support.devices import cuda, needs_fbgemm_cuda
from tests.support.plain import assert_resumes_exactly, restored
from tests.support.processes import on_ranks
from tests.support.recommender import ROWS, Recommender, collection, module_plan
from tests.support.ssd_native import Proxy
from tests.support.states import assemble, assert_same, collect_warnings


class ItepJob(recommender.Job):
    def __init__(self, plan, seed=0, device=recommender.Job.device):
        torch.manual_seed(seed)
        self.device, self.batch = device, {}
        itep = itep_modules.GenericITEPModule(
            {name: 2 * rows for name, rows in ROWS.items()}, pruning_interval=2
        )
        sparse = ITEPEmbeddingBagCollection(collection(), itep)
        _apply_optimizer_in_backward(recommender.RowWiseAdagrad, sparse.parameters(), {"lr": 0.1})
        sharder, module = ITEPEmbeddingBagCollectionSharder(), Recommender(sparse)
        tables = module_plan(sparse, plan, sharder, dist.get_world_size(), device.type)
        module.head.to(device)
        self.model = self.forward = DistributedModelParallel(
            module, device=device, plan=ShardingPlan({"sparse": tables}), sharders=[sharder]
        )
        self.optimizers = [torch.optim.Adam(module.head.parameters(), lr=0.01)]


def itep_on_cpu(plan, seed):
    """ITEP's kernels need a GPU, so its real buffers get random values in their place."""
    operators = Proxy(torch.ops.fbgemm, init_address_lookup=lambda *_: None)
    itep_modules.torch = Proxy(
        torch, ops=Proxy(torch.ops, fbgemm=operators), device=lambda _: torch.device("cpu")
    )
    job = ItepJob(plan, seed)
    for name, buffer in job.model.module.sparse.named_buffers():
        if "_itp_" in name:
            buffer.random_(100, generator=torch.Generator().manual_seed(seed + len(buffer)))
            buffer += dist.get_rank() * ("rowwise" in name)
    return job


def save_itep(url, plan):
    job = itep_on_cpu(plan, 0)
    with job.attach(url, track="marks") as checkpointer:
        checkpointer.save(0)
        for shard in job.model.module.sparse._embedding_bag_collection.state_dict()[
            "embedding_bags.c.weight"
        ].local_shards():
            shard.tensor.data[0] = 0  # As pruning does, with no lookup.
        assert 0 < checkpointer.save(1).result().rows <= 2
    state = job.state()
    assert sum("_itp_" in key for key in state) == 6
    return state


def restore_itep(url, plan):
    warnings, state = collect_warnings(), restored(partial(itep_on_cpu, plan), url)
    assert not [message for message in warnings if "differed" in message]
    job = itep_on_cpu(plan, 7)
    load(job.model, url)
    loaded = assemble(job.model.state_dict())
    assert_same(loaded, {key: state[key] for key in loaded})
    return state


def test_table_wise_itep_restores_wherever_its_tables_go(url):
    saved, _ = on_ranks(2, save_itep, url, "table")
    for size, plan in [(2, "table0"), (3, "table"), (1, "table")]:
        assert_same(on_ranks(size, restore_itep, url, plan)[-1], saved)


def refuse_itep(url):
    with pytest.raises(MismatchError, match="another row-wise split"):
        restored(partial(itep_on_cpu, "row"), url)


def test_row_wise_itep_restores_only_under_its_own_split(url):
    saved, _ = on_ranks(2, save_itep, url, "row")
    assert_same(on_ranks(2, restore_itep, url, "row")[1], saved)
    on_ranks(1, refuse_itep, url)


@pytest.mark.cuda
@pytest.mark.parametrize("plan", ["table", "row"])
def test_itep_resumes_exactly_through_its_prunings(url, plan):
    needs_fbgemm_cuda()
    with cuda() as rig:
        assert_resumes_exactly(partial(ItepJob, plan, device=rig.device), url)


class OwnShards(nn.Module):
    """Its `state_dict` has a DTensor that is a copy of a plain buffer."""

    def __init__(self):
        super().__init__()
        mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
        self.register_buffer("counts", torch.zeros(12 // mesh.size()))
        self.register_buffer("viewed", torch.zeros(12 // mesh.size()))

        def shard(_, state, prefix, __):
            for name, local in {"counts": self.counts.clone(), "viewed": self.viewed}.items():
                state[prefix + name] = DTensor.from_local(local, mesh, [Shard(0)])

        def unshard(_, state, prefix, *__):
            state[prefix + "counts"] = state[prefix + "counts"].to_local()

        self.register_state_dict_post_hook(shard)
        self.register_load_state_dict_pre_hook(unshard)


def pools(url, saves):
    """Returns what every id finds in each pool."""
    env, cpu = ShardingEnv.from_process_group(dist.group.WORLD), torch.device("cpu")
    plan = ObjectPoolShardingPlan(ObjectPoolShardingType.ROW_WISE)
    model = nn.Module()
    model.own = OwnShards()
    model.plain = TensorPoolSharder().shard(TensorPool(12, 4, torch.float32), plan, env, cpu)
    jagged = KeyedJaggedTensorPool(12, {"f": 3})
    model.jagged = KeyedJaggedTensorPoolSharder().shard(jagged, plan, env, cpu)
    ids = torch.arange(12)
    with Checkpointer(model, url) as checkpointer:
        if saves:
            own = torch.arange(dist.get_rank(), 12, 2)
            lengths = own % 4
            values = torch.arange(int(lengths.sum())) + 10 * dist.get_rank()
            model.plain.update(own, torch.rand(6, 4))
            model.jagged.update(own, KeyedJaggedTensor(["f"], values, lengths=lengths.int()))
            for buffer in model.own.buffers():
                buffer += own + 1
            checkpointer.save(0)
        else:
            checkpointer.restore()
    found = model.jagged.lookup(ids).wait()
    rows = model.plain.lookup(ids).wait()
    return rows, found.values(), found.lengths(), assemble(model.own.state_dict())


def test_pools_and_other_sharded_tensors_restore_on_any_world_size(url):
    saved, _ = on_ranks(2, pools, url, True)
    assert saved[0].all() and len(saved[1]) == 18
    for size in (2, 3):
        assert_same(on_ranks(size, pools, url, False)[0], saved)
