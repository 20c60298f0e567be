"""The scan for changed rows, beside the least that reading the same bytes takes."""

import gc
import statistics
import subprocess
import sys
import tracemalloc
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

import deltastore
from bench.measuring import Report, discard, duration, repeats, seconds, timing
from bench.workloads import Workload
from deltastore.trackers import Scan

_FIRST_SCAN = """
import time, numpy as np, deltastore.store
start = time.perf_counter()
from deltastore.kernels import fingerprints
fingerprints([np.zeros((8, 16), np.float32), np.zeros(8, np.float32)])
print(time.perf_counter() - start)
"""


def against_a_read(
    checkpointer: deltastore.Checkpointer,
    tables: Sequence[Sequence[Tensor]],
    train: Callable[[], object],
) -> tuple[float, float]:
    """The read is the quicker of two reductions, on the same threads."""
    columns, scans, reads = [column for table in tables for column in table], [], []
    for _ in repeats(9):
        train()
        with timing(Scan, "run") as calls:
            checkpointer.save(0).result()
        scans.append(sum(calls))
        reads.append([seconds(lambda: list(map(f, columns))) for f in (torch.sum, torch.amax)])
    return statistics.median(scans), min(map(statistics.median, zip(*reads, strict=True)))


def by_width(report: Report, folder: Path, scale: float) -> None:
    header = ["Weights per row", "The scan", "A bare read", "Ratio", "Tracking, per row"]
    report.table("Scanning one table of 1 GiB, with 1.5% of its rows changed", *header)
    for dim in (16, 64, 128, 1024):
        rows = max(1000, int(scale * 2**28 / dim))
        work, url = Workload([rows], dim), folder / "store"
        with deltastore.Checkpointer(work.tables, url) as checkpointer:
            checkpointer.save(0).result()
        with deltastore.Checkpointer(work.tables, url) as checkpointer:
            tracemalloc.start()
            checkpointer.restore()
            gc.collect()
            held, _ = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            scan, read = against_a_read(
                checkpointer, work.columns(), lambda: work.touch(rows * 15 // 1000)
            )
        cells = duration(scan), duration(read), f"{scan / read:.2f}x", f"{held / rows:.1f} bytes"
        report.row(f"{dim:,}", *cells)
        discard(url)
    first = float(subprocess.check_output([sys.executable, "-c", _FIRST_SCAN]))
    print(f"\nLoading LLVM and compiling the kernel takes {duration(first)}, once per process.")
