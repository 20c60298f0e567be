"""Clocks, memory, and the table that the results go into."""

import contextlib
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

Note = tuple[str, str]

COMPACT = """
import sys, time, deltastore
from bench.measuring import memory
store, start = deltastore.DeltaStore(sys.argv[1]), time.perf_counter()
store.compact()
print(time.perf_counter() - start, memory("VmHWM"))
"""
most_repeats = 1_000_000
"""A smoke test lowers it: its figures mean nothing, and only show that the benchmark runs."""


def python(*arguments: object) -> list[float]:
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, check=True, capture_output=True, cwd=Path(__file__).parents[1])
    return [float(word) for word in done.stdout.split()] if arguments[0] == "-c" else []


def repeats(count: int) -> range:
    return range(min(count, most_repeats))


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


@contextlib.contextmanager
def timing(owner: type, *methods: str) -> Iterator[list[float]]:
    """Collects the seconds of each call of those methods."""
    calls: list[float] = []

    def timed(original: Callable[..., object]) -> Callable[..., object]:
        def call(*arguments: object) -> object:
            started = time.perf_counter()
            result = original(*arguments)
            calls.append(time.perf_counter() - started)
            return result

        return call

    with contextlib.ExitStack() as patches:
        for name in methods:
            patches.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        yield calls


def median_seconds(
    action: Callable[[], object], runs: int = 3, after: Callable[[], object] = lambda: None
) -> float:
    return statistics.median((seconds(action), after())[0] for _ in repeats(runs))


def in_turn(
    ours: Callable[[], object],
    theirs: Callable[[], object],
    runs: int,
    before: Callable[[], object] = lambda: None,
) -> tuple[float, float]:
    """Two medians. A shared machine's speed drifts by the minute, so the runs alternate."""
    pairs = [[(before(), seconds(action))[1] for action in (ours, theirs)] for _ in repeats(runs)]
    return statistics.median(p[0] for p in pairs), statistics.median(p[1] for p in pairs)


def evict(folder: Path) -> None:
    """Drops a folder's files from the page cache."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def discard(*paths: Path) -> None:
    """Leaves no dirty page behind, for the next measurement's fsync to pay for."""
    for path in paths:
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    os.sync()


def memory(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) << 10 if found else 0


def extra_memory(action: Callable[[], object]) -> int:
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = memory("VmRSS")
    action()
    return memory("VmHWM") - before


def duration(value: float) -> str:
    return f"{value:.2f} s" if value >= 1 else f"{value * 1000:.3g} ms"


def size(value: float) -> str:
    return f"{value / 1e9:.2f} GB" if value >= 1e9 else f"{value / 1e6:.3g} MB"


@dataclass
class Report:
    """Prints Markdown as the results come. The rest is kept for the plots."""

    curves: dict[str, dict[float, float]] = field(default_factory=dict)
    against_dcp: dict[str, tuple[float, float, Callable[[float], str]]] = field(
        default_factory=dict
    )

    def table(self, title: str, *header: str) -> None:
        print(f"\n### {title}\n")
        self.row(*header)
        print("|" + "---|" * len(header))

    def row(self, *cells: str) -> None:
        print(f"| {' | '.join(cells)} |", flush=True)

    def result(self, measure: str, result: str, figures: str = "") -> None:
        self.row(measure, f"**{result}**", figures)

    def faster(self, measure: str, ours: float, theirs: float) -> None:
        self.result(measure, f"{theirs / ours:.3g}x as fast", _against(ours, theirs))

    def within(self, measure: str, ours: float, theirs: float) -> None:
        self.result(measure, f"{ours / theirs:.2f}x as long", _against(ours, theirs))


def _against(ours: float, theirs: float) -> str:
    return f"{duration(ours)} against {duration(theirs)}"
