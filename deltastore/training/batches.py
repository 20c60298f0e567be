"""An iterator over a loader that can resume after the last batch that was trained."""

import contextlib
import copy
import itertools
import logging
import random
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, Generic, Self, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from deltastore.errors import InvalidInputError
from deltastore.model import get_generators, set_generators

T = TypeVar("T")
log = logging.getLogger("deltastore")


class Batches(Generic[T]):
    """Runs through `loader` for `epochs` epochs, or for ever with None. Pass it in `state=`.

    A train pipeline reads ahead, so call `trained()` after each step: the saved position counts
    those calls. The loader gets random generators of its own, seeded by `seed` and the epoch, so
    that its order does not depend on when it is read. A loader with `state_dict` resumes through
    that. Any other is read again from the start of the epoch, up to the position.
    """

    def __init__(self, loader: Iterable[T], *, epochs: int | None = 1, seed: int = 0) -> None:
        self._loader: Any = loader
        self._epochs = epochs
        self._stateful = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
        self._iterator: Iterator[T] | None = None
        self._generators: dict[str, Any] = {}
        self._ahead: deque[dict[str, Any]] = deque()
        self._read = self._trained = {"seed": seed, "epoch": 0, "batches": 0}

    @property
    def epoch(self) -> int:
        """That of the last batch trained, counted from 0."""
        return self._trained["epoch"]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        while self._epochs is None or self._read["epoch"] < self._epochs:
            with self._own_generators():
                if self._iterator is None:
                    self._iterator = self._start()
                batches = list(itertools.islice(self._iterator, 1))
            place = {key: self._read[key] for key in ("seed", "epoch", "batches")}
            if batches:
                self._read = {**place, "batches": place["batches"] + 1, **self._loader_state()}
                self._ahead.append(self._read)
                return batches[0]
            if not place["batches"]:
                break
            self._iterator, self._read = None, {**place, "epoch": place["epoch"] + 1, "batches": 0}
        raise StopIteration

    def trained(self) -> None:
        """Says that the oldest batch handed out has now been trained on."""
        if not self._ahead:
            raise InvalidInputError("trained() was called more often than batches were read.")
        self._trained = self._ahead.popleft()

    def state_dict(self) -> dict[str, Any]:
        if len(self._ahead) > 8 and not self._trained["batches"]:
            log.warning("Batches.trained() was never called, so a resume starts from the top.")
        return {**self._trained, "ranks": _world_size()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["ranks"] != _world_size():
            log.warning(
                "The loader's position was saved on %d ranks. On %d, the rest of this epoch may "
                "skip or repeat samples.",
                *(state["ranks"], _world_size()),
            )
        self._read = self._trained = state
        self._iterator = None
        self._ahead.clear()

    def _start(self) -> Iterator[T]:
        place, loader = self._read, self._loader
        rank = dist.get_rank() if _world_size() > 1 else 0
        seeds = np.random.SeedSequence([place["seed"], place["epoch"]]).generate_state(2 + rank)
        shared, seed = int(seeds[0]), int(seeds[-1])
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        samplers: list[Any] = [
            getattr(loader, "sampler", None),
            getattr(loader, "batch_sampler", None),
        ]
        samplers.append(getattr(samplers[1], "sampler", None))
        for part in (loader, getattr(loader, "dataset", None), *samplers):
            if part is not None and hasattr(part, "set_epoch"):
                part.set_epoch(place["epoch"])
            if isinstance(generator := getattr(part, "generator", None), torch.Generator):
                generator.manual_seed(shared)  # Ranks may slice one permutation between them.
        if getattr(loader, "persistent_workers", False):
            loader._iterator = None  # Their generators would carry one epoch into the next.
        if "loader" in place:
            loader.load_state_dict(place["loader"])
        iterator: Iterator[T] = iter(loader)
        if "loader" in place:
            set_generators(place["generators"])  # type: ignore[arg-type]
        else:
            deque(itertools.islice(iterator, place["batches"]), maxlen=0)
        return iterator

    def _loader_state(self) -> dict[str, Any]:
        if not self._stateful:
            return {}
        return {"loader": copy.deepcopy(self._loader.state_dict()), "generators": self._generators}

    @contextlib.contextmanager
    def _own_generators(self) -> Iterator[None]:
        training = get_generators(cuda=False)
        try:
            if self._generators:
                set_generators(self._generators)
            yield
        finally:
            self._generators = get_generators(cuda=False)
            set_generators(training)


def _world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
