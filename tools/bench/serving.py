"""How soon a server has what was published, and what its requests feel of a refresh."""

import statistics
import threading
import time
from pathlib import Path

import numpy as np
import torch

import deltastore
from bench.measuring import Report, duration, repeats, seconds
from bench.workloads import CRITEO, STEPS, Workload

INTERVAL = 0.01


def freshness(report: Report, folder: Path, scale: float) -> None:
    sizes = [max(3, int(rows * scale)) for rows in CRITEO]
    trainer, server, served = Workload(sizes, 16), Workload(sizes, 16), threading.Event()
    batch, latencies = server.features(), list[float]()
    follower = deltastore.Follower(server.model, folder / "stream")

    def lookup() -> None:
        with follower.lock, torch.no_grad():
            server.tables(batch).values()

    def lookups_until(done: threading.Event) -> list[float]:
        found = [seconds(lookup)]
        while not done.is_set():
            found.append(seconds(lookup))
        return found

    with deltastore.Publisher(trainer.model, folder / "stream", maintain=False) as publisher:
        publisher.publish(0).result()
        follower.refresh()
        quiet, locked = [seconds(lookup) for _ in repeats(2000)], []

        def train() -> None:
            for _ in repeats(STEPS):
                trainer.sparse_step(trainer.features())

        for step in repeats(10):  # A trainer would be on another machine, so it rests meanwhile.
            train()
            publisher.publish(step).result()
            done = threading.Event()
            thread = threading.Thread(target=lambda done=done: (follower.refresh(), done.set()))
            thread.start()
            latencies += lookups_until(done)
            thread.join()
            locked.append(follower.stats()["lock_seconds"])
        delays = []
        with deltastore.Follower(
            server.model, folder / "stream", interval=INTERVAL, on_refresh=lambda *_: served.set()
        ):
            for step in repeats(8):
                served.wait()
                served.clear()
                train()
                start = time.perf_counter()
                publisher.publish(step)
                served.wait()
                delays.append(time.perf_counter() - start)
    report.table("Serving the DLRM, with a delta every 100 steps", "Measure", "Result")
    report.row("From `publish` to served, polling every 10 ms", duration(statistics.median(delays)))
    report.row("A refresh holds the lock for", duration(statistics.median(locked)))
    for name, times in (("with no refresh", quiet), ("during refreshes", latencies)):
        middle, slow = map(float, np.percentile(times, [50, 99]))
        report.row(
            f"A batch's lookups {name}",
            f"median {duration(middle)}, 99th percentile {duration(slow)}",
        )
