"""The `deltastore` command. Each subcommand only parses and prints."""

import argparse
import json
import logging
import os
import sys
import warnings
from collections.abc import Sequence

from deltastore.cli import (
    compact,
    copy,
    diff,
    erase,
    get,
    history,
    import_,
    log,
    prune,
    repair,
    restore,
    revert,
    rollback,
    show,
    status,
    tag,
    turnover,
    upgrade,
    verify,
)
from deltastore.cli.output import plain
from deltastore.errors import DamagedStoreError, DeltaStoreError, InvalidInputError, NoStoreError
from deltastore.store.format import FORMAT

_COMMANDS = (
    *(log, status, show, diff, get, history, turnover, verify, repair),
    *(compact, prune, tag, rollback, revert, erase, copy, restore, import_, upgrade),
)
_EXIT_CODES = {InvalidInputError: 2, NoStoreError: 3, DamagedStoreError: 4}
_EPILOG = """\
exit codes: 0 success, 1 failure, 2 usage, 3 no store, 4 damaged store, 130 interrupted

examples:
  deltastore log runs/dlrm
  deltastore compact s3://bucket/run
  deltastore restore runs/dlrm model.zarr --step 4000
"""


class _PrintVersion(argparse.Action):
    """argparse's own would look the release up at every start."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib import metadata

        print(f"deltastore {metadata.version('torch-deltastore')} (store format {FORMAT})")
        parser.exit()


class _PlainFormatter(logging.Formatter):
    """Our own messages and other libraries' warnings may quote names from a file."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return plain(super().formatMessage(record))


def build_parser() -> argparse.ArgumentParser:
    raw = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        prog="deltastore",
        description="Inspect, check, compact and export incremental checkpoints.",
        epilog=_EPILOG,
        formatter_class=raw,
    )
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="print the release")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        summary, _, examples = (command.__doc__ or "").partition("\n\n")
        subparser = commands.add_parser(
            command.__name__.rpartition(".")[2].rstrip("_"),
            aliases=["export"] if command is restore else [],
            help=summary,
            description=summary,
            epilog=examples,
            formatter_class=raw,
            allow_abbrev=False,
        )
        command.add_arguments(subparser)
        subparser.add_argument("--json", action="store_true", help="print the result as JSON")
        subparser.set_defaults(run=command.run)
    return parser


def _public_class(error: DeltaStoreError) -> type:
    """A package may raise a subclass of its own, whose name is promised to nobody."""
    return next(kind for kind in type(error).__mro__ if kind.__module__ == "deltastore.errors")


def main(arguments: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(arguments)
    handler = logging.StreamHandler()
    handler.setFormatter(_PlainFormatter("deltastore: %(message)s"))
    logging.basicConfig(handlers=[handler])
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: logging.warning("%s", message)
            code: int = args.run(args)
        sys.stdout.flush()
        return code
    except DeltaStoreError as error:
        print(f"deltastore: {plain(str(error))}", file=sys.stderr)
        if args.json:
            print(json.dumps({"error": _public_class(error).__name__, "message": str(error)}))
        return _EXIT_CODES.get(_public_class(error), 1)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As in `deltastore log | head`. Python would complain again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
