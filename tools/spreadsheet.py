"""Reads a CSV file as people save it."""

import csv
import functools
import gzip
import re
from collections.abc import Iterator, Sequence

Header = tuple[str, ...]
Line = tuple[int, list[str]]
"""A line's number, and its cells in the order of the header that was asked for."""

_LINES_ABOVE_HEADER = 50


def read_columns(path: str, headers: Sequence[Header]) -> tuple[Header, Iterator[Line]]:
    """Finds one of `headers`, in any order, case and spacing. Raises ValueError with the cause."""
    with open(path, "rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    try:
        with (gzip.open if zipped else open)(path, "rt", encoding="utf-8-sig", newline="") as text:
            lines = list(text)
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8. Save it as CSV UTF-8.") from None
    for skipped, line in enumerate(lines[:_LINES_ABOVE_HEADER]):
        delimiter = max(",;\t|", key=line.count)
        names = [_plain(name) for name in next(csv.reader([line], delimiter=delimiter), [])]
        for header in headers:
            if all(names.count(_plain(name)) == 1 for name in header):
                return header, _lines(lines, skipped + 1, delimiter, names, header)
    wanted = " or ".join(",".join(header) for header in headers)
    first = next((line.strip()[:200] for line in lines if line.strip()), "")
    raise ValueError(f"its header must name {wanted}, once each, but it starts with {first!r}")


def _lines(
    lines: list[str], skipped: int, delimiter: str, names: list[str], header: Header
) -> Iterator[Line]:
    places = [names.index(_plain(name)) for name in header]
    width = max(at for at, name in enumerate(names) if name) + 1
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        number = skipped + reader.line_num
        if not "".join(cells).strip():
            continue
        if len(cells) < width or "".join(cells[len(names) :]).strip():
            raise ValueError(f"line {number} has {len(cells)} fields, not {width}")
        if _plain(cells[places[0]]) != names[places[0]]:  # Joined files repeat their header.
            yield number, [_value(cells[at].strip()) for at in places]


def _value(cell: str) -> str:
    """pandas writes whole numbers as 17850.0 in a column that has blanks."""
    return cell[:-2] if cell.endswith(".0") and cell[:-2].isdecimal() else cell


@functools.lru_cache(maxsize=64)
def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()
