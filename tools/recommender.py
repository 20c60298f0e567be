"""The example model: it scores an item in a context, which is a bag of ids."""

import functools

import torch
from torch import Tensor, nn
from torch.distributed.optim import _apply_optimizer_in_backward

try:
    import torchrec  # noqa: F401
except Exception as error:  # A wrong FBGEMM raises OSError, AttributeError and more.
    raise SystemExit(f"TorchRec cannot be imported ({error}). See docs/install.md.") from None

from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.types import ShardingPlan
from torchrec.inference.modules import quantize_inference_model
from torchrec.modules import mc_modules as mc
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.optim import RowWiseAdagrad

TABLES = ("contexts.embedding_bags.context", "items.embedding_bags.item")


def table(name: str, rows: int, dim: int) -> EmbeddingBagConfig:
    return EmbeddingBagConfig(
        name=name, num_embeddings=rows, embedding_dim=dim, feature_names=[name]
    )


class Recommender(nn.Module):
    """With `zch`, items come as raw ids, and compete for `items` rows."""

    def __init__(self, contexts: int, items: int, dim: int, zch: bool = False) -> None:
        super().__init__()
        meta = torch.device("meta")
        self.contexts = EmbeddingBagCollection([table("context", contexts, dim)], device=meta)
        self.items = EmbeddingBagCollection([table("item", items, dim)], device=meta)
        # Eviction resets row-wise momentum with a kernel that only GPUs have.
        optimizer = torch.optim.Adagrad if zch else RowWiseAdagrad
        _apply_optimizer_in_backward(optimizer, self.parameters(), {"lr": 0.05})
        if zch:
            slots = {"item": mc.MCHManagedCollisionModule(items, meta, mc.LFU_EvictionPolicy(), 4)}
            collisions = mc.ManagedCollisionCollection(slots, self.items.embedding_bag_configs())
            self.items = ManagedCollisionEmbeddingBagCollection(self.items, collisions)
        self.dense = nn.Sequential(
            nn.Linear(2 * dim, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1)
        )

    def forward(self, contexts: Tensor, lengths: Tensor, items: Tensor) -> Tensor:
        bags = self.contexts(KeyedJaggedTensor(["context"], contexts, lengths=lengths))["context"]
        context = bags / lengths.clamp(min=1)[:, None]
        found = self.items(KeyedJaggedTensor(["item"], items, lengths=torch.ones_like(items)))
        item = (found[0] if isinstance(found, tuple) else found)["item"]
        return torch.add(self.dense(torch.cat([context, item], 1))[:, 0], (context * item).sum(1))


def sharded(module: Recommender, device: torch.device) -> nn.Module:
    """Row-wise, which ZCH needs. Checkpoints restore under any other plan too."""
    row_wise = sharding_plan.row_wise(compute_kernel="fused")
    shard = functools.partial(sharding_plan.construct_module_sharding_plan, device_type=device.type)
    plan = ShardingPlan(
        {
            "contexts": shard(module.contexts, {"context": row_wise}),
            "items": shard(module.items, {"item": row_wise}),
        }
    )

    model: nn.Module = DistributedModelParallel(module, device=device, plan=plan)
    return model


def quantized(module: Recommender, dtype: torch.dtype) -> nn.Module:
    """For inference on the CPU. Its values are arbitrary until something is loaded."""
    blank = module.to_empty(device="cpu").eval()
    model: nn.Module = quantize_inference_model(blank, quantization_dtype=dtype)
    return model
