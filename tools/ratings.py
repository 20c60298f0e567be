"""The example's data: ratings from a CSV file, or made up."""

import csv
import gzip
import math
import zlib
from dataclasses import dataclass

import numpy as np
import torch

COLUMNS = ("user_id", "movie_id", "rating")


@dataclass(frozen=True)
class Ratings:
    """One entry per rating. `users` and `movies` are table rows, `raw_movies` the file's ids."""

    users: torch.Tensor
    movies: torch.Tensor
    raw_movies: torch.Tensor
    scores: torch.Tensor

    def __len__(self) -> int:
        return len(self.scores)


def generate(count: int = 200_000, users: int = 1_000_000, movies: int = 100_000) -> Ratings:
    """A few users and movies get most of the ratings, as in real logs."""
    random = np.random.default_rng(0)
    user, movie = (random.permutation(n)[random.zipf(1.1, count) % n] for n in (users, movies))
    scores = 5 + user % 3 + movie % 3 + random.normal(size=count)
    ids = [torch.from_numpy(column) for column in (user, movie, movie)]
    return Ratings(ids[0], ids[1], ids[2], torch.from_numpy(scores).float())


def read(path: str) -> Ratings:
    """Exits with a message that names the cause, if the file is not a table of ratings."""
    try:
        with open(path, "rb") as file:
            zipped = file.read(2) == b"\x1f\x8b"
        with (gzip.open if zipped else open)(path, "rt", encoding="utf-8-sig", newline="") as text:
            users, movies, scores = zip(*_parse(list(text)), strict=True)
    except UnicodeDecodeError:
        raise SystemExit(f"Cannot read {path}: it is not UTF-8. Save it as CSV UTF-8.") from None
    except (OSError, EOFError, ValueError, csv.Error, zlib.error) as error:
        raise SystemExit(f"Cannot read {path}: {error}") from None
    raw = [int(m) if m.isdecimal() and len(m) < 19 else zlib.crc32(m.encode()) for m in movies]
    return Ratings(_rows(users), _rows(movies), torch.tensor(raw), torch.tensor(scores))


def _parse(lines: list[str]) -> list[tuple[str, str, float]]:
    first = next((line for line in lines if line.strip(",;\t\r\n ")), "")
    reader = csv.reader(lines, delimiter=max(",;\t|", key=first.count), skipinitialspace=True)
    rows = (cells for row in reader if any(cells := [cell.strip() for cell in row]))
    header = [name.lower().replace(" ", "_") for name in next(rows, [])]
    if any(header.count(name) != 1 for name in COLUMNS):
        raise ValueError(f"its header must name {', '.join(COLUMNS)} once each, but is {header}")
    ratings = []
    for cells in rows:
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise ValueError(f"line {reader.line_num} has {len(cells)} fields, not {len(header)}")
        user, movie, score = (cells[header.index(name)] for name in COLUMNS)
        try:
            valid = user and movie and math.isfinite(float(score))
        except ValueError:
            valid = False
        if not valid:
            raise ValueError(
                f"line {reader.line_num} needs two ids and a number such as 7.5, "
                f"but has {[user, movie, score]}"
            )
        ratings.append((user, movie, float(score)))
    if not ratings:
        raise ValueError("it has a header but no ratings")
    return ratings


def _rows(ids: tuple[str, ...]) -> torch.Tensor:
    rows: dict[str, int] = {}
    return torch.tensor([rows.setdefault(each, len(rows)) for each in ids])
