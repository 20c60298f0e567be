"""The main workload, beside the peers."""

import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp

import deltastore
from bench import peers
from bench.measuring import (
    Note,
    Report,
    discard,
    duration,
    evict,
    extra_memory,
    in_turn,
    median_seconds,
    repeats,
    seconds,
    size,
    timing,
)
from bench.workloads import CRITEO, STEPS, Workload
from deltastore.trackers import Tracker

DELTAS = 20
_COMPACT = """
import sys, time, deltastore
from bench.measuring import memory
store, start = deltastore.DeltaStore(sys.argv[1]), time.perf_counter()
store.compact()
print(time.perf_counter() - start, memory("VmHWM"))
"""
_RESUME = """
import sys, time, deltastore
from bench.workloads import Workload
work = Workload([int(rows) for rows in sys.argv[2:]], 16)
start = time.perf_counter()
deltastore.Checkpointer(work.model, sys.argv[1], optimizer=work.optimizer).restore()
print(time.perf_counter() - start)
work.step(work.features())
"""


def python(*arguments: object) -> list[float]:
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, check=True, capture_output=True, cwd=Path(__file__).parents[1])
    return [float(word) for word in done.stdout.split()] if arguments[0] == "-c" else []


class Criteo:
    def __init__(self, report: Report, folder: Path, scale: float) -> None:
        self.report, self.folder, self.url = report, folder, folder / "store"
        self.sizes = [max(3, int(rows * scale)) for rows in CRITEO]
        self.work = Workload(self.sizes, 16)
        self.notes: list[Note] = []
        self.peer = folder / "peer"

    def run(self) -> None:
        report, work = self.report, self.work
        batches = [work.features() for _ in repeats(40)]
        for batch in batches[:5]:
            work.step(batch)
        step = statistics.median(seconds(lambda: work.step(batch)) for batch in batches)
        report.table("Targets", "Measure", "Result", "Target", "Met", "Figures")
        self.tracking(batches, step)
        self.notes += peers.single_files(work, self.peer)
        full, dcp_save = self.full_saves()
        dcp_stall = self.first_stalls()
        with self.attach(self.url) as checkpointer:
            self.deltas(checkpointer, dcp_save, dcp_stall)
            self.restores(checkpointer, full)
            self.throughput(checkpointer, batches, step)
        start = time.perf_counter()
        (restore,) = python("-c", _RESUME, self.url, *self.sizes)
        total = duration(time.perf_counter() - start)
        self.notes.append(
            (
                "Process start to the first resumed step",
                f"{total}, of which {duration(restore)} restoring",
            )
        )
        log = median_seconds(lambda: python("-m", "deltastore", "log", self.url), 7)
        report.target(
            "`deltastore log`, whole process", duration(log), "under 500 ms", log < 0.5, ""
        )
        self.notes += [*peers.limits(work, self.peer), peers.stock_tracker(work, batches, step)]
        discard(self.url)

    def attach(self, url: Path) -> deltastore.Checkpointer:
        return deltastore.Checkpointer(self.work.model, url, optimizer=self.work.optimizer)

    def tracking(self, batches: list[Any], step: float) -> None:
        """A step's noise is above 1%, so only its sparse half is timed, on and off in turn."""
        differences = []
        for _ in repeats(41):
            with self.attach(self.folder / "unused"):
                attached = self.work.lookup_seconds(batches)
            differences.append(attached - self.work.lookup_seconds(batches))
        cost = statistics.median(differences)
        detail = f"{duration(cost)} of {duration(step)}"
        self.report.target(
            "Tracking, as a share of the training step",
            f"{cost / step:.1%}",
            "at most 1%",
            cost / step <= 0.01,
            detail,
        )

    def full_saves(self) -> tuple[float, float]:
        """Returns our time and DCP's."""

        attached: list[deltastore.Checkpointer] = []

        def prepare() -> None:
            """As in a job, whose first save comes after some training."""
            while attached:
                attached.pop().close()
            discard(self.url, self.peer)
            attached.append(self.attach(self.url))
            self.work.sparse_step(self.work.features())

        def save() -> None:
            attached[0].save(0).result()

        times = in_turn(save, self.dcp_save, 5, prepare)
        prepare()
        self.notes.append(("Peak extra memory of a full save", size(extra_memory(save))))
        attached.pop().close()
        self.report.faster("Full save, durable, against `dcp.save`", *times, 1.2)
        self.report.against_dcp["First, full save: until durable"] = (*times, duration)
        discard(self.url, self.peer)
        return times

    def first_stalls(self) -> float:
        """Returns the stall of DCP's later calls."""
        ours, first, later = [], [], []
        for _ in repeats(3):
            with self.attach(self.url) as checkpointer:
                self.work.sparse_step(self.work.features())
                ours.append(checkpointer.save(0).result().stall or 0)
            discard(self.url)
            stalls = peers.async_stalls(self.work.tensors(), self.peer, 2)
            first.append(stalls[0])
            later.append(stalls[1])
        self.report.faster(
            "Stall of the first, full save, against the first `dcp.async_save`",
            statistics.median(ours),
            statistics.median(first),
            1,
        )
        return statistics.median(later)

    def dcp_save(self) -> None:
        dcp.save(self.work.state(), checkpoint_id=self.peer)

    def deltas(
        self, checkpointer: deltastore.Checkpointer, dcp_save: float, dcp_stall: float
    ) -> None:
        work, report, versions, gathers, checks = self.work, self.report, [], [], []
        work.sparse_step(work.features())
        full = checkpointer.save(0).result()
        model = Workload(self.sizes, 16).model
        load = median_seconds(lambda: deltastore.load(model, self.url))
        follower, refreshes, peak = deltastore.Follower(model, self.url), [], 0
        follower.refresh()
        for number, _ in enumerate(repeats(DELTAS), 1):
            batches = [work.features() for _ in repeats(STEPS)]
            for batch in batches:
                (work.step if number == 1 else work.sparse_step)(batch)
            if number % 2:  # In turn, so neither finds rows that the other warmed.
                with timing(Tracker, "read_sample", "_check_marks") as calls:
                    versions.append(checkpointer.save(number * STEPS).result())
                checks.append(sum(calls))
            else:
                gathers.append(peers.bare_gather(work, batches))
                peak = max(peak, extra_memory(lambda: checkpointer.save(number * STEPS).result()))
            refreshes.append(seconds(follower.refresh))
        stall, durable, written, rows = (
            statistics.median(getattr(version, name) for version in versions)
            for name in ("stall", "duration", "bytes", "rows")
        )
        report.faster("Stall of a delta save, against later `dcp.async_save`s", stall, dcp_stall, 8)
        report.within(
            "That stall, against a bare `index_select`", stall, statistics.median(gathers), 1.5
        )
        check = statistics.median(checks)
        report.target(
            "The spot check, as a share of that stall",
            f"{check / stall:.1%}",
            "under 5%",
            check / stall < 0.05,
            f"{duration(check)} of {duration(stall)}",
        )
        report.faster("Time until a delta is durable, against `dcp.save`", durable, dcp_save, 45)
        raw = sum(tensor.nbytes for tensor in work.tensors().values())
        report.against_dcp |= {
            "Later saves: bytes": (written, raw, size),
            "Later saves: training stalls for": (stall, dcp_stall, duration),
            "Later saves: until durable": (durable, dcp_save, duration),
        }
        detail = f"{size(written)} against {size(raw)}; {rows / sum(self.sizes):.1%} of the rows"
        report.target(
            "Bytes per delta, against a full checkpoint",
            f"{raw / written:.0f}x fewer",
            "60x",
            raw / written >= 60,
            detail,
        )
        report.faster(
            "Follower refresh of one delta, against `load`", statistics.median(refreshes), load, 20
        )
        (delta,) = self.url.glob("layers/2-*")
        objects = 1 + sum(path.is_file() for path in delta.rglob("*"))  # With its record.
        report.at_most("New objects per delta", objects, 3)
        ratio = versions[0].rows * 64 / sum(map(len, peers.weight_chunks(delta)))
        report.target(
            "Lossless ratio on fp32 rows after 100 steps",
            f"{ratio:.3f}",
            "at least 1.17",
            ratio >= 1.17,
            "weights only",
        )
        self.notes.append(("A full save", size(full.bytes)))
        self.notes.append(
            (
                "Peak extra memory of a delta save",
                f"{size(peak)}, beside a kept buffer of its rows' size",
            )
        )

    def restores(self, checkpointer: deltastore.Checkpointer, full: float) -> None:
        report, restore = self.report, checkpointer.restore
        self.dcp_save()
        dcp_load = partial(dcp.load, self.work.state(), checkpoint_id=self.peer)

        def compare(what: str, least: float) -> None:
            times = in_turn(restore, dcp_load, 5)
            report.faster(f"{what}, against `dcp.load`", *times, least)
            report.against_dcp[what] = (*times, duration)
            cold = in_turn(restore, dcp_load, 3, lambda: evict(self.folder))
            self.notes.append(
                (
                    f"{what}, from a cold cache",
                    "{}; `dcp.load` takes {}".format(*map(duration, cold)),
                )
            )

        self.notes.append(("Peak extra memory of a restore", size(extra_memory(restore))))
        compare(f"Restore of a full layer and {DELTAS} deltas", 1.2)
        restore()  # The compaction finds its input cached, as a save does.
        runs = []
        for _ in repeats(3):
            discard(self.url / "full", *self.url.glob("layers/*-full-*"))
            runs.append(python("-c", _COMPACT, self.url))
        taken, peak = statistics.median(run[0] for run in runs), max(run[1] for run in runs)
        report.within("Compaction of that chain, against one full save", taken, full, 1.5)
        report.target(
            "Its process's peak memory",
            f"{peak / 2**20:.0f} MiB",
            "under 512 MiB",
            peak < 2**29,
            "",
        )
        compare("Restore after compaction", 2)
        discard(self.peer)
        restore()  # After `dcp.load`, the next save would be whole.

    def throughput(
        self, checkpointer: deltastore.Checkpointer, batches: list[Any], step: float
    ) -> None:
        """Compares the ten steps that follow a save, stall included, with the ten before it."""
        lost = []
        for _ in repeats(7):
            for _ in repeats(STEPS - 10):
                self.work.sparse_step(self.work.features())
            before = seconds(lambda: [self.work.step(batch) for batch in batches[:10]])
            after = seconds(
                lambda: [
                    checkpointer.save(0),
                    *map(self.work.step, batches[:10]),
                    checkpointer.wait(),
                ]
            )
            lost.append(after - before)
        cost = statistics.median(lost)
        self.notes.append(
            (
                "Training time lost per save",
                f"{duration(cost)}, or {cost / (STEPS * step):.1%} of {STEPS} steps",
            )
        )
