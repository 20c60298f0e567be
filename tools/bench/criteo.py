"""The main workload, beside the peers."""

import os
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from numcodecs import blosc
from torchrec.distributed.model_tracker.types import DeltaTrackerConfig

import deltastore
from bench.measuring import Report, discard, duration, extra_memory, median_seconds, seconds, size
from bench.workloads import CRITEO, Workload

DELTAS, STEPS = 20, 100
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
        self.notes: list[tuple[str, str]] = []

    def run(self) -> None:
        report, work = self.report, self.work
        batches = [work.features() for _ in range(40)]
        for batch in batches[:5]:
            work.step(batch)
        step = statistics.median(seconds(lambda: work.step(batch)) for batch in batches)
        report.table("Targets", "Measure", "Result", "Target", "Met", "Figures")
        self.tracking(batches, step)
        dcp_save, dcp_stall, dcp_load = self.peers()
        full = self.full_saves()
        report.faster("Full save, durable, against `dcp.save`", full, dcp_save, 1)
        with self.attach(self.url) as checkpointer:
            self.deltas(checkpointer, dcp_save, dcp_stall)
            self.restores(checkpointer, dcp_load, full)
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
        self.limits()
        self.stock_tracker(batches, step)
        discard(self.url)

    def attach(self, url: Path) -> deltastore.Checkpointer:
        return deltastore.Checkpointer(self.work.model, url, optimizer=self.work.optimizer)

    def lookups(self, batches: list[Any]) -> float:
        return statistics.median(seconds(lambda: self.work.sparse_step(b)) for b in batches)

    def tracking(self, batches: list[Any], step: float) -> None:
        """A step's noise is above 1%, so only its sparse half is timed, on and off in turn."""
        differences = []
        for _ in range(15):
            with self.attach(self.folder / "unused"):
                attached = self.lookups(batches)
            differences.append(attached - self.lookups(batches))
        cost = statistics.median(differences)
        detail = f"{duration(cost)} of {duration(step)}"
        self.report.target(
            "Tracking, as a share of the training step",
            f"{cost / step:.1%}",
            "at most 1%",
            cost / step <= 0.01,
            detail,
        )

    def peers(self) -> tuple[float, float, float]:
        path, state, tensors = self.folder / "peer", self.work.state(), self.work.tensors()
        save = median_seconds(
            lambda: dcp.save(state, checkpoint_id=path), after=lambda: discard(path)
        )
        pending: list[Any] = []
        stall = median_seconds(
            lambda: pending.append(dcp.async_save(tensors, checkpoint_id=path)),
            after=lambda: (pending.pop().result(), discard(path)),
        )
        dcp.save(state, checkpoint_id=path)
        load = median_seconds(lambda: dcp.load(state, checkpoint_id=path))
        discard(path)
        self.notes.append(
            (
                "DCP (fsyncs)",
                f"save {duration(save)}, load {duration(load)}, async stall {duration(stall)}",
            )
        )
        apart = {key: tensor.clone() for key, tensor in tensors.items()}  # They refuse views.
        peers: dict[str, tuple[Any, Any]] = {
            "`torch.save`": (torch.save, torch.load),
            "safetensors": (safetensors.torch.save_file, safetensors.torch.load_file),
        }
        for name, (write, read) in peers.items():
            saved = seconds(lambda: write(apart, path))
            loaded = seconds(lambda: [tensors[key].copy_(t) for key, t in read(path).items()])
            self.notes.append(
                (f"{name} (no fsync)", f"save {duration(saved)}, load {duration(loaded)}")
            )
            discard(path)
        return save, stall, load

    def full_saves(self) -> float:
        def save() -> None:
            with self.attach(self.url) as checkpointer:
                checkpointer.save(0).result()

        peak = extra_memory(save)
        discard(self.url)
        self.notes.append(("Peak extra memory of a full save", size(peak)))
        return median_seconds(save, after=lambda: discard(self.url))

    def deltas(
        self, checkpointer: deltastore.Checkpointer, dcp_save: float, dcp_stall: float
    ) -> None:
        work, report, versions, gathers = self.work, self.report, [], []
        full = checkpointer.save(0).result()
        model = Workload(self.sizes, 16).model
        load = median_seconds(lambda: deltastore.load(model, self.url))
        follower, refreshes, peak = deltastore.Follower(model, self.url), [], 0
        follower.refresh()
        for number in range(1, DELTAS + 1):
            batches = [work.features() for _ in range(STEPS)]
            for batch in batches:
                (work.step if number == 1 else work.sparse_step)(batch)
            if number % 2:  # In turn, so neither finds rows that the other warmed.
                versions.append(checkpointer.save(number * STEPS).result())
            else:
                gathers.append(self.bare_gather(batches))
                peak = max(peak, extra_memory(lambda: checkpointer.save(number * STEPS).result()))
            refreshes.append(seconds(follower.refresh))
        stall, durable, written, rows = (
            statistics.median(getattr(version, name) for version in versions)
            for name in ("stall", "duration", "bytes", "rows")
        )
        report.faster("Stall of a delta save, against `dcp.async_save`", stall, dcp_stall, 50)
        report.within(
            "That stall, against a bare `index_select`", stall, statistics.median(gathers), 2
        )
        report.faster("Time until a delta is durable, against `dcp.save`", durable, dcp_save, 40)
        raw = sum(tensor.nbytes for tensor in work.tensors().values())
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
        chunks = list(next(self.url.glob("layers/2-*")).glob("*/weight/c.*"))
        ratio = versions[0].rows * 64 / sum(chunk.stat().st_size for chunk in chunks)
        report.target(
            "Lossless ratio on fp32 rows after 100 steps",
            f"{ratio:.3f}",
            "at least 1.17",
            ratio >= 1.17,
            "weights only",
        )
        self.notes.append(("A full save", f"{size(full.bytes)}, stall {duration(full.stall or 0)}"))
        self.notes.append(
            (
                "Peak extra memory of a delta save",
                f"{size(peak)}, beside a kept buffer of its rows' size",
            )
        )

    def bare_gather(self, batches: list[Any]) -> float:
        ids = torch.cat([batch.values().view(len(self.sizes), -1) for batch in batches], dim=1)
        unique = [torch.from_numpy(np.unique(row.numpy())) for row in ids]
        jobs = [
            (column, index, column.new_zeros((len(index), *column.shape[1:])))
            for columns, index in zip(self.work.columns(), unique, strict=True)
            for column in columns
        ]
        return seconds(lambda: [torch.index_select(c, 0, index, out=out) for c, index, out in jobs])

    def restores(self, checkpointer: deltastore.Checkpointer, dcp_load: float, full: float) -> None:
        report = self.report
        self.notes.append(
            ("Peak extra memory of a restore", size(extra_memory(checkpointer.restore)))
        )
        chain = median_seconds(checkpointer.restore)
        report.faster(
            f"Restore of a full layer and {DELTAS} deltas, against `dcp.load`", chain, dcp_load, 1
        )
        runs = []
        for _ in range(3):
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
        report.faster(
            "Restore after compaction, against `dcp.load`",
            median_seconds(checkpointer.restore),
            dcp_load,
            2,
        )

    def throughput(
        self, checkpointer: deltastore.Checkpointer, batches: list[Any], step: float
    ) -> None:
        """Compares the ten steps that follow a save, stall included, with the ten before it."""
        lost = []
        for _ in range(7):
            for _ in range(STEPS - 10):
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

    def limits(self) -> None:
        """What the disk and the codec can do, with nothing else in the way."""
        weights, path = (
            max((w for w, _ in self.work.columns()), key=len).numpy(),
            self.folder / "raw",
        )
        with open(path, "wb") as file:
            writing = seconds(
                lambda: [*map(file.write, [weights.data] * 3), os.fsync(file.fileno())]
            )
        self.notes.append(
            ("The disk: one file, written and fsynced", f"{size(3 * weights.nbytes / writing)}/s")
        )
        discard(path)
        blosc.use_threads, chunk = False, weights[: 1 << 16].reshape(-1).view(np.uint8)
        encode = partial(blosc.compress, chunk, b"zstd", 1, 1, 512 << 10, 4)
        decode = partial(blosc.decompress, encode(), chunk.copy())
        rates = [size(chunk.nbytes / median_seconds(action, 25)) for action in (encode, decode)]
        self.notes.append(("The codec, on one core", f"encodes {rates[0]}/s, decodes {rates[1]}/s"))

    def stock_tracker(self, batches: list[Any], step: float) -> None:
        """Last, because it cannot be removed."""
        before = self.lookups(batches * 3)
        tracker = self.work.model.init_torchrec_delta_tracker(DeltaTrackerConfig())
        cost = self.lookups([self.work.features() for _ in range(STEPS)]) - before
        read = duration(seconds(tracker.get_unique))
        self.notes.append(
            (
                "TorchRec's `ModelDeltaTracker`, ids only (stores nothing)",
                f"{cost / step:.1%} of the step, and {read} to list the ids of {STEPS} steps",
            )
        )
