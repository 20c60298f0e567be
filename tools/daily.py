"""Retrains a recommender day by day: warm starts, promotion by tag, and a rollback.

Each day has new users and movies, so its tables are larger than the last day's. A twin job does
the same, but carries only the weights over, to show what the optimizer's state is worth.
"""

import argparse
import logging
import os
import statistics
import tempfile
from pathlib import Path

import examples
import spreadsheet
import torch
import torch.distributed as dist
from recommender import Recommender, sharded
from torch import Tensor, nn

import deltastore

BATCH, DIM, SECONDS_PER_DAY = 100, 32, 86_400


class Day:
    """A model that is just large enough for the ids seen so far. A tenth of the day is held out."""

    def __init__(self, data: examples.Examples, ratings: Tensor) -> None:
        self.data, self.ratings = data, ratings
        self.held_out, self.to_train = ratings[ratings % 10 == 0], ratings[ratings % 10 > 0]
        seen = int(ratings[-1]) + 1
        self.sizes = int(data.contexts[:seen].max()) + 1, int(data.items[:seen].max()) + 1
        torch.manual_seed(seen)
        module = Recommender(*self.sizes, DIM)
        self.model = sharded(module, torch.device("cpu"))
        self.optimizer = torch.optim.Adam(module.dense.parameters(), lr=0.01)

    def train(self, *, scale: float = 1) -> None:
        self.model.train()
        for batch in self.to_train.split(BATCH):
            predicted = self.model(*self.data.bags(batch), self.data.items[batch])
            self.optimizer.zero_grad()
            nn.functional.mse_loss(predicted, self.data.scores[batch] * scale).backward()
            self.optimizer.step()

    def loss(self, model: nn.Module, ratings: Tensor) -> float:
        with torch.no_grad():
            predicted = model.eval()(*self.data.bags(ratings), self.data.items[ratings])
        return nn.functional.mse_loss(predicted, self.data.scores[ratings]).item()


def run(data: examples.Examples, days: list[Tensor], url: Path, bad_day: int) -> list[float]:
    """Returns each day's loss, of the model as the days before have left it."""
    store, losses = deltastore.DeltaStore(url), []
    server = Recommender(*data.table_sizes, DIM).to_empty(device="cpu")
    for parameter in server.parameters():
        nn.init.zeros_(parameter)  # For the ids that no version has yet.
    for number, ratings in enumerate(days):
        day = Day(data, ratings)
        with deltastore.Checkpointer(
            day.model, url, optimizer=day.optimizer, keep_last=3, check_finite=True
        ) as checkpointer:
            yesterday = checkpointer.restore(strict=False)
            losses.append(day.loss(day.model, ratings))
            day.train(
                scale=10 if number == bad_day else 1
            )  # A bug has rescaled that day's ratings.
            own = day.loss(day.model, day.held_out)
            version = checkpointer.save(number, extra={"loss": own}).result()
        served, verdict = day.loss(server, day.held_out), ""
        if yesterday is None or own < served:
            store.tag("production", version.number)
            verdict = "promoted"
        elif own > 2 * served:
            store.rollback(yesterday.number)
            verdict = f"rolled back to day {yesterday.step}"
        live = deltastore.load(server, url, version="production")
        users, movies = day.sizes
        print(f"{number:3} {users:7,} {movies:7,} {own:8.3f} {live.step:8}  {verdict}")
    return losses


def run_with_weights_only(
    data: examples.Examples, days: list[Tensor], url: Path, bad_day: int
) -> list[float]:
    losses = []
    for number, ratings in enumerate(days):
        day = Day(data, ratings)
        if number:
            deltastore.load(day.model, url)
        losses.append(day.loss(day.model, ratings))
        if number != bad_day:
            day.train()
            with deltastore.Checkpointer(day.model, url, start_over=True, keep_last=1) as saving:
                saving.save(number)
    return losses


def split_into_days(path: str, count: int) -> list[Tensor]:
    """The ratings of the last `count` days, by position. The first item has all before them."""
    _, lines = spreadsheet.read_columns(path, [(*examples.RATINGS, "timestamp")])
    dates = torch.tensor([int(cells[-1]) // SECONDS_PER_DAY for _, cells in lines])
    if (dates.diff() < 0).any() or len(dates.unique()) <= count:
        raise ValueError(f"it must be in time order, and span more than {count} days")
    _, sizes = dates.unique_consecutive(return_counts=True)
    days = torch.arange(len(dates)).split(sizes.tolist())
    return [torch.cat(days[:-count]), *days[-count:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a CSV of user_id,movie_id,rating,timestamp, in time order")
    parser.add_argument("--days", type=int, default=30, help="default: 30")
    args = parser.parse_args()
    if args.days < 3:
        parser.error("--days must be at least 3")
    logging.getLogger("deltastore").setLevel("ERROR")
    os.environ["LOCAL_WORLD_SIZE"] = "1"  # Or TorchRec warns, once a day.
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    data = examples.load(args.data)
    try:
        days = split_into_days(args.data, args.days)
    except ValueError as error:
        raise SystemExit(f"Cannot split {args.data} into days: {error}") from None
    print("day   users  movies     loss  serving")
    with tempfile.TemporaryDirectory() as folder:
        kept = run(data, days, Path(folder, "kept"), args.days // 2)
        dropped = run_with_weights_only(data, days, Path(folder, "dropped"), args.days // 2)
    # Day 1 is scored before the two jobs differ.
    print(f"\nNext day's loss with the optimizer's state: {statistics.mean(kept[2:]):.3f}")
    print(f"With the weights only: {statistics.mean(dropped[2:]):.3f}")


if __name__ == "__main__":
    main()
