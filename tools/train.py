"""Trains a TorchRec recommender that checkpoints as it goes. Run it again, and it resumes.

python tools/train.py runs/example [--data ratings.csv.gz]
torchrun --nproc-per-node 2 tools/train.py runs/example
"""

import argparse
import functools
import logging
import os
import random
import sys

import numpy as np
import ratings
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.types import ShardingPlan
from torchrec.modules import mc_modules as mc
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.optimizers import in_backward_optimizer_filter

import deltastore

log = logging.getLogger("deltastore.example")


def table(name: str, rows: int, dim: int) -> EmbeddingBagConfig:
    return EmbeddingBagConfig(
        name=name, num_embeddings=rows, embedding_dim=dim, feature_names=[name]
    )


def one_hot(name: str, ids: torch.Tensor) -> KeyedJaggedTensor:
    return KeyedJaggedTensor([name], ids, lengths=torch.ones_like(ids))


class Recommender(nn.Module):
    """With `zch`, movies come as raw ids, and compete for `movies` rows."""

    def __init__(self, users: int, movies: int, dim: int, zch: bool = False) -> None:
        super().__init__()
        meta = torch.device("meta")
        self.users = EmbeddingBagCollection([table("user", users, dim)], device=meta)
        self.movies = EmbeddingBagCollection([table("movie", movies, dim)], device=meta)
        # Eviction resets row-wise momentum with a kernel that only GPUs have.
        optimizer = torch.optim.Adagrad if zch else RowWiseAdagrad
        _apply_optimizer_in_backward(optimizer, self.parameters(), {"lr": 0.05})
        if zch:
            slots = {
                "movie": mc.MCHManagedCollisionModule(movies, meta, mc.LFU_EvictionPolicy(), 4)
            }
            collisions = mc.ManagedCollisionCollection(slots, self.movies.embedding_bag_configs())
            self.movies = ManagedCollisionEmbeddingBagCollection(self.movies, collisions)
        self.dense = nn.Sequential(
            nn.Linear(2 * dim, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1)
        )

    def forward(self, users: torch.Tensor, movies: torch.Tensor) -> torch.Tensor:
        user = self.users(one_hot("user", users))["user"]
        found = self.movies(one_hot("movie", movies))
        movie = (found[0] if isinstance(found, tuple) else found)["movie"]
        return torch.add(self.dense(torch.cat([user, movie], 1))[:, 0], (user * movie).sum(1))


def plan(module: Recommender, device: torch.device) -> ShardingPlan:
    """Row-wise, which ZCH needs. Checkpoints restore under any other plan too."""
    row_wise = sharding_plan.row_wise(compute_kernel="fused")
    shard = functools.partial(sharding_plan.construct_module_sharding_plan, device_type=device.type)
    return ShardingPlan(
        {
            "users": shard(module.users, {"user": row_wise}),
            "movies": shard(module.movies, {"movie": row_wise}),
        }
    )


def train(args: argparse.Namespace, device: torch.device) -> None:
    data = ratings.read(args.data) if args.data else ratings.generate()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(rank)
    movies = data.raw_movies if args.zch else data.movies
    rows = int(data.users.max()) + 1, args.zch or int(movies.max()) + 1
    module = Recommender(*rows, args.dim, bool(args.zch))
    model = DistributedModelParallel(module, device=device, plan=plan(module, device))
    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    optimizer = torch.optim.Adam(dense.values(), lr=0.01)

    with deltastore.Checkpointer(
        model, args.url, optimizer=optimizer, handle_signals=True
    ) as checkpointer:
        resumed = checkpointer.restore()
        if resumed:
            log.info("Resumed from version %d at step %d.", resumed.number, resumed.step)
        for step in range(resumed.step + 1 if resumed else 1, args.steps + 1):
            batch = (torch.arange(args.batch) + ((step - 1) * ranks + rank) * args.batch) % len(
                data
            )
            predicted = model(data.users[batch].to(device), movies[batch].to(device))
            loss = nn.functional.mse_loss(predicted, data.scores[batch].to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

            stop = checkpointer.stop_requested()
            if stop or step % args.save_every == 0 or step == args.steps:
                checkpointer.save(step, extra={"loss": loss.item()})
            if stop:
                log.info("Stopping at step %d, on SIGTERM.", step)
                break


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url", help="where to keep checkpoints: a path or an fsspec URL")
    parser.add_argument("--data", help="a CSV of user_id,movie_id,rating (default: made up)")
    parser.add_argument("--steps", type=positive, default=1000)
    parser.add_argument("--save-every", type=positive, default=50)
    parser.add_argument("--batch", type=positive, default=256, help="per rank")
    parser.add_argument("--dim", type=int, default=64, choices=[8, 16, 32, 64, 128])
    parser.add_argument(
        "--zch", type=positive, metavar="ROWS", help="keep raw movie ids in a ZCH table"
    )
    args = parser.parse_args()

    device, backend = torch.device("cpu"), "gloo"
    if torch.cuda.is_available():
        device, backend = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))), "nccl"
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    logging.basicConfig(format="%(message)s", force=True)
    logging.getLogger("deltastore").setLevel("WARNING" if dist.get_rank() else "INFO")
    try:
        train(args, device)
    except deltastore.DeltaStoreError as error:
        sys.exit(str(error))
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
