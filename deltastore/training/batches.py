"""An iterator over a loader that can resume after the last batch that was trained."""

import contextlib
import copy
import itertools
import logging
import numbers
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, Self, TypeVar, cast

import torch.distributed as dist

from deltastore.errors import InvalidInputError
from deltastore.model import (
    Stateful,
    generator_state,
    generators_set_aside,
    get_generators,
    set_generators,
)
from deltastore.store import to_count
from deltastore.training.loaders import (
    batch_digest,
    describe_loader,
    keeps_its_position,
    length_of,
    own_generators,
    seed_epoch,
)

T = TypeVar("T")
log = logging.getLogger("deltastore")

_Position = dict[str, Any]
"""Where a `Batches` stands. It is the `state_dict`, so its keys are stored.

    seed, epoch, batches    So many batches of that epoch have been read.
    digest                  Of the last of them.
    own                     The loader's own generators, at the point from which a resume reads on.
    loader, generators      For a loader with `state_dict`: that, and the global generators.
    last_epoch              Set between two epochs: the one that has ended.
"""


class _NoLengthError(InvalidInputError, TypeError):
    """Also a TypeError, which is how `list` and progress bars learn that there is no length."""


class Batches(Generic[T]):
    """Runs through `loader` for `epochs` epochs, or for ever with None. Pass it in `state=`.

    A train pipeline reads ahead, so call `trained()` after each step: the saved position counts
    those calls. The loader gets random generators of its own, seeded by `seed` and the epoch, so
    that its order does not depend on when it is read. A loader with `state_dict` resumes through
    that. Any other is read again from the start of the epoch, up to the position. Where a resume
    may not give the batches of an unbroken run, a warning says why.
    """

    def __init__(self, loader: Iterable[T], *, epochs: int | None = 1, seed: int = 0) -> None:
        iterable = isinstance(loader, Iterable) or hasattr(loader, "__getitem__")
        if not iterable or isinstance(loader, type) or getattr(loader, "ndim", None) == 0:
            raise InvalidInputError(f"loader must be iterable, and not a {type(loader).__name__}.")
        self._loader: Any = loader
        self._epochs = None if epochs is None else to_count(epochs, "epochs")
        self._stateful = keeps_its_position(loader)
        self._iterator: Iterator[T] | None = None
        self._own: dict[str, Stateful] = {}
        self._generators: dict[str, Any] = {}
        self._read: _Position = {"seed": _to_seed(seed), "epoch": 0, "batches": 0}
        self._trained = self._read
        self._ahead: deque[_Position] = deque()  # After each batch that is read and not trained.
        self._read_ahead: int | None = None  # How many there were at the first `trained()`.
        self._lagging = False  # Whether there were more at the last.
        self._warned_of_trained = False
        self._resuming = self._has_ended = False

    @property
    def epoch(self) -> int:
        """That of the last batch trained, counted from 0."""
        return cast(int, self._trained.get("last_epoch", self._trained["epoch"]))

    def __len__(self) -> int:
        """The number of batches in all epochs, those before a resume included."""
        per_epoch = length_of(self._loader)
        if self._epochs is None or per_epoch is None:
            raise _NoLengthError("Batches has a length only if its loader has, and epochs is set.")
        return self._epochs * per_epoch

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Self:
        if self._has_ended:
            self._has_ended = False
            log.warning(
                "These Batches have run through all their epochs, so another loop gets none. "
                "Pass epochs=, and loop once over them or over by_epoch()."
            )
        return self

    def __next__(self) -> T:
        while self._has_epochs_left():
            for batch in self._read_one():
                return batch
            if not self._read["batches"]:
                break  # The loader is empty.
            self._read = self._start_of_next_epoch()
        self._has_ended = True
        raise StopIteration

    def by_epoch(self) -> Iterator[tuple[int, Iterator[T]]]:
        """Yields the number of each epoch that is left, and an iterator over its batches.

        A save after an epoch's inner loop resumes with the next epoch. One inside it resumes with
        the rest of that epoch, even if no batch is left, so that what follows the loop still runs.
        After a `break`, the epoch ends only when the outer loop goes on.
        """
        while self._has_epochs_left():
            epoch = self._read["epoch"]
            yield epoch, self._rest_of(epoch)
            if self._read["epoch"] == epoch:  # The caller has left the inner loop early.
                self._end_epoch()

    def trained(self) -> None:
        """Says that the oldest batch handed out has now been trained on."""
        if not self._ahead:
            raise InvalidInputError("trained() was called more often than batches were read.")
        untrained = self._count_untrained()
        self._read_ahead = self._read_ahead or untrained
        self._lagging = untrained > self._read_ahead
        self._trained = self._ahead.popleft()
        self._pass_ended_epochs()

    def state_dict(self) -> dict[str, Any]:
        untrained = self._count_untrained()
        if (self._lagging or untrained > (self._read_ahead or 1)) and not self._warned_of_trained:
            self._warned_of_trained = True
            log.warning(
                "Batches.trained() was %s, so a resume will repeat the last %d batches. Call it "
                "once for every batch.",
                "never called" if self._read_ahead is None else "left out in some steps",
                untrained,
            )
        return {**self._trained, "ranks": _world_size(), "about": describe_loader(self._loader)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not _is_state(state):
            raise InvalidInputError("state must come from Batches.state_dict().")
        position = {key: value for key, value in state.items() if key not in ("ranks", "about")}
        difference = _difference(state, describe_loader(self._loader))
        if difference:
            log.warning(
                "The loader's position was saved %s, so the rest of this epoch may skip or repeat "
                "samples.",
                difference,
            )
            position.pop("digest", None)  # It would only say the same again.
        if not self._stateful:
            position.pop("loader", None)
        self._read = self._trained = position
        self._iterator, self._resuming, self._lagging = None, True, False
        self._has_ended = False
        self._ahead.clear()

    def _load_on_other_ranks(self, state: dict[str, Any]) -> None:
        """Rank 0's count of batches serves any world size. A loader's own state does not."""
        if "loader" in state:
            log.warning("The world size has changed, so the loader's state is not restored.")
        else:
            self.load_state_dict({key: value for key, value in state.items() if key != "own"})

    def _count_untrained(self) -> int:
        return sum(position["batches"] > 0 for position in self._ahead)

    def _has_epochs_left(self) -> bool:
        return self._epochs is None or self._read["epoch"] < self._epochs

    def _rest_of(self, epoch: int) -> Iterator[T]:
        while self._read["epoch"] == epoch:
            batches = self._read_one()
            if not batches:
                self._end_epoch()
            yield from batches

    def _end_epoch(self) -> None:
        self._read = self._start_of_next_epoch()
        self._ahead.append(self._read)
        self._pass_ended_epochs()

    def _pass_ended_epochs(self) -> None:
        while self._ahead and not self._ahead[0]["batches"]:
            self._trained = self._ahead.popleft()

    def _start_of_next_epoch(self) -> _Position:
        self._iterator, epoch = None, self._read["epoch"]
        position = {"seed": self._read["seed"], "epoch": epoch + 1, "batches": 0}
        return position | {"last_epoch": epoch, "own": self._own_states()}

    def _read_one(self) -> list[T]:
        """The epoch's next batch, or nothing at its end."""
        with self._loaders_generators():
            if self._iterator is None:
                self._iterator = self._start()
            batches = list(itertools.islice(self._iterator, 1))
        if batches:
            position = {key: self._read[key] for key in ("seed", "epoch", "batches", "own")}
            position["batches"] += 1
            if self._stateful:
                position["loader"] = copy.deepcopy(self._loader.state_dict())
                position |= {"generators": self._generators, "own": self._own_states()}
            else:
                position["digest"] = batch_digest(batches[0])
            self._read = position
            self._ahead.append(position)
        return batches

    def _start(self) -> Iterator[T]:
        """Brings the loader to the position."""
        position, loader = self._read, self._loader
        rank = dist.get_rank() if _world_size() > 1 else 0
        self._find_own_generators()
        if self._resuming:
            self._set_own_states(position)
        # Before `set_epoch`, which may seed them or make new ones.
        self._read, self._resuming = {**position, "own": self._own_states()}, False
        seed_epoch(loader, position["seed"], position["epoch"], rank)
        self._find_own_generators()
        if "loader" not in position:
            return self._replayed(iter(loader), position)
        if getattr(loader, "num_workers", 0):
            log.warning(
                "The loader resumes through its state_dict, which lacks the random generators of "
                "its workers. If the dataset draws random numbers, as for negatives, the rest of "
                "this epoch differs from an unbroken run. A plain DataLoader resumes exactly."
            )
        loader.load_state_dict(position["loader"])
        iterator: Iterator[T] = iter(loader)
        set_generators(position["generators"])
        self._set_own_states(position)
        return iterator

    def _replayed(self, iterator: Iterator[T], position: _Position) -> Iterator[T]:
        last = deque(itertools.islice(iterator, position["batches"]), maxlen=1)
        if "digest" in position and [*map(batch_digest, last)] != [position["digest"]]:
            log.warning(
                "Read again up to its saved position, the loader gave another batch than before. "
                "Its data has changed, or it uses a random generator that Batches cannot reach. "
                "Training goes on, but not on the batches of an unbroken run."
            )
        return iterator

    def _find_own_generators(self) -> None:
        states = {path: generator_state(g) for path, g in own_generators(self._loader).items()}
        self._own = {path: state for path, state in states.items() if state is not None}

    def _own_states(self) -> dict[str, Any]:
        return {name: generator.state_dict() for name, generator in self._own.items()}

    def _set_own_states(self, position: _Position) -> None:
        for name, state in position.get("own", {}).items():
            if name in self._own:
                self._own[name].load_state_dict(state)

    @contextlib.contextmanager
    def _loaders_generators(self) -> Iterator[None]:
        """Swaps the global generators for the loader's."""
        with generators_set_aside():
            try:
                if self._generators:
                    set_generators(self._generators)
                yield
            finally:
                self._generators = get_generators(devices=False)


def warn_of_shared_generators(state: Mapping[str, Any]) -> None:
    """A resume winds a loader's generators back, after those in `state=` have been restored."""
    loaders = [each._loader for each in state.values() if isinstance(each, Batches)]
    theirs = {id(each) for loader in loaders for each in own_generators(loader).values()}
    shared = [name for name, value in state.items() if id(value) in theirs]
    if shared:
        log.warning(
            "The generators %s in state= are also a loader's, which Batches saves. If training "
            "draws from them too, a resume is not exact: give it a generator of its own.",
            shared,
        )


def _is_state(state: Any) -> bool:
    return (
        isinstance(state, Mapping)
        and all(isinstance(state.get(key), int) for key in ("seed", "epoch", "batches", "ranks"))
        and all(isinstance(state.get(key, {}), Mapping) for key in ("about", "own"))
    )


def _difference(state: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    if state["ranks"] != _world_size():
        return f"on {state['ranks']} ranks, and there are now {_world_size()}"
    for name, before in state.get("about", {}).items():
        if now.get(name) != before:
            return f"with the {name} {before}, which is now {now.get(name)}"
    return None


def _to_seed(seed: Any) -> int:
    """It may be larger than an int64, as `torch.initial_seed()` often is."""
    if not isinstance(seed, numbers.Integral) or isinstance(seed, bool) or seed < 0:
        raise InvalidInputError(f"seed must be an integer from 0 up, not {seed!r}.")
    return int(seed)


def _world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
