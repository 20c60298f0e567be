"""Keeps a DataLoader's workers alive through the signal that asks a job to stop.

torchrun signals a rank's whole process group, and Slurm every process of a job. A worker that dies
of it makes its loader raise in the middle of a step, before the last save. Workers still end when
their loader ends them, or when the trainer is gone.
"""

import gc
import importlib
import logging
import multiprocessing
import multiprocessing.synchronize
import multiprocessing.util
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from torch.utils.data._utils import signal_handling

log = logging.getLogger("deltastore")

# The modules in which loaders look up the function that a worker runs.
_MODULES = ("torch.utils.data._utils.worker", "torchdata.stateful_dataloader.stateful_dataloader")

_originals: dict[str, Callable[..., None]] = {}
_shields: list[Sequence[signal.Signals]] = []


def shield_loader_workers(signals: Sequence[signal.Signals]) -> Callable[[], None]:
    """Applies to the workers that are running and to those that start later. Returns the undo."""
    own = list(signals)

    def stop() -> None:
        _shields[:] = [each for each in _shields if each is not own]
        _patch_loaders()

    _shields.append(own)
    _patch_loaders()
    _move_running_workers()
    # At exit, multiprocessing sends its children SIGTERM and waits for them. This runs just before.
    multiprocessing.util.Finalize(None, _end_workers, exitpriority=0)
    return stop


def _patch_loaders() -> None:
    signals = {number for each in _shields for number in each}
    for name in _MODULES:
        module: Any = sys.modules.get(name)
        if module is not None:
            original = _originals.setdefault(name, module._worker_loop)
            module._worker_loop = partial(_run_worker, name, signals) if signals else original


def _run_worker(module: str, signals: set[signal.Signals], *args: Any) -> None:
    """Runs in the worker, forked or spawned."""
    done = next(each for each in args if isinstance(each, multiprocessing.synchronize.Event))
    set_torchs_handlers = signal_handling._set_worker_signal_handlers

    def end_if_loader_has_ended() -> None:
        if done.is_set():
            os._exit(0)

    def handle(*_: object) -> None:
        """On another thread, because this one may be holding the event's lock."""
        threading.Thread(target=end_if_loader_has_ended, daemon=True).start()

    def set_handlers() -> None:
        """A subprocess of the dataset's would inherit a blocked or ignored signal, but not this."""
        set_torchs_handlers()
        for number in signals:
            signal.signal(number, handle)

    os.setpgid(0, 0)
    set_handlers()
    signal_handling._set_worker_signal_handlers = set_handlers  # The loop is about to call it.
    loop = _originals.get(module) or importlib.import_module(module)._worker_loop
    trainer = multiprocessing.parent_process()
    if trainer is not None and trainer.pid != os.getppid():
        # The loop would end with the fork server, which the signal kills. Watch the trainer.
        loop.__globals__["ManagerWatchdog"] = lambda: trainer
    loop(*args)


def _end_workers() -> None:
    for iterator in _iterators_with_workers():
        iterator._workers_done_event.set()


def _move_running_workers() -> None:
    """All that can be done for those from outside is to give each a process group of its own."""
    for iterator in _iterators_with_workers():
        for worker in iterator._workers:
            try:
                os.setpgid(worker.pid, worker.pid)
            except ProcessLookupError:
                pass  # It has ended.
            except PermissionError:
                log.warning(
                    "A loader's workers were spawned before the Checkpointer was made, so a "
                    "signal will kill them before the last save. Start the loader afterwards."
                )
                return


def _iterators_with_workers() -> Iterator[Any]:
    if multiprocessing.active_children():
        for each in gc.get_objects():
            is_iterator = type(each).__name__.endswith("MultiProcessingDataLoaderIter")
            if is_iterator and hasattr(each, "_workers"):
                yield each
