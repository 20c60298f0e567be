"""Measures what a Publisher's precision and fraction cost in quality, and save in bytes.

The ratings are read in time order. Each interval is scored by every follower, then trained on, then
published. Dense weights are followed exactly everywhere, also by the model whose tables are frozen.
"""

import argparse
import contextlib
import copy
import logging
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import examples
import torch
import torch.distributed as dist
from recommender import Recommender, sharded
from torch import nn

import deltastore

INTERVAL, BATCH, DIM = 4000, 100, 64
SETTINGS: list[dict[str, Any]] = [
    *({"precision": precision} for precision in ("fp32", "fp16", "int8", "int4")),
    *({"precision": "int4", "fraction": fraction} for fraction in (0.5, 0.25, 0.1)),
    *(
        {"precision": "int4", "fraction": fraction, "rank_by": rank_by}
        for rank_by in ("weight_change", "momentum", "impact")
        for fraction in (0.5, 0.25, 0.1)
    ),
]


@dataclass
class Stream:
    settings: dict[str, Any]
    publisher: deltastore.Publisher
    server: nn.Module
    follower: deltastore.Follower
    bytes: int = 0
    loss: float = 0


@dataclass(frozen=True)
class Result:
    precision: str
    fraction: float
    rank_by: str
    fewer_bytes: float
    gain_kept: float


def measure(data: examples.Examples, settings: list[dict[str, Any]], seed: int) -> list[Result]:
    torch.manual_seed(seed)
    module, device = Recommender(*data.table_sizes, DIM), torch.device("cpu")
    blank = copy.deepcopy(module).to_empty(device=device).eval()
    model = sharded(module, device)
    optimizer = torch.optim.Adam(module.dense.parameters(), lr=0.01)

    def loss(scorer: nn.Module, rows: slice) -> torch.Tensor:
        batch = torch.arange(len(data))[rows]
        predicted = scorer(*data.bags(batch), data.items[batch])
        return nn.functional.mse_loss(predicted, data.scores[batch])

    def train(start: int, stop: int) -> None:
        for at in range(start, stop, BATCH):
            optimizer.zero_grad()
            loss(model, slice(at, at + BATCH)).backward()
            optimizer.step()

    warm = len(data) // 5 // INTERVAL * INTERVAL
    train(0, warm)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        exact = stack.enter_context(
            deltastore.Checkpointer(model, f"{folder}/exact", optimizer=optimizer)
        )
        streams = []
        for at, options in enumerate(settings):
            url, server = f"{folder}/{at}", copy.deepcopy(blank)
            publisher = stack.enter_context(deltastore.Publisher(model, url, **options))
            streams.append(Stream(options, publisher, server, deltastore.Follower(server, url)))
        frozen, fresh = copy.deepcopy(blank), copy.deepcopy(blank)
        exact_bytes, frozen_loss, fresh_loss = 0, 0.0, 0.0
        for start in range(warm, len(data), INTERVAL):
            counted, rows = start > warm, slice(start, start + INTERVAL)
            exact_bytes += counted * exact.save(start).result().bytes
            deltastore.load(fresh, f"{folder}/exact")
            deltastore.load(
                frozen, f"{folder}/exact", tables=[] if counted else None, rename={"dense": "dense"}
            )
            with torch.no_grad():
                frozen_loss += loss(frozen, rows).item()
                fresh_loss += loss(fresh, rows).item()
                for stream in streams:
                    stream.bytes += counted * stream.publisher.publish(start).result().bytes
                    stream.follower.refresh()
                    stream.loss += loss(stream.server, rows).item()
            train(start, min(start + INTERVAL, len(data)))
    return [
        Result(
            **{"fraction": 1.0, "rank_by": "momentum_diff", **stream.settings},
            fewer_bytes=exact_bytes / stream.bytes,
            gain_kept=(frozen_loss - stream.loss) / (frozen_loss - fresh_loss),
        )
        for stream in streams
    ]


def table(runs: list[list[Result]]) -> Iterator[str]:
    yield "| Precision | Fraction | Ranked by | Fewer bytes | Gain kept (range over seeds) |"
    yield "|---|---|---|---|---|"
    for results in zip(*runs, strict=True):
        first, gains = results[0], [result.gain_kept for result in results]
        gain = f"{sum(gains) / len(gains):.0%} ({min(gains):.0%} to {max(gains):.0%})"
        ranked = first.rank_by if first.fraction < 1 else ""
        cells = [first.precision, f"{first.fraction:g}", ranked, f"{first.fewer_bytes:.1f}x", gain]
        yield f"| {' | '.join(cells)} |"


def plot(runs: list[list[Result]], path: Path) -> None:
    from matplotlib.figure import Figure

    axes = Figure(figsize=(6.5, 3.6), layout="constrained").subplots()
    points = [
        (rs[0], 100 * sum(r.gain_kept for r in rs) / len(rs)) for rs in zip(*runs, strict=True)
    ]
    for rank_by in ("momentum_diff", "weight_change", "momentum", "impact"):
        line = [(r.fewer_bytes, gain) for r, gain in points if r.rank_by == rank_by]
        axes.plot(*zip(*line, strict=True), marker="o", label=rank_by)
    for result, gain in (point for point in points if point[0].rank_by == "momentum_diff"):
        label = result.precision + (f", {result.fraction:g}" if result.fraction < 1 else "")
        axes.annotate(
            label, (result.fewer_bytes, gain), (0, 6), textcoords="offset points", ha="center"
        )
    axes.set(xscale="log", xlabel="Times fewer bytes than exact deltas", ylabel="Gain kept, %")
    axes.set_xticks([1, 2, 5, 10, 20, 40], ["1", "2", "5", "10", "20", "40"])
    axes.margins(0.08, 0.15)
    axes.legend(loc="lower left")
    axes.figure.savefig(path, dpi=110)  # type: ignore[union-attr]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a CSV of ratings in time order, or of baskets")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", type=Path, metavar="PNG")
    parser.add_argument("--only", type=int, metavar="N", help="measure only the table's Nth row")
    args = parser.parse_args()
    logging.getLogger("deltastore").setLevel("ERROR")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    data, settings = examples.load(args.data), [SETTINGS[args.only - 1]] if args.only else SETTINGS
    if len(data) < 5 * INTERVAL:
        parser.error(f"the file needs at least {5 * INTERVAL:,} ratings")
    runs = [measure(data, settings, seed) for seed in range(args.seeds)]
    print(*table(runs), sep="\n")
    if args.plot:
        plot(runs, args.plot)


if __name__ == "__main__":
    main()
