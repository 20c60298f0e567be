"""The two-rank job that the golden checkpoints are of. Its state must stay as it is."""

from collections import Counter, OrderedDict, defaultdict, deque

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.types import ShardingPlan
from torchrec.modules import mc_modules as mc
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.optim import KeyedOptimizerWrapper, RowWiseAdagrad
from torchrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage

from deltastore import Checkpointer
from tests.support import zch
from tests.support.plain import Box
from tests.support.states import assemble, whole

DIM = 8
EXTRA = {"epoch": 1, "loss": float("inf"), "pair": (1, "ü"), "by id": {3: None}}


def every_kind_of_value():
    return [
        *(1 << 70, float("nan"), b"\0\xff", (1, {2}, frozenset([3])), {1: 2, "$": 3}),
        *(OrderedDict(b=1, a=2), Counter("aab"), defaultdict(list, a=[1]), deque([1], 4)),
        *(np.arange(3, dtype=np.int16), np.float32(0.5), torch.ones(2, dtype=torch.bfloat16)),
        *(torch.eye(2).to_sparse(), torch.Size([2, 3]), torch.float16, torch.device("cpu")),
    ]


class OwnStateDict(torch.optim.SGD):
    def state_dict(self):
        return {"inner": super().state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state["inner"])


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        cpu = torch.device("cpu")
        self.bags = tables({"rows": 41, "columns": 30}, RowWiseAdagrad)
        slots = tables({"mpzch": zch.SLOTS, "mch": zch.SLOTS}, torch.optim.Adagrad)
        modules = {
            "mpzch": zch.mpzch(cpu, inference_dispatch_div_train_world_size=True),
            "mch": zch.mch(cpu),
        }
        self.zch = ManagedCollisionEmbeddingBagCollection(
            slots, mc.ManagedCollisionCollection(modules, slots.embedding_bag_configs())
        )

    def forward(self, ids):
        def features(names, values):
            return KeyedJaggedTensor(names, values, lengths=torch.ones_like(values))

        bags = self.bags(features(["rows", "columns"], ids % 30))
        return bags.values() + self.zch(features(["mpzch", "mch"], ids))[0].values()


def tables(sizes, optimizer):
    configs = [EmbeddingBagConfig(n, DIM, name, feature_names=[name]) for name, n in sizes.items()]
    collection = EmbeddingBagCollection(configs, device=torch.device("cpu"))
    _apply_optimizer_in_backward(optimizer, collection.parameters(), {"lr": 0.1})
    return collection


def sharded(module):
    row_wise = plans.row_wise(compute_kernel="fused")
    places = {
        "bags": {"rows": row_wise, "columns": plans.column_wise([0, 1], compute_kernel="fused")},
        "zch": {"mpzch": row_wise, "mch": row_wise},
    }
    plan = {
        name: plans.construct_module_sharding_plan(getattr(module, name), each, None, 2, 2, "cpu")
        for name, each in places.items()
    }
    return DistributedModelParallel(module, plan=ShardingPlan(plan))


class Job:
    def __init__(self, seed):
        torch.manual_seed(seed)
        self.sparse, rest = sharded(Sparse()), nn.Module()
        torch.manual_seed(seed)  # Uneven shards have drawn different amounts.
        rest.plain = nn.Embedding(300, 2 * DIM, sparse=True)
        rest.head, rest.last = nn.Linear(2 * DIM, 2), nn.Linear(2, 1)
        rest.register_buffer(
            "spread", distribute_tensor(torch.rand(5, 2), DeviceMesh("cpu", [0, 1]), [Shard(0)])
        )
        if not dist.get_rank():
            rest.register_buffer("on_rank_0", torch.rand(2))
        self.rest, self.model = rest, nn.ModuleDict({"sparse": self.sparse, "rest": rest})
        head = KeyedOptimizerWrapper(dict(rest.head.named_parameters()), torch.optim.Adam)
        self.optimizers = [
            torch.optim.SparseAdam(rest.plain.parameters()),
            WarmupOptimizer(head, [WarmupStage(WarmupPolicy.LINEAR, 10, 0.1)], lr=0.01),
            OwnStateDict(rest.last.parameters(), lr=0.1, momentum=0.9),
        ]
        self.box = Box(None if seed else every_kind_of_value())

    def attach(self, url, **options):
        return Checkpointer(
            self.model, url, optimizer=self.optimizers, state={"box": self.box}, **options
        )

    def train(self, step):
        found = self.rest.last(self.rest.head(self.sparse(zch.raw_ids(step))))
        (found.square().mean() + self.rest.plain(torch.arange(5) * step).sum()).backward()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def sparse_state(self):
        state = {f"sparse.{key}": value for key, value in self.sparse.state_dict().items()}
        for key, values in self.sparse.fused_optimizer.state_dict()["state"].items():
            for name, value in values.items():
                state[f"sparse.{key.removesuffix('weight')}{name.partition('.')[2]}"] = value
        return assemble(state)

    def state(self):
        """This rank's, as torch and TorchRec report it."""
        optimizers = [
            [[each.state.get(p, {}) for p in group["params"]], group["lr"]]
            for each in self.optimizers
            for group in each.param_groups
        ]
        rest = whole([dict(self.rest.state_dict()), optimizers, torch.get_rng_state()])
        return [self.sparse_state(), *rest]

    def tables(self):
        """The tables that a store must hold, worked out from that state."""
        state, plain = self.sparse_state(), self.rest.plain.weight
        found = {}
        for key, value in state.items():
            table, _, column = key.rpartition(".")
            if ".embedding_bags." in key:
                found.setdefault(table, {})[column] = value
        split = found["sparse.bags.embedding_bags.columns"]
        split["momentum1"] = split["momentum1"].view(2, -1).T.contiguous()
        modules = "sparse.zch._managed_collision_collection._managed_collision_modules"
        tables = "sparse.zch._embedding_module.embedding_bags"
        by_slot = state[f"{modules}.mch._mch_remapped_ids_mapping"].argsort()
        for column in ("identities", "metadata", "runtime_meta"):
            found[f"{tables}.mpzch"][column] = state[f"{modules}.mpzch._hash_zch_{column}"]
        for column in ("identities", "counts", "last_access_iter"):
            buffer = column.replace("identities", "sorted_raw_ids")
            found[f"{tables}.mch"][column] = state[f"{modules}.mch._mch_{buffer}"][by_slot]
        names = {"exp_avg": "momentum1", "exp_avg_sq": "momentum2"}
        own = self.optimizers[0].state.get(plain, {})
        found["rest.plain"] = whole({"weight": plain, **{names[k]: own[k] for k in names if own}})
        return found
