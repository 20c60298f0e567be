"""Thread pools for chunk I/O. Each lives for one operation, so none crosses a fork."""

import itertools
import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

from deltastore.errors import DeltaStoreError

T = TypeVar("T")
R = TypeVar("R")

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# More than the cores, because many wait for a server. Each holds a few chunks, so there is a cap.
THREADS = min(16, CORES + 6)
CONNECTIONS = 40
"""For small requests to a server, where only the number of round trips counts."""
_READERS = 24
_TASKS_AHEAD = 128


class Spread(Protocol):
    """Like `map`, on other processes. A task may run twice."""

    def __call__(
        self, function: Callable[[T], R], items: Iterable[T], /
    ) -> Generator[R, None, None]: ...


def on_executor(executor: Executor) -> Spread:
    def spread(function: Callable[[T], R], items: Iterable[T], /) -> Generator[R, None, None]:
        try:
            yield from in_order(executor, function, items, _TASKS_AHEAD)
        except DeltaStoreError:
            raise
        except Exception as error:
            raise DeltaStoreError(
                f"A compaction task failed ({type(error).__name__}: {error}). Check that every "
                "worker has deltastore and can reach the store, and run it again."
            ) from error

    return spread


def is_exiting() -> bool:
    """Whether the interpreter has stopped its thread pools, as it does before `atexit` runs."""
    return bool(sys.modules[ThreadPoolExecutor.__module__]._shutdown)


class _Pool(ThreadPoolExecutor):
    """At exit, it does the work on the caller's thread, so that a last save can still be made."""

    def submit(self, function: Callable[..., R], /, *args: Any, **kwargs: Any) -> Future[R]:
        if not is_exiting():
            return super().submit(function, *args, **kwargs)
        future: Future[R] = Future()
        try:
            future.set_result(function(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


def thread_pool(*, local: bool = False, threads: int = 0) -> ThreadPoolExecutor:
    """`local` work waits for no server, so it gets about one thread per core."""
    usual = min(THREADS, CORES + 1) if local else THREADS
    return _Pool(threads or usual, thread_name_prefix="deltastore-io")


def in_order(
    executor: Executor, function: Callable[[T], R], items: Iterable[T], ahead: int
) -> Generator[R, None, None]:
    """Like `executor.map`, but holds at most `ahead` items and results at a time."""
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) >= ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def map_in_threads(
    function: Callable[[T], R], items: Iterable[T], *, local: bool = False
) -> Generator[R, None, None]:
    """Maps on threads, in order. No call is still running once the generator is closed."""
    with thread_pool(local=local) as pool:
        yield from in_order(pool, function, items, THREADS)


def run_all(function: Callable[[T], R], items: Iterable[T], *, local: bool = False) -> list[R]:
    items = list(items)
    if len(items) <= 1:
        return list(map(function, items))
    return list(map_in_threads(function, items, local=local))


def run_in_stages(
    prepare: Callable[[T], Callable[[], None]], stages: Sequence[Sequence[T]], *, local: bool
) -> None:
    """Prepares items on threads, and calls what that returns once all earlier stages have ended."""

    def run(item: T, earlier: list[Future[None]]) -> None:
        finish = prepare(item)
        for future in earlier:  # They were queued first, so none waits for this thread.
            future.result()
        finish()

    if sum(map(len, stages)) == 1:
        return prepare(next(itertools.chain(*stages)))()
    pool, futures = thread_pool(local=local, threads=0 if local else _READERS), list[Future[None]]()
    try:
        earlier: list[Future[None]] = []
        for stage in stages:
            earlier = [pool.submit(run, item, earlier) for item in stage] or earlier
            futures += earlier
        for future in futures:
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)
