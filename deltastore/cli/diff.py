"""count the rows added, changed and deleted between two versions, and list the most changed

examples:
  deltastore diff runs/dlrm 3 7
  deltastore diff runs/dlrm 3 --top 20 --json
  deltastore diff runs/dlrm 3 7 --out changes
"""

import argparse
import math

from deltastore.cli.arguments import add_store, folder_of, number_or_tag
from deltastore.cli.output import print_json, print_table
from deltastore.errors import InvalidInputError
from deltastore.interop import export_changes
from deltastore.store.read import History, Snapshot, difference


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store(parser)
    parser.add_argument("since", metavar="A", type=number_or_tag, help="a version's number or tag")
    parser.add_argument(
        "until", metavar="B", type=number_or_tag, nargs="?", help="default: the newest"
    )
    parser.add_argument(
        "--top", type=int, default=3, metavar="K", help="rows per table; default: 3"
    )
    parser.add_argument("--out", metavar="DIR", help="also write the rows, as DIR/<table>.parquet")
    parser.add_argument("--force", action="store_true", help="replace DIR if it exists")


def run(args: argparse.Namespace) -> int:
    if args.top < 0:
        raise InvalidInputError("--top cannot be negative.")
    history = History.open(folder_of(args))
    old, new = (Snapshot.open(history, history.resolve(n)) for n in (args.since, args.until))
    if args.out is not None:
        export_changes(old, new, history.folder, folder_of(args, args.out), args.force)
    found = {table: difference(old, new, table, args.top) for table in new.tables | old.tables}
    if args.json:
        tables = {
            table: vars(d)
            | {"top": [{"id": k, "distance": v if math.isfinite(v) else None} for k, v in d.top]}
            for table, d in found.items()
        }
        print_json({"since": old.record.number, "until": new.record.number, "tables": tables})
        return 0
    lines = [
        [
            table,
            *(f"{n:,}" for n in (d.added, d.changed, d.deleted)),
            ", ".join(f"{k} ({v:.3g})" for k, v in d.top),
        ]
        for table, d in found.items()
    ]
    print_table(
        ["table", "added", "changed", "deleted", "most changed ids (distance)"], lines, "<>>><"
    )
    return 0
