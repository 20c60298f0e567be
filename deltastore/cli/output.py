"""Results go to stdout, and progress to stderr."""

import contextlib
import json
import math
import sys
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

from deltastore.store import Progress, Rows, Version
from deltastore.store.format import encode_extra


def plain(text: str) -> str:
    """Escapes whatever in a stored name a terminal would act on, or cannot show."""
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def size(value: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if value < 999.5:
            return f"{value:.0f} B" if unit == "B" else f"{value:.3g} {unit}"
        value /= 1000
    return f"{value:,.2f} TB"


def local_time(time: datetime) -> str:
    """As `--at` reads it, with or without the offset."""
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S%z}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def ranges(numbers: list[int]) -> str:
    present = set(numbers)
    firsts = [n for n in numbers if n - 1 not in present]
    lasts = [n for n in numbers if n + 1 not in present]
    spans = (str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))
    return ", ".join(spans) or "none"


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], align: str) -> None:
    """`align` has a `<` or a `>` for each column."""
    lines = [[plain(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = zip(line, align, widths, strict=True)
        print("  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip())


def version_json(version: Version) -> dict[str, Any]:
    return {
        "number": version.number,
        "step": version.step,
        "time": version.time.isoformat(),
        "kind": version.kind,
        "rows": version.rows,
        "bytes": version.bytes,
        "restored_from": version.restored_from,
        "extra": encode_extra(version.extra),
        "abandoned": version.abandoned,
        "tags": version.tags,
        "stall": version.stall,
        "duration": version.duration,
        "not_finite": version.not_finite,
    }


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Progress]:
    """Shows only on a terminal."""
    from tqdm import tqdm

    with tqdm(desc=title, unit="B", unit_scale=True, leave=False, disable=None) as bar:

        def update(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield update


def rows_json(rows: Rows) -> list[dict[str, Any]]:
    return [
        {"id": key, "columns": {n: _plain_values(v[at].tolist()) for n, v in rows.columns.items()}}
        for at, key in enumerate(rows.ids.tolist())
    ]


def _plain_values(values: Any) -> Any:
    """JSON has no NaN, infinity or complex number, so those become strings."""
    if isinstance(values, list):
        return [_plain_values(value) for value in values]
    return str(values) if isinstance(values, complex) or not math.isfinite(values) else values
