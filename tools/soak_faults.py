"""The part of the soak in which a job meets flipped bits, NaNs and full disks, one at a time.

After each fault the job saves some more, and ends. A fresh one must then resume exactly.
"""

import collections
import contextlib
import logging
import math
import random
import resource
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from soak_job import Job

from deltastore import Checkpointer, DamagedStoreError, DeltaStore, DeltaStoreError, Follower

SAVES_AFTER_A_FAULT = 12
PAUSE = 0.05  # Between saves, for the maintenance.


class Run:
    """One start of the job. `digests` has its state at each step that it has tried to save."""

    def __init__(self, url: Path, keep_last: int | None, digests: dict[int, int]) -> None:
        self.url, self.digests, self.job = url, digests, Job(seed=len(digests))
        self.checkpointer: Checkpointer = self.job.attach(url, keep_last)
        self.step = 0

    def resume(self, version: int | None = None) -> None:
        found = self.checkpointer.restore(version)
        assert found is not None and self.job.state_digest() == self.digests[found.step], found
        self.step = found.step

    def save(self, count: int) -> None:
        for _ in range(count):
            self.job.train()
            self.step += 1
            self.digests[self.step] = self.job.state_digest()
            with contextlib.suppress(DeltaStoreError):  # Nobody is watching.
                self.checkpointer.save(self.step)
            time.sleep(PAUSE)


def flipped_bit(run: Run) -> None:
    """In any kind of object alike, and more often in a recent one."""
    while True:
        with contextlib.suppress(FileNotFoundError, IndexError):  # Maintenance has removed it.
            place = random.choice([*run.url.iterdir(), *[run.url / "layers"] * 4])
            found = [each for each in [place, *place.rglob("*")] if each.is_file()]
            found.sort(key=lambda each: each.stat().st_mtime)
            path = random.choice(found[-random.choice([10, 100, len(found)]) :])
            with path.open("r+b") as file:
                at = file.seek(random.choice(range(path.stat().st_size)))
                (byte,) = file.read(1)
                file.seek(at)
                file.write(bytes([byte ^ 1 << random.randrange(8)]))
            break
    run.save(SAVES_AFTER_A_FAULT)


def nan(run: Run) -> None:
    """Someone notices it long afterwards, and goes back to the last version before it."""
    last_good = run.step
    random.choice(list(run.job.model.parameters())).data[0] = math.nan
    run.save(SAVES_AFTER_A_FAULT)
    run.checkpointer.wait()
    found = [each for each in DeltaStore(run.url).versions() if not each.not_finite]
    assert found[-1].step == last_good, (found[-1], last_good)
    run.resume(found[-1].number)
    run.save(2)


def full_disk(run: Run) -> None:
    with no_file_larger_than(random.choice([0, 300, 5_000, 50_000])):
        run.save(random.randint(1, 5))
    run.save(SAVES_AFTER_A_FAULT)


@contextlib.contextmanager
def no_file_larger_than(size: int) -> Iterator[None]:
    """The kernel cuts writes short and then refuses them, as it does on a full disk."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


FAULTS: list[Callable[[Run], None]] = [flipped_bit, nan, full_disk, flipped_bit]


def soak_faults(url: Path, faults: int, keep_last: int | None) -> None:
    logging.getLogger("deltastore").setLevel("CRITICAL")
    digests, counts, repairs = dict[int, int](), collections.Counter[str](), 0
    follower, newest = Follower((server := Job(seed=1)).model, url), 0
    for number in range(faults + 1):
        run = Run(url, keep_last, digests)
        with run.checkpointer:
            if newest:
                run.resume()
                assert run.step == newest, "An acknowledged version is lost."
                follower.refresh()
                assert server.weights_digest() == run.job.weights_digest()
                try:
                    DeltaStore(url).versions()
                except DamagedStoreError:  # An old record, which the job had not seen.
                    assert DeltaStore(url).repair().rolled_back_to is None
                    repairs += 1
            run.save(random.randint(1, 5))
            if number < faults:
                run.checkpointer.wait()
                fault = FAULTS[number % len(FAULTS)]
                fault(run)
                counts[fault.__name__.replace("_", " ")] += 1
        newest = run.step
    print(", ".join(f"{name}: {count}" for name, count in counts.items()))
    print(f"{faults} faults, and every resume was exact. Old records to repair: {repairs}.")
