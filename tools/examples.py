"""What the example model learns from: ratings or shopping baskets in a CSV file, or made up."""

import contextlib
import csv
import functools
import math
import zlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import spreadsheet
import torch
from numpy.typing import NDArray
from torch import Tensor

import deltastore

RATINGS = ("user_id", "movie_id", "rating")
BASKETS = ("InvoiceNo", "StockCode", "CustomerID")
HELP = f"a CSV of {','.join(RATINGS)} or of {','.join(BASKETS)} (default: made up)"

_TARGETS_PER_BASKET = 20
_FEWEST_ROWS = 1024  # FBGEMM fails on a rank whose shard is empty.

Key = tuple[str, str]
"""`("user", id)` or `("item", id)`, with the id as the file has it."""


@dataclass(frozen=True)
class Examples:
    """Each is a context, an item and its score. A context is a user and any items in their basket.

    `contexts` and `items` hold table rows. An example's context is the `lengths` rows from its
    `starts`, passing over the one at `held_out`, so that the examples of a basket share its rows.
    """

    contexts: Tensor
    starts: Tensor
    lengths: Tensor
    held_out: Tensor
    items: Tensor
    scores: Tensor
    context_rows: dict[Key, int]
    item_rows: dict[str, int]

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def table_sizes(self) -> tuple[int, int]:
        contexts, items = (
            max([_FEWEST_ROWS - 1, *rows.values()]) + 1
            for rows in (self.context_rows, self.item_rows)
        )
        return contexts, items

    @functools.cached_property
    def fingerprint(self) -> int:
        """Differs for a file that would give an id another row."""
        return zlib.crc32(repr([self.context_rows, self.item_rows]).encode())

    def check_store(self, url: str) -> None:
        """Exits if the store was trained on other ids. An imported one does not say, and passes."""
        with contextlib.suppress(deltastore.NoStoreError):
            for version in deltastore.DeltaStore(url).versions()[-1:]:
                if version.extra and version.extra.get("ids") != self.fingerprint:
                    raise SystemExit(
                        f"{url} was trained on other ids. Pass the same --data as then."
                    )

    def raw_items(self) -> Tensor:
        """`items` by the file's own ids, hashed where they are not numbers."""
        raw = torch.zeros(self.table_sizes[1], dtype=torch.int64)
        raw[list(self.item_rows.values())] = torch.tensor(
            [
                int(name) if name.isdecimal() and len(name) < 19 else zlib.crc32(name.encode())
                for name in self.item_rows
            ]
        )
        return raw[self.items]

    def bags(self, examples: Tensor) -> tuple[Tensor, Tensor]:
        """The rows of those examples' contexts, and how many each has."""
        lengths = self.lengths[examples]
        starts, held_out, firsts = (
            each.repeat_interleave(lengths)
            for each in (
                self.starts[examples],
                self.held_out[examples],
                lengths.cumsum(0) - lengths,
            )
        )
        places = torch.arange(len(starts)) - firsts
        return self.contexts[starts + places + (places >= held_out)], lengths


def load(path: str | None) -> Examples:
    """Exits with a message that names the cause, if the file cannot be used."""
    if path is None:
        return _made_up()
    try:
        header, lines = spreadsheet.read_columns(path, [RATINGS, BASKETS])
        return _ratings(lines) if header == RATINGS else _baskets(lines)
    except (OSError, EOFError, ValueError, csv.Error, zlib.error) as error:
        raise SystemExit(f"Cannot read {path}: {error}") from None


def _made_up(count: int = 200_000, users: int = 1_000_000, items: int = 100_000) -> Examples:
    """A few users and items get most of the ratings, as in real logs."""
    random = np.random.default_rng(0)
    user, item = (random.permutation(n)[random.zipf(1.1, count) % n] for n in (users, items))
    scores = torch.from_numpy(5 + user % 3 + item % 3 + random.normal(size=count)).float()
    return Examples(
        torch.from_numpy(user),
        torch.arange(count),
        ones := torch.ones(count, dtype=torch.int64),
        ones,
        torch.from_numpy(item),
        scores,
        {("user", str(row)): row for row in user.tolist()},
        {str(row): row for row in item.tolist()},
    )


def _ratings(lines: Iterable[spreadsheet.Line]) -> Examples:
    """In the order of the file."""
    found = _Collector()
    for number, (user, item, rating) in lines:
        try:
            score = float(rating)
        except ValueError:
            score = math.nan
        if not (user and item and math.isfinite(score)):
            raise ValueError(
                f"line {number} needs two ids and a number such as 7.5, "
                f"but has {[user, item, rating]}"
            )
        found.add(found.add_context([("user", user)]), 1, 1, item, score)
    return found.examples(np.arange(len(found.scores)))


def _baskets(lines: Iterable[spreadsheet.Line]) -> Examples:
    """Given the rest of a basket, an item taken out of it scores 1, and one at random 0."""
    baskets: dict[str, dict[Key, None]] = {}
    for number, (invoice, item, customer) in lines:
        if not (invoice and item):
            raise ValueError(f"line {number} needs {BASKETS[0]} and {BASKETS[1]}")
        basket = baskets.setdefault(invoice, {})
        basket["item", item] = None
        if customer:
            basket["user", customer] = None
    sold = sorted({name for basket in baskets.values() for kind, name in basket if kind == "item"})
    found, random = _Collector(), np.random.default_rng(0)
    for keys in map(list, baskets.values()):
        start = found.add_context(keys)
        items = [at for at, (kind, _) in enumerate(keys) if kind == "item"]
        targets = random.permutation(items)[:_TARGETS_PER_BASKET].tolist()
        for at, other in zip(targets, random.integers(len(sold), size=len(targets)), strict=True):
            found.add(start, len(keys) - 1, at, keys[at][1], 1)
            found.add(start, len(keys) - 1, at, sold[other], 0)
    return found.examples(random.permutation(len(found.scores)))


class _Collector:
    """Gives each id the next free row when it first appears."""

    def __init__(self) -> None:
        self._context_rows: dict[Key, int] = {}
        self._item_rows: dict[str, int] = {}
        self._contexts: list[int] = []
        self._numbers: list[tuple[int, int, int, int]] = []
        self.scores: list[float] = []

    def add_context(self, keys: list[Key]) -> int:
        """Returns where it starts."""
        rows = self._context_rows
        self._contexts += [rows.setdefault(key, len(rows)) for key in keys]
        return len(self._contexts) - len(keys)

    def add(self, start: int, length: int, held_out: int, item: str, score: float) -> None:
        row = self._item_rows.setdefault(item, len(self._item_rows))
        self._numbers.append((start, length, held_out, row))
        self.scores.append(score)

    def examples(self, order: NDArray[np.int64]) -> Examples:
        if not self.scores:
            raise ValueError("it has a header and nothing else")
        starts, lengths, held_out, items = torch.from_numpy(np.array(self._numbers)[order]).T
        contexts, scores = torch.tensor(self._contexts), torch.tensor(self.scores).float()[order]
        rows = self._context_rows, self._item_rows
        return Examples(contexts, starts, lengths, held_out, items, scores, *rows)
