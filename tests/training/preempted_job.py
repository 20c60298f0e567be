"""Trains on a loader with workers until it is told to stop. Started by test_preemption.py."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from deltastore import Batches
from tests.support.plain import Job


def main(folder, name, start):
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    rank, job = os.environ.get("RANK", "0"), Job()
    loader = DataLoader(range(40), num_workers=2, multiprocessing_context=start)
    batches = Batches(loader, epochs=None)
    options = {"state": {"batches": batches}, "handle_signals": [signal.Signals[name]]}
    with job.attach(folder / "store", **options) as checkpointer:
        for step, batch in enumerate(batches, 1):
            job.train(int(batch))
            batches.trained()
            if step == 3:
                (folder / f"started-{rank}").touch()
                time.sleep(2)  # The signal comes now, and a worker that it kills would raise here.
            # Not at each step, so that it needs more batches than the workers had ready.
            if (step % 15 == 0 and checkpointer.stop_requested()) or step == 10_000:
                checkpointer.save(step)
                break
    torch.save([step, job.state()], folder / f"last-{rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
