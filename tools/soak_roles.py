"""The programs that share the soak's store. Each checks what it reads against the unbroken run."""

import contextlib
import math
import multiprocessing
import os
import random
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from soak_job import Job

from deltastore import (
    Checkpointer,
    ConflictError,
    DamagedStoreError,
    DeltaStore,
    DeltaStoreError,
    Follower,
    Version,
)

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["__main__", "torch._dynamo", "s3fs"])

COUNTS = (
    *("saves", "resumes", "resumes from a rollback", "resumes from the mirror", "erasures"),
    *("refreshes", "requests", "copies", "new mirrors", "versions checked", "repairs"),
    *("compactions", "prunes", "tags"),
)
TAGS = ("production", "best")


class Shared:
    """What the programs know of one store. It has no locks: a killed process would keep them."""

    def __init__(self, url: str, digests: list[tuple[int, int]], keep_last: int | None) -> None:
        self.url, self.store, self.digests, self.keep_last = url, f"{url}/store", digests, keep_last
        self.counts, self.in_call = (context.RawArray("Q", len(n)) for n in (COUNTS, ROLES))
        self.call_seconds = context.RawArray("d", len(ROLES))
        # The trainer's last save that resolved, and its last that was finite.
        self.number, self.good_step = context.RawValue("Q"), context.RawValue("Q")
        self.to_erase, self.erased = context.RawValue("Q"), context.RawValue("Q")
        self.nans_wanted, self.nans_made = context.RawValue("Q"), context.RawValue("Q")
        self.damage_seen, self.nothing_restores = context.RawValue("b"), context.RawValue("b")
        self.served = context.RawValue("Q")

    @property
    def mirror(self) -> str:
        return f"{self.url}/mirror-{self.count_of('new mirrors')}"

    def count(self, name: str) -> None:
        self.counts[COUNTS.index(name)] += 1

    def count_of(self, name: str) -> int:
        return int(self.counts[COUNTS.index(name)])

    @contextlib.contextmanager
    def call(self, role: "Role", name: str | None = None) -> Iterator[None]:
        """A call into deltastore may fail, but only with one of its own errors."""
        at = ROLES.index(role)
        self.in_call[at], started = 1, time.monotonic()
        try:
            yield
            self.call_seconds[at] = time.monotonic() - started
            if name is not None:
                self.count(name)
        except DeltaStoreError as error:
            self.damage_seen.value |= isinstance(error, DamagedStoreError)
            print(f"{time.strftime('%X')} {role.__name__}: {error!r}", flush=True)
            time.sleep(0.1)
        self.in_call[at] = 0

    def rest(self, role: "Role") -> None:
        """For longer than its calls take, so that the trainer gets its share of the machine."""
        time.sleep(random.uniform(0, min(3, 0.3 + 4 * self.call_seconds[ROLES.index(role)])))

    def check(self, job: Job, version: Version, erased: int) -> None:
        """`erased` is how many rows had been erased before the job restored that version."""
        assert bool(version.not_finite) == version.extra["ruined"], version
        if not version.not_finite:
            assert job.state_digest() == self.digests[version.step][1], f"{version} is wrong."
        job.check_visits(version.step, erased=erased, begun=self.to_erase.value)

    def restore_and_check(self, url: str, version: int | str | None, erased: int) -> None:
        with (job := Job(seed=1)).attach(url) as checkpointer:
            found = checkpointer.restore(version)
        if found is not None:
            self.check(job, found, max(erased, found.extra["erased"]))
            self.count("versions checked")

    def repair(self) -> None:
        """What the manual says to do after damage."""
        store, source = DeltaStore(self.store), self.mirror
        try:
            broken = store.repair(source=source if _has_versions(source) else None).broken
        except DamagedStoreError as error:
            self.nothing_restores.value = str(error).startswith("No version of")
            raise
        left = [each for each in store.versions() if each.number not in broken]
        self.nothing_restores.value = all(each.not_finite for each in left)
        if self.nothing_restores.value:  # A copy would drop the mirror's finite versions too.
            return
        for name, version in store.tags().items():
            if version.number in broken:
                store.untag(name)
        if broken:
            store.drop(*broken)


Role = Callable[[Shared], None]


def _has_versions(url: str) -> bool:
    with contextlib.suppress(DeltaStoreError):
        return bool(DeltaStore(url).versions())
    return False


def trainer(shared: Shared) -> None:
    """It starts again after any error but a failed save, as a scheduler would have it."""
    while True:
        job, anew = Job(seed=0), bool(shared.nothing_restores.value)
        with shared.call(trainer), job.attach(shared.store, shared.keep_last, anew) as checkpointer:
            step = _resume(shared, job, checkpointer)
            while step + 5 < len(shared.digests):
                step = _train_on(shared, job, checkpointer, step)
            raise SystemExit("The unbroken run has ended.")


def _resume(shared: Shared, job: Job, checkpointer: Checkpointer) -> int:
    try:
        return _resume_from_the_store(shared, job, checkpointer)
    except DamagedStoreError:
        if not shared.nothing_restores.value:
            raise
        return _start_from_the_mirror(shared, job, checkpointer)


