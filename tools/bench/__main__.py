"""Measures deltastore beside its peers, in one process, and prints Markdown. Linux only."""

import argparse
import importlib
import logging
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench import history, latency, measuring, scaling, scanning, serving
from bench.criteo import Criteo
from bench.gpu import on_gpu
from bench.measuring import Report
from bench.ranks import many_ranks

PARTS = ("criteo", "scan", "table", "growth", "history", "serving", "ranks", "s3", "gpu")


def plot_against_dcp(report: Report, path: Path) -> None:
    """deltastore's times and bytes, each as a share of DCP's. The first is the headline."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.2), layout="constrained")
    top, rest = figure.subplots(2, sharex=True, height_ratios=[1, 2.8])
    (headline, first), *others = report.against_dcp.items()
    _bars(top, {"": first}, size=14)
    top.set_title(headline, loc="left", fontsize=15, fontweight="bold")
    _bars(rest, dict(others), size=9)
    figure.legend(*top.get_legend_handles_labels(), loc="upper left", frameon=False)
    figure.savefig(path, dpi=110)


def _bars(
    axes: Any, pairs: dict[str, tuple[float, float, Callable[[float], str]]], size: int
) -> None:
    rows = range(len(pairs))
    for at, (name, color) in enumerate([("deltastore", "tab:blue"), ("DCP at its best", "silver")]):
        widths = [pair[at] / max(pair) for *pair, _ in pairs.values()]
        bars = axes.barh(
            [row + 0.4 * at - 0.2 for row in rows], widths, 0.4, label=name, color=color
        )
        axes.bar_label(
            bars, [show(pair[at]) for *pair, show in pairs.values()], padding=3, fontsize=size
        )
    axes.set_yticks(rows, list(pairs))
    axes.set(xticks=[], xlim=(0, 1.17), frame_on=False)
    axes.tick_params(length=0)
    axes.invert_yaxis()


def plot_by_share(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    axes = Figure(figsize=(6.5, 3.6), layout="constrained").subplots()
    for name, curve in report.curves.items():
        axes.loglog(list(curve), list(curve.values()), marker="o", label=name)
    axes.set(xlabel="Rows changed, %", ylabel="Seconds per save")
    axes.set_xticks([0.1, 1, 10, 100], ["0.1", "1", "10", "100"])
    axes.legend()
    axes.figure.savefig(path, dpi=110)  # type: ignore[union-attr]


def run(part: str, report: Report, folder: Path, scale: float) -> None:
    if part == "criteo":
        criteo = Criteo(report, folder, scale)
        criteo.run()
        ours, theirs = scaling.small_deltas(str(folder / "small"))
        report.faster("A commit of 26 small deltas, against zarr-python (no fsync)", ours, theirs)
        report.table("Other figures of that workload", "Measure", "Result")
        for note in criteo.notes:
            report.row(*note)
    elif part == "scan":
        scanning.by_width(report, folder, scale)
    elif part == "table":
        scaling.one_table(report, folder, scale)
    elif part == "growth":
        scaling.growth(report, folder, scale)
        scaling.many_tables(report, folder, scale)
    elif part == "serving":
        serving.freshness(report, folder, scale)
    elif part == "history":
        history.maintained(report, folder, scale)
        history.long_history(report, folder)
        history.many_small_parts(report, folder, scale)
    elif part == "ranks":
        many_ranks(report, folder, scale)
    elif part == "s3":
        sys.path.append(str(Path(__file__).parents[2]))
        with importlib.import_module("tests.support.s3").serve(folder) as server:
            scaling.on_s3(report, server.url(), server.options, scale)
            latency.far_away(report, server.url(), server.options, scale)
    else:
        on_gpu(report, folder, scale)


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append", help="may be repeated")
    parser.add_argument("--scale", type=float, default=1.0, help="shrinks the tables")
    parser.add_argument("--smoke", action="store_true", help="only check that it all runs")
    parser.add_argument("--folder", help="on the disk to measure; needs 15 GB")
    parser.add_argument("--plots", type=Path, metavar="FOLDER", help="where to put two pictures")
    args, report = parser.parse_args(), Report()
    if args.smoke:
        args.scale, measuring.most_repeats = 0.001, 2
    warnings.simplefilter("ignore")
    logging.getLogger("deltastore").setLevel("ERROR")
    for part in args.only or PARTS:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            run(part, report, Path(folder).absolute(), args.scale)
    if args.plots and report.against_dcp:
        plot_against_dcp(report, args.plots / "against-dcp.png")
    if args.plots and report.curves:
        plot_by_share(report, args.plots / "performance.png")


main()
