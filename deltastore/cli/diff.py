"""count the rows added, changed and deleted between two versions, and list the most changed

examples:
  deltastore diff runs/dlrm 3 7
  deltastore diff runs/dlrm 3 --top 20 --json
  deltastore diff runs/dlrm 3 7 --out changes
  deltastore diff runs/dlrm 2h --table sparse.embedding_bags.user --top 200 --ids-out ids.csv
"""

import argparse
import math

from deltastore.cli.arguments import add_store, folder_of, version_or_time
from deltastore.cli.output import print_json, print_table
from deltastore.errors import InvalidInputError
from deltastore.interop import export_changes, export_ids
from deltastore.store.read import History, Snapshot, difference


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store(parser)
    parser.add_argument(
        "since", metavar="A", type=version_or_time, help="a number, a tag or a time"
    )
    parser.add_argument(
        "until", metavar="B", type=version_or_time, nargs="?", help="default: the newest"
    )
    parser.add_argument("--top", type=int, metavar="K", help="rows per table; default: 3")
    parser.add_argument("--table", metavar="TABLE", help="compare only this one")
    parser.add_argument(
        "--ids-out",
        metavar="FILE",
        help="write its changed ids, or the --top ones, as CSV for revert and erase",
    )
    parser.add_argument("--out", metavar="DIR", help="also write the rows, as DIR/<table>.parquet")
    parser.add_argument("--force", action="store_true", help="replace DIR or FILE if it exists")


def run(args: argparse.Namespace) -> int:
    if args.ids_out is not None and args.table is None:
        raise InvalidInputError("--ids-out needs --table.")
    if (args.top or 0) < 0:
        raise InvalidInputError("--top cannot be negative.")
    history = History.open(folder_of(args))
    old, new = (Snapshot.open(history, history.resolve(n)) for n in (args.since, args.until))
    if args.out is not None:
        export_changes(old, new, history.folder, folder_of(args, args.out), args.force)
    tables = list(new.tables | old.tables)
    if args.table is not None:
        (old if args.table in old.tables else new).schema(args.table)
        tables = [args.table]
    found = {
        name: difference(old, new, name, 3 if args.top is None else args.top) for name in tables
    }
    if args.ids_out is not None:
        top = None if args.top is None else found[args.table].top
        export_ids(
            old, new, args.table, top, history.folder, folder_of(args, args.ids_out), args.force
        )
    if args.json:
        by_table = {
            table: vars(d)
            | {"top": [{"id": k, "distance": v if math.isfinite(v) else None} for k, v in d.top]}
            for table, d in found.items()
        }
        print_json({"since": old.record.number, "until": new.record.number, "tables": by_table})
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
