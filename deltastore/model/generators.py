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
    training, depth = get_generators(cuda=False), len(_set_aside)
    try:
        _set_aside.append(training)
        yield
    finally:
        set_generators(training)
        del _set_aside[depth:]


def training_generators() -> dict[str, Any]:
    """Right even for a save from a signal handler, which may come while a loader has them."""
    return get_generators() | next(iter(_set_aside), {})


def get_generators(*, cuda: bool = True) -> dict[str, Any]:
    version, words, gauss = random.getstate()
    state = {
        "python": [version, np.array(words, np.uint32), gauss],
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
    }
    if cuda and torch.cuda.is_initialized():
        # Counted from the current device, which may have another number after a restart.
        count, current = torch.cuda.device_count(), torch.cuda.current_device()
        state["cuda"] = [torch.cuda.get_rng_state((current + at) % count) for at in range(count)]
    return state


def set_generators(state: dict[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_available():
        count, current = torch.cuda.device_count(), torch.cuda.current_device()
        for at, device_state in enumerate(state["cuda"][:count]):
            torch.cuda.set_rng_state(device_state, (current + at) % count)
