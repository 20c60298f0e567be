"""Keeps a DataLoader's workers alive through the signal that asks a job to stop.

torchrun signals a rank's whole process group, and Slurm every process of a job. A worker that dies
of it makes its loader raise in the middle of a step, before the last save. Workers still end when
their loader ends them, or when their parent is gone.
"""

import gc
import importlib
import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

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
    os.setpgid(0, 0)
    for number in signals - {signal.SIGTERM}:
        signal.signal(number, signal.SIG_IGN)
    if signal.SIGTERM in signals:
        # torch is about to install a handler of its own, so the signal is blocked instead.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_end_if_parent_asks, daemon=True).start()
    (_originals.get(module) or importlib.import_module(module)._worker_loop)(*args)


def _end_if_parent_asks() -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        pass
    os._exit(0)


def _move_running_workers() -> None:
    """All that can be done for those from outside is to give each a process group of its own."""
    if not multiprocessing.active_children():
        return
    for each in gc.get_objects():
        if type(each).__name__.endswith("MultiProcessingDataLoaderIter"):
            for worker in getattr(each, "_workers", ()):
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
