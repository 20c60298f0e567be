"""The main workload, beside the peers."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp

import deltastore
from bench import peers, scanning
from bench.measuring import (
    COMPACT,
    Note,
    Report,
    discard,
    duration,
    evict,
    extra_memory,
    in_turn,
    median_seconds,
    python,
    repeats,
    seconds,
    size,
)
from bench.scaling import medians
from bench.workloads import CRITEO, STEPS, Workload

DELTAS = 20
_RESUME = """
import sys, time, deltastore
from bench.workloads import Workload
work = Workload([int(rows) for rows in sys.argv[2:]], 16)
start = time.perf_counter()
deltastore.Checkpointer(work.model, sys.argv[1], optimizer=work.optimizer).restore()
print(time.perf_counter() - start)
work.step(work.features())
"""


_FIRST_SAVE = """
import sys, time, deltastore, torch.distributed.checkpoint as dcp
from bench.workloads import Workload
work = Workload([int(rows) for rows in sys.argv[3:]], 16)
work.step(work.features())
start = time.perf_counter()
if sys.argv[1] == "dcp":
    dcp.save(work.state(), checkpoint_id=sys.argv[2])
else:
    deltastore.Checkpointer(work.model, sys.argv[2], optimizer=work.optimizer).save(0).result()
print(time.perf_counter() - start)
"""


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
        report.table("A DLRM", "Measure", "Result", "Figures")
        self.time_lost(batches)
        full, dcp_save = self.full_saves()
        self.first_saves()
        dcp_stall = self.first_stalls()
        self.stalls(batches, step, dcp_stall, dcp_save)
        self.notes += peers.single_files(work, self.peer)
        with self.attach(self.url, maintain=False) as checkpointer:
            self.deltas(checkpointer)
            self.restores(checkpointer, full)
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
        report.result("`deltastore log`, whole process", duration(log))
        self.notes += [*peers.limits(work, self.peer), peers.stock_tracker(work, batches, step)]
        discard(self.url)

    def attach(self, url: Path, **options: Any) -> deltastore.Checkpointer:
        work = self.work
        return deltastore.Checkpointer(work.model, url, optimizer=work.optimizer, **options)

    def train(self) -> None:
        """Changes what the steps between two saves would, in a fraction of their time."""
        for _ in repeats(STEPS - 1):
            self.work.sparse_step(self.work.features())
        self.work.step(self.work.features())

    def time_lost(self, batches: list[Any]) -> None:
        """The stall, and what the background takes from the steps that run until it is done."""
        work, ours, theirs = self.work, [], []

        def lost_to(save: Callable[[], Future[Any]]) -> float:
            def steps() -> list[float]:
                return [seconds(lambda: work.step(batch)) for batch in batches[:6]]

            self.train()
            alone, start, count = steps(), time.perf_counter(), 0
            future = save()
            while not future.done():
                work.step(batches[count % len(batches)])
                count += 1
            beside = time.perf_counter() - start
            return beside - count * statistics.median(alone + steps())

        with (
            self.attach(self.url) as checkpointer,
            peers.async_saver(work.tensors(), self.peer) as async_save,
        ):
            for _ in repeats(8):
                ours.append(lost_to(lambda: checkpointer.save(0)))
                theirs.append(lost_to(async_save))
                discard(self.peer)
        discard(self.url)
        times = statistics.median(ours[1:]), statistics.median(theirs[1:])  # The first are full.
        self.report.faster("Training time lost per save, against `dcp.async_save`", *times)
        self.report.against_dcp["Training time lost per save"] = (*times, duration)

    def tracking(self, batches: list[Any], track: str) -> float:
        """A step's noise is above 1%, so only its sparse half is timed, on and off in turn."""
        differences = []
        for _ in repeats(21):
            with self.attach(self.folder / "unused", track=track):
                attached = self.work.lookup_seconds(batches)
            differences.append(attached - self.work.lookup_seconds(batches))
        return statistics.median(differences)

    def stalls(self, batches: list[Any], step: float, dcp_stall: float, dcp_save: float) -> None:
        report, versions = self.report, {}
        for track in ("auto", "marks"):
            with self.attach(self.url, track=track) as checkpointer:
                checkpointer.save(0).result()
                versions[track] = [
                    (self.train(), checkpointer.save(0).result())[1] for _ in repeats(9)
                ]
                if track == "auto":
                    times = scanning.against_a_read(checkpointer, self.work.columns(), self.train)
                    report.within("The scan, against a bare read of the tables", *times)
            discard(self.url)
        (stall, durable, _), (marked, marked_durable, _) = map(medians, versions.values())
        report.within(
            "A tracked step, against an untracked one",
            step + self.tracking(batches, "auto"),
            step,
        )
        report.faster("Stall of a delta save, against later `dcp.async_save`s", stall, dcp_stall)
        report.faster('The same with `track="marks"`', marked, dcp_stall)
        report.faster("Time until a delta is durable, against `dcp.save`", durable, dcp_save)
        report.faster('The same with `track="marks"`', marked_durable, dcp_save)
        report.against_dcp |= {
            "Later saves: training stalls for": (stall, dcp_stall, duration),
            "Later saves: until durable": (durable, dcp_save, duration),
        }
        cost = self.tracking(batches, "marks")
        self.notes.append(('`track="marks"` in each step', f"{duration(cost)} of {duration(step)}"))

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
        self.report.faster("Full save, durable, against `dcp.save`", *times)
        self.report.against_dcp["First, full save: until durable"] = (*times, duration)
        discard(self.url, self.peer)
        return times

    def first_saves(self) -> None:
        """Each in a process of its own, which has compiled nothing and touched no spare memory."""
        times: dict[str, list[float]] = {"ours": [], "dcp": []}
        for _ in repeats(3):
            for name, found in times.items():
                found += python("-c", _FIRST_SAVE, name, self.peer, *self.sizes)
                discard(self.peer)
        ours, theirs = map(statistics.median, times.values())
        self.report.faster("The same as a process's first save", ours, theirs)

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
        )
        return statistics.median(later)

    def dcp_save(self) -> None:
        dcp.save(self.work.state(), checkpoint_id=self.peer)

    def deltas(self, checkpointer: deltastore.Checkpointer) -> None:
        work, report, versions = self.work, self.report, []
        work.sparse_step(work.features())
        full = checkpointer.save(0).result()
        model = Workload(self.sizes, 16).model
        load = median_seconds(lambda: deltastore.load(model, self.url))
        follower, refreshes, peak = deltastore.Follower(model, self.url), [], 0
        follower.refresh()
        for number, _ in enumerate(repeats(DELTAS), 1):
            self.train()
            peak = extra_memory(lambda: versions.append(checkpointer.save(number * STEPS).result()))
            refreshes.append(seconds(follower.refresh))
        written, rows = medians(versions)[2], statistics.median(each.rows for each in versions)
        raw = sum(tensor.nbytes for tensor in work.tensors().values())
        report.against_dcp["Later saves: bytes"] = (written, raw, size)
        detail = f"{size(written)} against {size(raw)}; {rows / sum(self.sizes):.1%} of the rows"
        report.result(
            "Bytes per delta, against a full checkpoint",
            f"{raw / written:.0f}x fewer",
            detail,
        )
        report.faster(
            "Follower refresh of one delta, against `load`", statistics.median(refreshes), load
        )
        (delta,) = self.url.glob("layers/2-*")
        objects = 1 + sum(path.is_file() for path in delta.rglob("*"))  # With its record.
        report.result("New objects per delta", str(objects))
        ratio = versions[0].rows * 64 / sum(map(len, peers.weight_chunks(delta)))
        report.result(
            "Lossless ratio on fp32 rows after 100 steps",
            f"{ratio:.3f}",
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

        def compare(what: str) -> None:
            times = in_turn(restore, dcp_load, 5)
            report.faster(f"{what}, against `dcp.load`", *times)
            report.against_dcp[what] = (*times, duration)
            cold = in_turn(restore, dcp_load, 3, lambda: evict(self.folder))
            self.notes.append(
                (
                    f"{what}, from a cold cache",
                    "{}; `dcp.load` takes {}".format(*map(duration, cold)),
                )
            )

        self.notes.append(("Peak extra memory of a restore", size(extra_memory(restore))))
        compare(f"Restore of a full layer and {DELTAS} deltas")
        restore()  # The compaction finds its input cached, as a save does.
        runs = []
        for _ in repeats(3):
            discard(self.url / "full", *self.url.glob("layers/*-full-*"))
            runs.append(python("-c", COMPACT, self.url))
        taken, peak = statistics.median(run[0] for run in runs), max(run[1] for run in runs)
        report.within("Compaction of that chain, against one full save", taken, full)
        report.result(
            "Its process's peak memory",
            f"{peak / 2**20:.0f} MiB",
        )
        compare("Restore after compaction")
        with self.attach(self.folder / "raw", codec="none") as raw:
            raw.save(0).result()
            report.faster('The same with `codec="none"`', *in_turn(raw.restore, dcp_load, 5))
        discard(self.folder / "raw", self.peer)
