"""What the example model learns from: ratings or shopping baskets in a CSV file, or made up."""

import csv
import functools
import math
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import spreadsheet
import torch
from torch import Tensor

RATINGS = ("user_id", "movie_id", "rating")
BASKETS = ("InvoiceNo", "StockCode", "CustomerID")
HELP = f"a CSV of {','.join(RATINGS)} or of {','.join(BASKETS)} (default: made up)"

_TARGETS_PER_BASKET = 3

Key = tuple[str, str]
"""`("user", id)` or `("item", id)`, with the id as the file has it."""


@dataclass(frozen=True)
class Examples:
    """Each is a context, an item and its score. A context is a user and any items in their basket.

    `contexts` and `items` hold table rows, and example `n` has the `contexts` from `offsets[n]`.
    """

    contexts: Tensor
    offsets: Tensor
    items: Tensor
    scores: Tensor
    context_rows: dict[Key, int]
    item_rows: dict[str, int]

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def table_sizes(self) -> tuple[int, int]:
        return max(self.context_rows.values(), default=0) + 1, max(self.item_rows.values()) + 1

    @functools.cached_property
    def fingerprint(self) -> int:
        """Differs for a file that would give an id another row."""
        return zlib.crc32(repr([self.context_rows, self.item_rows]).encode())

    def check_ids(self, extra: dict[str, object] | None) -> None:
        """`extra` is that of a saved version. An imported one has none, and is trusted."""
        if extra and extra.get("ids") != self.fingerprint:
            raise SystemExit("The store was trained on other ids. Pass the same --data as then.")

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
        starts, lengths = (
            self.offsets[examples],
            self.offsets[examples + 1] - self.offsets[examples],
        )
        shifts = (starts - (lengths.cumsum(0) - lengths)).repeat_interleave(lengths)
        return self.contexts[torch.arange(len(shifts)) + shifts], lengths


def load(path: str | None) -> Examples:
    """Exits with a message that names the cause, if the file cannot be used."""
    if path is None:
        return _made_up()
    try:
        header, lines = spreadsheet.read_columns(path, [RATINGS, BASKETS])
        return _numbered(_ratings(lines) if header == RATINGS else _baskets(lines))
    except (OSError, EOFError, ValueError, csv.Error, zlib.error) as error:
        raise SystemExit(f"Cannot read {path}: {error}") from None


def _made_up(count: int = 200_000, users: int = 1_000_000, items: int = 100_000) -> Examples:
    """A few users and items get most of the ratings, as in real logs."""
    random = np.random.default_rng(0)
    user, item = (random.permutation(n)[random.zipf(1.1, count) % n] for n in (users, items))
    scores = torch.from_numpy(5 + user % 3 + item % 3 + random.normal(size=count)).float()
    return Examples(
        torch.from_numpy(user),
        torch.arange(count + 1),
        torch.from_numpy(item),
        scores,
        {("user", str(row)): row for row in user.tolist()},
        {str(row): row for row in item.tolist()},
    )


def _ratings(lines: Iterable[spreadsheet.Line]) -> Iterator[tuple[list[Key], str, float]]:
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
        yield [("user", user)], item, score


def _baskets(lines: Iterable[spreadsheet.Line]) -> Iterator[tuple[list[Key], str, float]]:
    """Given the rest of a basket, an item taken out of it scores 1, and one at random 0."""
    baskets: dict[str, dict[Key, None]] = {}
    for number, (invoice, item, customer) in lines:
        if not (invoice and item):
            raise ValueError(f"line {number} needs {BASKETS[0]} and {BASKETS[1]}")
        basket = baskets.setdefault(invoice, {})
        basket["item", item] = None
        if customer:
            basket["user", customer] = None
    sold = [[name for kind, name in basket if kind == "item"] for basket in baskets.values()]
    catalogue, random = sorted({name for items in sold for name in items}), np.random.default_rng(0)
    for basket, items in zip(baskets.values(), sold, strict=True):
        for at in random.permutation(len(items))[:_TARGETS_PER_BASKET]:
            rest = [key for key in basket if key != ("item", items[at])]
            yield rest, items[at], 1
            yield rest, catalogue[random.integers(len(catalogue))], 0


def _numbered(examples: Iterable[tuple[list[Key], str, float]]) -> Examples:
    context_rows: dict[Key, int] = {}
    item_rows: dict[str, int] = {}
    contexts, offsets, items, scores = list[int](), [0], [], []
    for context, item, score in examples:
        contexts += [context_rows.setdefault(key, len(context_rows)) for key in context]
        offsets.append(len(contexts))
        items.append(item_rows.setdefault(item, len(item_rows)))
        scores.append(score)
    if not items:
        raise ValueError("it has a header and nothing else")
    ids = [torch.from_numpy(np.array(some, np.int64)) for some in (contexts, offsets, items)]
    return Examples(ids[0], ids[1], ids[2], torch.tensor(scores).float(), context_rows, item_rows)
