"""Reads ids from a text, CSV or Parquet file. Where it is unclear which they are, it refuses."""

import csv
import io
import re
from collections.abc import Sequence

from deltastore.errors import InvalidInputError
from deltastore.storage import Folder, path_segment
from deltastore.store import import_pyarrow

RAW_ID = "raw_id"
_MOST_BYTES = 1 << 30
_LARGEST_EXACT_FLOAT = 1 << 53
_NUMBER = re.compile(r"[-+]?[0-9][0-9.,eE+ ]*")


def read_ids(file: Folder, table: str, column: str | None, *, raw: bool) -> list[int]:
    """`file` may also be a folder that `diff --out` has written."""
    folder, name = file.split()
    if f"{path_segment(table)}.parquet" in folder.names(name):
        name += f"/{path_segment(table)}.parquet"
    size = folder.sizes(name).get(name)
    if size is None:
        raise InvalidInputError(f"There is no file at {file}. Check the path.")
    wanted = [column] if column else [RAW_ID, "id"] if raw else ["id"]
    with folder.open(name, "rb") as stream:
        if stream.read(4) == b"PAR1":
            ids = _from_parquet(stream, name, wanted, may_guess=not column)
        elif size > _MOST_BYTES:
            raise InvalidInputError(f"{file} has over 1 GiB of text. Split it, or use Parquet.")
        else:
            stream.seek(0)
            ids = _from_text(stream.read(), name, wanted, may_guess=not column)
    if not ids:
        raise InvalidInputError(f"{file} has no ids.")
    return ids


def _from_parquet(
    stream: object, name: str, wanted: Sequence[str], *, may_guess: bool
) -> list[int]:
    pa = import_pyarrow()
    from pyarrow import parquet

    try:
        opened = parquet.ParquetFile(stream)
        names = [each for each in opened.schema_arrow.names if not each.startswith("__index_level")]
        chosen = names[_choose(names, wanted, name, may_guess=may_guess)]
        values = opened.read([chosen]).column(0).drop_null().to_pylist()
    except pa.ArrowInvalid:
        raise InvalidInputError(f"{name} is truncated, or no Parquet file.") from None
    return [_to_id(str(value), f"The column {chosen!r} of {name}") for value in values]


def _from_text(data: bytes, name: str, wanted: Sequence[str], *, may_guess: bool) -> list[int]:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidInputError(f"{name} is not UTF-8 text. Save it as CSV in UTF-8.") from None
    first = next((line for line in text.splitlines() if _has_content([line])), "")
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=max(",;\t", key=first.count))
    try:
        rows = [
            (reader.line_num, [cell.strip() for cell in row]) for row in reader if _has_content(row)
        ]
    except csv.Error as error:
        raise InvalidInputError(f"Line {reader.line_num} of {name} is no CSV ({error}).") from None
    header = rows[0][1] if rows else []
    # pandas gives its index no name, and a column with none the name 0.
    if rows and (not header[0] or not any(map(_NUMBER.fullmatch, header))):
        at, rows = _choose(header, wanted, name, may_guess=may_guess), rows[1:]
        rows = [(line, row) for line, row in rows if row != header]
    elif len(list(filter(None, header))) > 1:
        raise InvalidInputError(
            f"{name} starts with {first.strip()[:40]!r}, and has no header to say which is the id. "
            "Put one id on each line, with no separator between thousands."
        )
    else:
        at = 0
    for line, row in rows:
        if len(row) <= at or any(row[len(header) :]):
            raise InvalidInputError(
                f"Line {line} of {name} has {len(row)} fields, not {len(header)}."
            )
    return [_to_id(row[at], f"Line {line} of {name}") for line, row in rows]


def _has_content(row: Sequence[str]) -> bool:
    return any(cell.strip(" \t,;\xa0") for cell in row) and not row[0].lstrip().startswith("#")


def _choose(names: Sequence[str], wanted: Sequence[str], file: str, *, may_guess: bool) -> int:
    plain = [re.sub(r"[\s_-]", "", name).casefold() for name in names]
    for name in (re.sub(r"[\s_-]", "", name).casefold() for name in wanted):
        if plain.count(name) == 1:
            return plain.index(name)
    named = [at for at, name in enumerate(names) if name]
    if len(named) != 1 or not may_guess:
        raise InvalidInputError(
            f"{file} has the columns {str(list(names))[:300]}, and not exactly one {wanted[0]!r}. "
            "Name the one with the ids, with --column."
        )
    return named[0]


def _to_id(text: str, where: str) -> int:
    """A spreadsheet or a column with gaps turns 17 into 17.0, and rounds a long id."""
    found = re.fullmatch(r"([-+]?[0-9]{1,20})(\.0*)?", text.strip())
    if found is None or (found[2] and abs(int(found[1])) >= _LARGEST_EXACT_FLOAT):
        rounded = " It may have been rounded." if _NUMBER.fullmatch(text) else ""
        raise InvalidInputError(f"{where} has {text[:40]!r}, which is no whole id.{rounded}")
    if not -(1 << 63) <= int(found[1]) < 1 << 63:
        raise InvalidInputError(f"{where} has {found[1]}, which does not fit 64 signed bits.")
    return int(found[1])
