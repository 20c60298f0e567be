"""Runs six programs on one store, kills them at random instants, and checks every version.

A trainer, a follower, a compactor, a pruner, a tagger and a mirror each have a process. A seventh,
which is never killed, trains the same model without a break. Version N must equal its step N.

With --faults, one job meets flipped bits, NaNs and full disks instead, with nobody to help it.
"""

import argparse
import collections
import contextlib
import multiprocessing
import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch
from soak_faults import soak_faults
from soak_job import Job

from deltastore import (
    ConflictError,
    DeltaStore,
    DeltaStoreError,
    Follower,
    NoStoreError,
    NotFoundError,
)

MOST_VERSIONS = 1_000_000
AHEAD = 6  # How far the trainer may get before the checker. Prunes keep more than that.
TAGS = ("production", "best", "old")

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["__main__", "torch._dynamo", "s3fs"])


class Shared:
    """Memory that outlives a kill. It has no locks, since a killed process would keep them."""

    def __init__(self, url: str) -> None:
        def numbers(count: int) -> Any:
            return context.RawArray("Q", count)

        self.url, self.mirror = f"{url}/store", f"{url}/mirror"
        self.weights, self.states = numbers(MOST_VERSIONS), numbers(MOST_VERSIONS)
        self.acknowledged, self.checked = context.RawValue("Q"), context.RawValue("Q")
        self.tagged, self.being_tagged = numbers(len(TAGS)), numbers(len(TAGS))
        self.in_call, self.finished, self.refused = (numbers(len(ROLES)) for _ in range(3))
        self.call_seconds = context.RawArray("d", len(ROLES))

    @contextlib.contextmanager
    def call(self, role: Callable[..., None], *expected: type[Exception]) -> Iterator[None]:
        """Counts a call into deltastore. The `expected` errors are those of a race that it lost."""
        at = ROLES.index(role)
        self.in_call[at], started = 1, time.monotonic()
        try:
            yield
            self.finished[at] += 1
            self.call_seconds[at] = time.monotonic() - started
        except expected:
            self.refused[at] += 1
        self.in_call[at] = 0

    def wait_for_a_bad_moment(self, at: int) -> None:
        """Most instants are harmless. This one is likely to be somewhere inside a call."""
        deadline = time.monotonic() + 0.5
        while not self.in_call[at] and time.monotonic() < deadline:
            time.sleep(0.001)
        time.sleep(random.uniform(0, self.call_seconds[at]))

    def check(self, url: str, version: int | str | None) -> None:
        job = Job(seed=1)
        with job.attach(url) as checkpointer:
            found = checkpointer.restore(version)
        assert found is None or job.state_digest() == self.states[found.number], (url, found)

    def check_newest_and_tagged(self, url: str) -> None:
        with contextlib.suppress(NoStoreError):
            for version in (None, *DeltaStore(url).tags()):
                self.check(url, version)


def trainer(shared: Shared) -> None:
    while True:
        job = Job(seed=0)
        # The last request of a killed trainer may reach a server after this one has started.
        with contextlib.suppress(ConflictError), job.attach(shared.url) as checkpointer:
            resumed = checkpointer.restore()
            step = resumed.number if resumed else 0
            assert step >= shared.acknowledged.value, "An acknowledged version is lost."
            while True:
                step += 1
                while not shared.states[step]:
                    time.sleep(0.01)
                job.train()
                with shared.call(trainer):
                    shared.acknowledged.value = checkpointer.save(step).result().number


def follower(shared: Shared) -> None:
    job = Job(seed=1)
    following = Follower(job.model, shared.url, version=random.choice([None, "production"]))

    def serve() -> None:
        while True:
            with contextlib.suppress(DeltaStoreError), following.lock:  # It refuses if mixed.
                served = following.version
                if served and job.weights_digest() != shared.weights[served.number]:
                    print(f"A request saw no whole version, but {served}.", flush=True)
                    os._exit(1)
            time.sleep(0.01)

    for _ in range(2):
        threading.Thread(target=serve, daemon=True).start()
    while True:
        with shared.call(follower, NotFoundError):
            following.refresh()
        time.sleep(0.02)


def compactor(shared: Shared) -> None:
    while True:
        with shared.call(compactor, NotFoundError):
            DeltaStore(shared.url).compact()
        time.sleep(random.uniform(0, 0.3))


