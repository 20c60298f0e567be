"""Runs a trainer, a server, a mirror and maintenance on one store, through one fault after another.

Whatever any of them reads must equal an unbroken run at that step, and the trainer must always get
back to saving. A store lives through some of the faults. Then all that it and its mirror hold is
checked, and the next store begins. They take turns at default settings, at `keep_last=3`, and at
having a janitor who compacts, tags and prunes.
"""

import argparse
import collections
import contextlib
import logging
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from pathlib import Path

import fsspec
from soak_faults import Mount, Network, flip_a_bit
from soak_job import Job
from soak_roles import COUNTS, ROLES, Role, Shared, context, copy_to_mirror, janitor, trainer

from deltastore import DeltaStore

PATIENCE = 120  # Seconds.


def unbroken_run(steps: int) -> list[tuple[int, int]]:
    job, digests = Job(seed=0), list[tuple[int, int]]()
    for step in range(1, steps):
        digests.append((job.weights_digest(), job.state_digest()))
        job.train(step, erased=0)
    return digests


@contextlib.contextmanager
def log_through_a_pipe(log: Path) -> Iterator[str]:
    """A process whose disk is full could not write to the file itself."""
    os.mkfifo(pipe := log.with_suffix(".pipe"))
    with log.open("w") as file, subprocess.Popen(["cat", pipe], stdout=file), pipe.open("w"):
        yield str(pipe)


def run_role(role: Role, shared: Shared, log: str) -> None:
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(log, os.O_WRONLY), stream.fileno())
    logging.basicConfig(format=f"%(asctime)s {role.__name__} logs: %(message)s", datefmt="%X")
    role(shared)


