"""Arguments that several commands share."""

import argparse
import contextlib
import json
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

from deltastore.errors import InvalidInputError
from deltastore.interop import read_ids
from deltastore.storage import Folder
from deltastore.store import DeltaStore, VersionName, is_number
from deltastore.store.read import History, Snapshot, moving_on

T = TypeVar("T")

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def add_store(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="the store: a path or an fsspec URL")
    add_options(
        parser,
        "--storage-option",
        "an fsspec option; may be repeated; a VALUE that is valid JSON is parsed",
    )


def add_options(parser: argparse.ArgumentParser, flag: str, help: str) -> None:
    parser.add_argument(
        flag, action="append", default=[], type=_option, metavar="KEY=VALUE", help=help
    )


def number_or_tag(text: str) -> int | str:
    return int(text) if is_number(text) else text


def add_version(
    parser: argparse.ArgumentParser, default: str | None = "the newest"
) -> argparse._MutuallyExclusiveGroup:
    choice = parser.add_mutually_exclusive_group(required=default is None)
    help = "a number or a tag" + (f"; default: {default}" if default else "")
    choice.add_argument("--version", type=number_or_tag, metavar="N", help=help)
    choice.add_argument(
        "--at",
        dest="version",
        type=point_in_time,
        metavar="TIME",
        help="the newest version at a local time, such as 2026-03-01T14:30, or an age, such as 2h",
    )
    choice.add_argument("--step", type=int, metavar="N", help="the newest version at this step")
    return choice


def duration(text: str) -> timedelta:
    found = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([smhdw])", text.strip())
    if found is None:
        raise argparse.ArgumentTypeError("expected a number and a unit: 45s, 90m, 12h, 7d or 2w")
    return timedelta(seconds=float(found[1]) * _SECONDS[found[2]])


def point_in_time(text: str) -> datetime:
    """With no time zone, it is local time. A whole second includes its end: `log` rounds down."""
    with contextlib.suppress(ValueError):
        time = datetime.fromisoformat(text.strip().replace(" UTC", "Z"))
        ends_in_seconds = re.search(r"\d[T ]\d\d:\d\d:\d\d(?![.,])", text)
        return time.replace(microsecond=999_999) if ends_in_seconds else time
    with contextlib.suppress(argparse.ArgumentTypeError, OverflowError):
        return datetime.now(UTC) - duration(text)
    raise argparse.ArgumentTypeError(
        "expected a date and time such as 2026-03-01T14:30, or an age such as 2h"
    )


def version_or_time(text: str) -> VersionName:
    """What reads as a time is one, and not a tag."""
    try:
        return int(text) if is_number(text) else point_in_time(text)
    except argparse.ArgumentTypeError:
        return text


def add_ids(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("table", metavar="TABLE")
    parser.add_argument("ids", metavar="ID", type=int, nargs="*")
    parser.add_argument(
        "--ids",
        dest="id_file",
        metavar="FILE",
        help="text with an id on each line, CSV or Parquet with a column id, or the --out of diff",
    )
    parser.add_argument("--column", metavar="NAME", help="the column of FILE that has the ids")
    parser.add_argument("--raw", action="store_true", help="the ids are a ZCH table's raw ids")


def ids_of_arguments(args: argparse.Namespace) -> list[int]:
    if not args.ids and args.id_file is None:
        raise InvalidInputError("Give some ids, or --ids FILE.")
    if args.id_file is None:
        return list(args.ids)
    return [
        *args.ids,
        *read_ids(folder_of(args, args.id_file), args.table, args.column, raw=args.raw),
    ]


def store_of(args: argparse.Namespace) -> DeltaStore:
    return DeltaStore(args.url, storage_options=dict(args.storage_option))


def folder_of(args: argparse.Namespace, url: str | None = None) -> Folder:
    return Folder(args.url if url is None else url, dict(args.storage_option))


def with_snapshot(args: argparse.Namespace, action: Callable[[Snapshot], T]) -> T:
    history = History.open(folder_of(args))

    def attempt() -> T:
        return action(Snapshot.open(history, history.resolve(args.version, args.step)))

    return moving_on(attempt, args.version, args.step)


def _option(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError("expected KEY=VALUE")  # The text may be a secret.
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value
