"""Shares the large tasks of the leader's maintenance among all ranks."""

import contextlib
import io
import itertools
import logging
import pickle
from collections.abc import Callable, Generator, Iterable
from functools import partial
from typing import Any, TypeVar

from deltastore.errors import CoordinationError, DeltaStoreError
from deltastore.ranks import Ranks
from deltastore.storage import Folder

log = logging.getLogger("deltastore")
T = TypeVar("T")
R = TypeVar("R")


class Helpers:
    """The other ranks `help` from the start of the leader's worker until it does `dismiss` them.

    If it loses contact with them, the leader works alone.
    """

    def __init__(self, ranks: Ranks, folder: Folder) -> None:
        self._ranks, self._folder, self._is_alone = ranks, folder, False
        self._ranks.begin_call("maintenance")

    def spread(self, function: Callable[[T], R], items: Iterable[T], /) -> Generator[R, None, None]:
        """Runs on the leader, which takes a task of each batch too."""
        ranks, items, sent = self._ranks, iter(items), False
        while batch := list(itertools.islice(items, ranks.size)):
            tasks = [[item] for item in batch] + [[]] * (ranks.size - len(batch))
            try:
                new, sent = b"" if sent else _dumps(function), True
                own = ranks.deal([(new, task) for task in tasks])[1]
                results = list[R]()
                ranks.agree(partial(_run, function, own), partial(_collect, results))
            except CoordinationError:
                if not self._is_alone:
                    log.warning("The other ranks no longer answer, so rank 0 maintains alone.")
                self._is_alone = True
                results = list(map(function, batch))
            yield from results

    def help(self) -> None:
        ranks, function = self._ranks, None
        with contextlib.suppress(CoordinationError):
            while (dealt := ranks.deal([])) is not None:
                new, own = dealt
                function = _Unpickler(new, self._folder).load() if new else function
                with contextlib.suppress(DeltaStoreError):  # The leader has heard of it.
                    ranks.agree(partial(_run, function, own), len)

    def dismiss(self) -> None:
        with contextlib.suppress(CoordinationError):
            self._ranks.deal([None] * self._ranks.size)

    def close(self) -> None:
        self._ranks.close()


class _Pickler(pickle.Pickler):
    """Each rank reaches the store with its own options, so no credential is sent."""

    def persistent_id(self, value: object) -> str | None:
        return "folder" if isinstance(value, Folder) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, folder: Folder) -> None:
        super().__init__(io.BytesIO(data))
        self._folder = folder

    def persistent_load(self, _: object) -> Folder:
        return self._folder


def _dumps(value: object) -> bytes:
    _Pickler(data := io.BytesIO()).dump(value)
    return data.getvalue()


def _run(function: Any, items: list[Any]) -> list[Any]:
    return list(map(function, items))


def _collect(results: list[R], by_rank: list[list[R]]) -> None:
    results += itertools.chain(*by_rank)
