"""Trains a TorchRec recommender that checkpoints as it goes. Run it again, and it resumes.

python tools/train.py runs/example [--data FILE.csv]
torchrun --nproc-per-node 2 tools/train.py runs/example
"""

import argparse
import logging
import os
import random
import sys

import examples
import numpy as np
import torch
import torch.distributed as dist
from recommender import Recommender, sharded
from torch import nn

import deltastore

log = logging.getLogger("deltastore.example")


def train(args: argparse.Namespace, device: torch.device) -> None:
    data = examples.load(args.data)
    data.check_store(args.url)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(rank)
    contexts, rows = data.table_sizes
    items = data.raw_items() if args.zch else data.items
    module = Recommender(contexts, args.zch or rows, args.dim, bool(args.zch))
    model = sharded(module, device)
    optimizer = torch.optim.Adam(module.dense.parameters(), lr=0.01)  # The tables' own is fused.

    with deltastore.Checkpointer(
        model, args.url, optimizer=optimizer, handle_signals=True
    ) as checkpointer:
        resumed = checkpointer.restore()
        if resumed:
            log.info("Resumed from version %d at step %d.", resumed.number, resumed.step)
        if resumed and resumed.step >= args.steps:
            log.info("Nothing is left to do. Raise --steps to train on.")
        for step in range(resumed.step + 1 if resumed else 1, args.steps + 1):
            first = ((step - 1) * ranks + rank) * args.batch
            batch = torch.arange(first, first + args.batch) % len(data)
            predicted = model(*(ids.to(device) for ids in (*data.bags(batch), items[batch])))
            loss = nn.functional.mse_loss(predicted, data.scores[batch].to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

            stop = checkpointer.stop_requested()
            if stop or step % args.save_every == 0 or step == args.steps:
                log.info("Step %d: loss %.4f.", step, loss.item())
                checkpointer.save(step, extra={"loss": loss.item(), "ids": data.fingerprint})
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
    parser.add_argument("--data", help=examples.HELP)
    parser.add_argument("--steps", type=positive, default=1000, help="in all; default: 1000")
    parser.add_argument("--save-every", type=positive, default=50, help="steps; default: 50")
    parser.add_argument("--batch", type=positive, default=256, help="per rank; default: 256")
    parser.add_argument(
        "--dim", type=int, default=64, choices=[8, 16, 32, 64, 128], help="default: 64"
    )
    parser.add_argument(
        "--zch", type=positive, metavar="ROWS", help="keep raw item ids in a ZCH table"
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
    except KeyboardInterrupt:
        sys.exit("Interrupted. The same command resumes from the last save.")
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