def _resume_from_the_store(shared: Shared, job: Job, checkpointer: Checkpointer) -> int:
    found = checkpointer.restore()
    assert (found.number if found else 0) >= shared.number.value, "A version is lost."
    if found is None:
        return 0
    shared.check(job, found, shared.erased.value)
    if found.not_finite:
        return _go_back(shared, job, checkpointer)
    if found.step < shared.good_step.value:
        is_from_a_repair = found.restored_from is not None and found.stall is None
        assert is_from_a_repair, f"{found} is before the last acknowledged step."
        shared.count("resumes from a rollback")
    shared.count("resumes")
    shared.good_step.value = found.step
    return found.step


def _start_from_the_mirror(shared: Shared, job: Job, checkpointer: Checkpointer) -> int:
    """The mirror may be behind, also in its erasures."""
    found = checkpointer.restore(_last_finite(shared.mirror).number, source=shared.mirror)
    assert found is not None
    job.visits.weight[: shared.erased.value] = 0
    shared.check(job, found, shared.erased.value)
    shared.good_step.value = found.step
    checkpointer.save(found.step, extra={"ruined": False, "erased": shared.erased.value}).result()
    shared.count("resumes from the mirror")
    return found.step


def _go_back(shared: Shared, job: Job, checkpointer: Checkpointer) -> int:
    found = checkpointer.restore(_last_finite(shared.store).number)
    assert found is not None
    shared.check(job, found, shared.erased.value)
    assert found.step >= shared.good_step.value or shared.count_of("repairs"), found
    shared.good_step.value = found.step
    return found.step


def _last_finite(url: str) -> Version:
    finite = [each for each in DeltaStore(url).versions() if not each.not_finite]
    return max(finite, key=lambda each: (not each.abandoned, each.number))


def _train_on(shared: Shared, job: Job, checkpointer: Checkpointer, step: int) -> int:
    def save(step: int, ruined: bool) -> None:
        job.train(step, shared.erased.value)
        extra = {"ruined": ruined, "erased": shared.erased.value}
        try:
            shared.number.value = checkpointer.save(step, extra=extra).result().number
        except ConflictError:
            raise
        except DeltaStoreError as error:  # Its rows go into the next.
            print(f"{time.strftime('%X')} save: {error!r}", flush=True)
        else:
            shared.good_step.value = shared.good_step.value if ruined else step
            shared.count("saves")

    if shared.erased.value < (count := shared.to_erase.value):
        checkpointer.erase({"visits": range(shared.erased.value, count)})
        shared.erased.value = count
        shared.count("erasures")
    if shared.nans_made.value < shared.nans_wanted.value and shared.good_step.value:
        shared.nans_made.value += 1
        random.choice(list(job.trained.parameters())).data[0] = math.nan
        for later in range(1, random.randint(2, 5)):
            save(step + later, ruined=True)
        return _go_back(shared, job, checkpointer)
    save(step + 1, ruined=False)
    time.sleep(0.05)
    return step + 1


def server(shared: Shared) -> None:
    job = Job(seed=1)
    follower = Follower(job.model, shared.store)

    def serve() -> None:
        while True:
            with contextlib.suppress(DeltaStoreError), follower.lock:  # It refuses if mixed.
                if served := follower.version:
                    assert job.weights_digest() == shared.digests[served.step][0], served
                    erased = served.extra["erased"]
                    job.check_visits(served.step, erased=erased, begun=shared.to_erase.value)
                    shared.served.value = served.number
                    shared.count("requests")
            time.sleep(0.1)

    def end_process(failure: Any) -> None:
        traceback.print_exception(failure.exc_value)
        os._exit(1)

    threading.excepthook = end_process
    threading.Thread(target=serve, daemon=True).start()
    while True:
        with shared.call(server):
            if follower.refresh():
                shared.count("refreshes")
        shared.rest(server)


def mirror(shared: Shared) -> None:
    while True:
        with shared.call(mirror, "copies"):
            erased = shared.erased.value
            copy_to_mirror(shared)
            shared.restore_and_check(shared.mirror, None, erased)
        shared.rest(mirror)


def copy_to_mirror(shared: Shared) -> None:
    try:
        DeltaStore(shared.store).copy(shared.mirror)
    except ConflictError as error:
        if "name a new place" not in str(error) or not shared.count_of("repairs"):
            raise
        shared.count("new mirrors")  # A repair has made up a document that the mirror has.
        DeltaStore(shared.store).copy(shared.mirror)


def operator(shared: Shared) -> None:
    """Repairs once someone has reported damage, and otherwise restores versions at random."""
    store = DeltaStore(shared.store)
    while True:
        with shared.call(operator):
            if shared.damage_seen.value:
                shared.count("repairs")
                shared.repair()
                shared.damage_seen.value = False
            erased = shared.erased.value
            shared.restore_and_check(shared.store, random.choice(store.versions()).number, erased)
        shared.rest(operator)


def janitor(shared: Shared) -> None:
    """The commands that someone may run beside a job."""
    store = DeltaStore(shared.store)
    while True:
        with shared.call(janitor, "compactions"):
            store.compact()
        with shared.call(janitor, "tags"):  # The oldest are what a prune is about to drop.
            store.tag(random.choice(TAGS), random.choice(store.versions()[:3]).number)
        with shared.call(janitor, "prunes"):
            store.prune(keep_last=8)
        shared.rest(janitor)


ROLES: list[Role] = [trainer, server, mirror, operator, janitor]
