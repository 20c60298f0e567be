"""TorchRec models with managed collisions. Only MPZCH's inserting kernel is emulated."""

from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
)
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.mc_embedding import ManagedCollisionEmbeddingCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.modules import hash_mc_modules
from torchrec.modules import mc_modules as mc
from torchrec.modules.hash_mc_evictions import HashZchEvictionConfig, HashZchEvictionPolicyName
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_embedding_modules import (
    ManagedCollisionEmbeddingBagCollection,
    ManagedCollisionEmbeddingCollection,
)

from tests.support import recommender
from tests.support.needs import has_torchrec
from tests.support.recommender import DIM, rank_and_size
from tests.support.ssd_native import Proxy

SLOTS = 96
UNIVERSE = 1 << 40


def hash_on_cpu(kernel, **arguments):
    """Inserts and evicts in Python, where the real read-only kernel will look."""
    if arguments["readonly"] or arguments["input"].is_cuda:
        return kernel(**arguments)
    identities, metadata = arguments["identities"].data[:, 0], arguments["metadata"].data[:, 0]
    ids, sizes, starts = (arguments[name] for name in ("input", "local_sizes", "offsets"))
    nobody = {"identities": torch.full_like(arguments["identities"], -1), "readonly": True}
    nobody |= {"metadata": None, "input_metadata": None}
    nobody |= {"eviction_threshold": -1, "eviction_policy": 0}
    nobody |= dict.fromkeys(arguments.keys() & {"runtime_meta"})
    homes = kernel(**arguments | nobody)[0] - starts
    now, slots, evicted = int(metadata.max()) + 1, [], []
    for key, home, size, start in zip(
        *(x.tolist() for x in (ids, homes, sizes, starts)), strict=True
    ):
        probes = [start + (home + at) % size for at in range(arguments["max_probe"])]
        slot = next((s for s in probes if identities[s] in (key, -1)), None)
        if slot is None:
            slot = min(probes, key=lambda s: metadata[s])
            evicted.append(slot)
        identities[slot], metadata[slot] = key, now
        if arguments.get("runtime_meta") is not None:
            arguments["runtime_meta"].data[slot] += 1
        slots.append(slot)
    return torch.tensor(slots, dtype=torch.long), torch.tensor(evicted, dtype=torch.long)


class CpuMpzch(HashZchManagedCollisionModule):
    def _zero_collision_hash(self, **arguments):
        return hash_on_cpu(super()._zero_collision_hash, **arguments)


if not hasattr(HashZchManagedCollisionModule, "_zero_collision_hash"):  # Before TorchRec 1.8.
    kernel = partial(hash_on_cpu, torch.ops.fbgemm.zero_collision_hash)
    operators = Proxy(torch.ops, fbgemm=Proxy(torch.ops.fbgemm, zero_collision_hash=kernel))
    hash_mc_modules.torch = Proxy(torch, ops=operators)


def mpzch(device, buckets=4, **options):
    return CpuMpzch(
        SLOTS,
        device,
        buckets,
        max_probe=2,
        eviction_policy_name=HashZchEvictionPolicyName.LRU_EVICTION,
        eviction_config=HashZchEvictionConfig(features=["f"], single_ttl=1),
        **({"track_id_freq": True} if has_torchrec("1.5") else {}) | options,
    )


def mch(device, policy="DistanceLFU"):
    eviction = getattr(mc, f"{policy}_EvictionPolicy")()
    return mc.MCHManagedCollisionModule(SLOTS, device, eviction, 3, input_hash_size=UNIVERSE)


def raw_ids(step, rank=None):
    """Drawn from few enough ids that evicted ones come back."""
    rank = rank_and_size()[0] if rank is None else rank
    random = torch.Generator().manual_seed(step * 100 + rank)
    return torch.randint(200, (24,), generator=random) * 5_497_558_139 % UNIVERSE


def features(ids):
    return KeyedJaggedTensor(["f"], ids, lengths=torch.ones_like(ids))


class Recommender(recommender.Recommender):
    def vectors(self, features):
        found = self.sparse(features)[0]
        return found.values() if hasattr(found, "length_per_key") else found["f"].values()

    def forward(self, features):
        return (self.head(self.vectors(features)) - 1).square().mean()


class Job(recommender.Job):
    """It starts with its slots full, so that every later step evicts."""

    def __init__(
        self, kind=mpzch, sharded=True, pooled=True, seed=0, warm=True, device="cpu", **options
    ):
        torch.manual_seed(seed)
        self.device = device = torch.device(device)
        config = (EmbeddingBagConfig if pooled else EmbeddingConfig)(
            SLOTS, DIM, "t", feature_names=["f"]
        )
        tables = (EmbeddingBagCollection if pooled else EmbeddingCollection)(
            [config], device=torch.device("cpu")
        ).to(device)
        wrap = (
            ManagedCollisionEmbeddingBagCollection
            if pooled
            else ManagedCollisionEmbeddingCollection
        )
        sparse = wrap(
            tables, mc.ManagedCollisionCollection({"t": kind(device, **options)}, [config])
        )
        self.table = f"sparse._embedding_module.{'embedding_bags' if pooled else 'embeddings'}.t"
        self.model = self.module = Recommender(sparse)
        self.optimizers = [torch.optim.Adam(self.model.head.to(device).parameters(), lr=0.01)]
        if sharded:
            _apply_optimizer_in_backward(torch.optim.Adagrad, tables.parameters(), {"lr": 0.1})
            sharder = (
                ManagedCollisionEmbeddingBagCollectionSharder
                if pooled
                else ManagedCollisionEmbeddingCollectionSharder
            )()
            size, buckets = (
                dist.get_world_size(),
                options.get("buckets", 4) if kind is mpzch else None,
            )
            by_bucket = {"num_buckets": buckets} if has_torchrec("1.5") else {}
            place = {"t": plans.row_wise(compute_kernel="fused", **by_bucket)}
            plan = plans.construct_module_sharding_plan(
                sparse, place, sharder, size, size, device.type
            )
            self.model = DistributedModelParallel(
                self.model, device=device, plan=ShardingPlan({"sparse": plan}), sharders=[sharder]
            )
        else:
            self.optimizers.append(torch.optim.Adagrad(tables.parameters(), lr=0.1))
        torch.manual_seed(seed * 100 + rank_and_size()[0])
        if warm and not seed:
            self.train(*range(100, 110))

    @property
    def collisions(self):
        return self.module.sparse._managed_collision_collection._managed_collision_modules["t"]

    def loss(self, step):
        return self.model(features(raw_ids(step).to(self.device)))

    def vectors(self, ids):
        self.model.eval()
        getattr(self.collisions, "reset_intrainer_bulk_eval_mode", lambda: None)()
        with torch.no_grad():
            vectors = self.module.vectors(features(ids.to(self.device)))
        self.model.train()
        getattr(self.collisions, "reset_training_mode", lambda: None)()
        return vectors