def pruner(shared: Shared) -> None:
    while True:
        with shared.call(pruner):
            DeltaStore(shared.url).prune(keep_last=AHEAD + 2)
        time.sleep(random.uniform(0, 0.1))


def tagger(shared: Shared) -> None:
    store = DeltaStore(shared.url)
    while True:
        at = random.randrange(len(TAGS))
        found = store.tags().get(TAGS[at])
        number = found.number if found else 0
        assert number in (shared.tagged[at], shared.being_tagged[at]), "A tag is lost."
        if number:
            shared.check(shared.url, TAGS[at])
        shared.tagged[at] = number
        # The oldest are what a prune is about to drop.
        shared.being_tagged[at] = max(1, shared.acknowledged.value - random.randrange(AHEAD + 4))
        with shared.call(tagger, NotFoundError):
            shared.tagged[at] = store.tag(TAGS[at], shared.being_tagged[at]).number


def mirror(shared: Shared) -> None:
    while True:
        shared.check(shared.mirror, None)
        with shared.call(mirror):
            DeltaStore(shared.url).copy(shared.mirror)


ROLES = [trainer, follower, compactor, pruner, tagger, mirror]


def checker(shared: Shared) -> None:
    unbroken = Job(seed=0)
    for step in range(1, MOST_VERSIONS):
        unbroken.train()
        shared.weights[step], shared.states[step] = (
            unbroken.weights_digest(),
            unbroken.state_digest(),
        )
        if step > AHEAD:
            while shared.acknowledged.value < step - AHEAD:
                time.sleep(0.01)
            with torch.random.fork_rng([]):
                shared.check(shared.url, step - AHEAD)
            shared.checked.value = step - AHEAD


def soak(url: str, kills: int, interval: float) -> None:
    shared = Shared(url.rstrip("/"))
    running: dict[Callable[[Shared], None], BaseProcess] = {}
    killed, in_call = collections.Counter[int](), collections.Counter[int]()

    def start(role: Callable[[Shared], None]) -> None:
        running[role] = context.Process(target=role, args=(shared,), name=role.__name__)
        running[role].start()

    def stop(role: Callable[[Shared], None]) -> None:
        process = running.pop(role)
        process.kill()
        process.join()
        if process.exitcode != -9:
            raise SystemExit(f"The {process.name} failed, after {killed.total()} kills.")

    def wait(seconds: float) -> None:
        time.sleep(seconds)
        for role in [role for role, process in running.items() if not process.is_alive()]:
            stop(role)

    try:
        start(checker)
        start(trainer)
        while not shared.acknowledged.value:
            wait(0.1)
        for role in ROLES[1:]:
            start(role)
        for _ in range(kills):
            wait(random.uniform(0, 2 * interval))
            at = random.randrange(len(ROLES))
            shared.wait_for_a_bad_moment(at)
            stop(ROLES[at])
            killed[at] += 1
            in_call[at] += shared.in_call[at]
            shared.in_call[at] = 0
            start(ROLES[at])
        for role in ROLES:
            stop(role)
        while shared.checked.value < shared.acknowledged.value:
            wait(0.1)
    finally:
        for process in running.values():
            process.kill()
    DeltaStore(shared.url).copy(shared.mirror)
    for each in (shared.url, shared.mirror):
        shared.check_newest_and_tagged(each)
        assert DeltaStore(each).verify().ok, each
    print("           kills  inside a call  calls finished  races lost")
    for at, role in enumerate(ROLES):
        counts = f"{killed[at]:6} {in_call[at]:14} {shared.finished[at]:15} {shared.refused[at]:11}"
        print(f"{role.__name__:9} {counts}")
    print(f"{kills} kills. All {shared.checked.value} acknowledged versions were exact.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url", help="a new folder or S3 prefix, for the store and its mirror")
    parser.add_argument("--kills", type=int, default=2000, help="default: 2000")
    parser.add_argument("--interval", type=float, default=0.1, help="mean pause after a kill")
    parser.add_argument("--faults", type=int, metavar="N", help="in place of kills; local only")
    parser.add_argument("--keep-last", type=int, metavar="N", help="for the job under --faults")
    args = parser.parse_args()
    with contextlib.suppress(NoStoreError):
        DeltaStore(f"{args.url.rstrip('/')}/store").versions()
        parser.error(f"{args.url} has been used before. Name a new place.")
    if args.faults is None:
        soak(args.url, args.kills, args.interval)
    else:
        soak_faults(Path(args.url) / "store", args.faults, args.keep_last)


if __name__ == "__main__":
    main()