class Life:
    """The programs of one store, and the faults that they meet."""

    def __init__(self, shared: Shared, roles: list[Role], place: Mount | Network, log: str) -> None:
        self.shared, self._roles, self._place, self._log = shared, roles, place, log
        self._running: dict[Role, BaseProcess] = {}
        self.counts = collections.Counter[str]()

    def run(self, faults: int, interval: float) -> None:
        shared = self.shared
        kinds = [self.kill] * 4 + [self.flipped_bit, self.nan, self.outage, self.erasure]
        kinds += [self.full_disk] if isinstance(self._place, Mount) else []
        try:
            self._start(trainer)
            self._wait_for("a first save", lambda: shared.number.value)
            for role in self._roles[1:]:
                self._start(role)
            self._wait_for("a first copy", lambda: shared.count_of("copies"))
            schedule = (kinds * faults)[:faults]
            for fault in random.sample(schedule, faults):
                self._note(fault.__name__)
                fault()
                self.counts[f"fault: {fault.__name__.replace('_', ' ')}"] += 1
                time.sleep(random.uniform(0, 2 * interval))
                if random.random() < 0.4:  # Otherwise the next fault comes on top of this one.
                    self._wait_for_a_save()
            self._wait_for("the erasures", lambda: shared.erased.value == shared.to_erase.value)
            self._wait_for("the NaNs", lambda: shared.nans_made.value == shared.nans_wanted.value)
            self._wait_for_a_save()
            last = shared.number.value
            self._wait_for("the server", lambda: shared.served.value >= last)
            for role in self._roles:
                self._stop(role)
        finally:
            for process in self._running.values():
                process.kill()
        self._check_all()

    def kill(self) -> None:
        """Most instants are harmless. This one is likely to be somewhere inside a call."""
        role = random.choice([trainer, *self._roles])
        at, deadline = ROLES.index(role), time.monotonic() + 0.3
        while not self.shared.in_call[at] and time.monotonic() < deadline:
            time.sleep(0.001)
        time.sleep(random.uniform(0, min(0.2, self.shared.call_seconds[at])))
        self._stop(role)
        self._note(f"killed the {role.__name__}")
        self.shared.in_call[at] = 0
        self._start(role)

    def flipped_bit(self) -> None:
        self._note(flip_a_bit(self.shared.store))

    def nan(self) -> None:
        self.shared.nans_wanted.value += 1

    def erasure(self) -> None:
        self.shared.to_erase.value += 1

    def outage(self) -> None:
        with self._place.outage():
            time.sleep(random.choice([0.001, 0.01, 0.1, 0.5]))

    def full_disk(self) -> None:
        """The kernel cuts the trainer's writes short and then refuses them, as a full disk does."""
        pid, unlimited = self._running[trainer].pid, resource.RLIM_INFINITY
        assert pid is not None
        with contextlib.suppress(ProcessLookupError):
            size = random.choice([0, 300, 5_000, 50_000])
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, unlimited))
            time.sleep(random.uniform(0, 0.3))
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))

    def _check_all(self) -> None:
        shared = self.shared
        shared.count("repairs")
        shared.repair()
        copy_to_mirror(shared)
        for url in (shared.store, shared.mirror):
            store = DeltaStore(url)
            assert store.verify().ok, store.verify().problems
            numbers = [version.number for version in store.versions()]
            for number in numbers if url == shared.store else numbers[-3:]:
                shared.restore_and_check(url, number, shared.erased.value)

    def _wait_for_a_save(self) -> None:
        count = self.shared.count_of("saves")
        self._wait_for("a save", lambda: self.shared.count_of("saves") > count)

    def _wait_for(self, what: str, has_happened: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not has_happened():
            assert time.monotonic() < deadline, f"Gave up waiting for {what}."
            for role in [role for role, each in self._running.items() if not each.is_alive()]:
                self._stop(role)
            time.sleep(0.01)

    def _start(self, role: Role) -> None:
        self._running[role] = context.Process(target=run_role, args=(role, self.shared, self._log))
        self._running[role].start()

    def _stop(self, role: Role) -> None:
        process = self._running.pop(role)
        process.kill()
        process.join()
        assert process.exitcode == -9, f"The {role.__name__} failed."

    def _note(self, text: str) -> None:
        with open(self._log, "w") as log:
            print(time.strftime("%X"), "FAULT", text, file=log)


def soak(place: Mount | Network, faults: int, per_store: int, interval: float) -> bool:
    digests = unbroken_run(200 + 40 * min(faults, per_store))
    totals, failed, logs = collections.Counter[str](), 0, Path(tempfile.mkdtemp(prefix="soak-"))
    for number, done in enumerate(range(0, faults, per_store)):
        shared = Shared(f"{place.url}/{number}", digests, keep_last=[None, 3, None][number % 3])
        roles = [role for role in ROLES if role is not janitor or number % 3 == 2]
        with log_through_a_pipe(log := logs / f"{number}.log") as pipe:
            life = Life(shared, roles, place, pipe)
            try:
                life.run(min(per_store, faults - done), interval)
            except Exception:
                failed += 1
                print(f"Store {number} FAILED. See {log}.\n{traceback.format_exc()}", flush=True)
            else:
                fs, path = fsspec.url_to_fs(shared.url, use_listings_cache=False)
                fs.rm(path, recursive=True)
        totals += life.counts
        totals.update({name: shared.count_of(name) for name in COUNTS})
        print(f"{time.strftime('%X')} Store {number} is done, after {life.counts.total()} faults.")
    for name, count in totals.items():
        print(f"{name:26} {count:7,}")
    print(f"{failed} stores failed." if failed else f"{faults} faults, and nothing was wrong.")
    return not failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url", help="a new folder, or a new S3 prefix at $AWS_ENDPOINT_URL")
    parser.add_argument("--faults", type=int, default=5000, help="default: 5000")
    parser.add_argument("--per-store", type=int, default=100, help="faults per store")
    parser.add_argument("--interval", type=float, default=0.05, help="mean pause after a fault")
    args = parser.parse_args()
    logging.getLogger("deltastore").setLevel("CRITICAL")
    place: Mount | Network
    if args.url.startswith("s3://"):
        if not os.environ.get("AWS_ENDPOINT_URL", "").startswith("http://"):
            parser.error("Set AWS_ENDPOINT_URL to the http:// address of a server of your own.")
        place = Network(args.url.rstrip("/"), os.environ["AWS_ENDPOINT_URL"])
    else:
        place = Mount(args.url)
    fs, path = fsspec.url_to_fs(place.url)
    if fs.exists(f"{path}/0"):
        parser.error(f"{args.url} has been used before. Name a new place.")
    sys.exit(not soak(place, args.faults, args.per_store, args.interval))


if __name__ == "__main__":
    main()
