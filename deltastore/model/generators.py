"""The global random generators of Python, NumPy and torch."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

_set_aside: list[dict[str, Any]] = []


@contextlib.contextmanager
def generators_set_aside() -> Iterator[None]:
    """Lends the CPU's generators to a loader, and then gives training's back."""
    training, depth = get_generators(devices=False), len(_set_aside)
    try:
        _set_aside.append(training)
        yield
    finally:
        set_generators(training)
        del _set_aside[depth:]


def training_generators() -> dict[str, Any]:
    """Right even for a save from a signal handler, which may come while a loader has them."""
    return get_generators() | next(iter(_set_aside), {})


def get_generators(*, devices: bool = True) -> dict[str, Any]:
    """Those of the devices go under their type's name, such as "cuda"."""
    version, words, gauss = random.getstate()
    state = {
        "python": [version, np.array(words, np.uint32), gauss],
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
    }
    kind = torch.accelerator.current_accelerator() if devices else None
    module = torch.get_device_module(kind) if kind else None
    if kind and module and getattr(module, "is_initialized", module.is_available)():
        state[kind.type] = [module.get_rng_state(device) for device in _devices(kind.type)]
    return state


def set_generators(state: dict[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    kind = torch.accelerator.current_accelerator()
    if kind and kind.type in state and torch.accelerator.is_available():
        for device, device_state in zip(_devices(kind.type), state[kind.type], strict=False):
            torch.get_device_module(kind).set_rng_state(device_state, device)


def _devices(kind: str) -> list[torch.device]:
    """Counted from the current device, which may have another number after a restart."""
    count, current = torch.accelerator.device_count(), torch.accelerator.current_device_index()
    return [torch.device(kind, (current + at) % count) for at in range(count)]
