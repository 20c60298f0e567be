"""take some rows out of every version, for good

A fixed table's rows then read as zeros, and a keyed table's are absent. It is safe to kill, and
running it again finishes the work. A job that is still saving gets an error.

examples:
  deltastore erase runs/dlrm sparse.embedding_bags.user 17 --dry-run
  deltastore erase runs/zch sparse._embedding_module.embedding_bags.user --ids requests.csv --raw
"""

import argparse
import dataclasses

from deltastore.cli.arguments import add_ids, add_store, ids_of_arguments, store_of
from deltastore.cli.output import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store(parser)
    add_ids(parser)
    parser.add_argument("--dry-run", action="store_true", help="only say what would go")


def run(args: argparse.Namespace) -> int:
    rows = {args.table: ids_of_arguments(args)}
    erased = store_of(args).erase(rows, raw=args.raw, dry_run=args.dry_run)
    if args.json:
        print_json({"dry_run": args.dry_run, **dataclasses.asdict(erased)})
    else:
        verb = "Would erase" if args.dry_run else "Erased"
        count, asked = erased.rows[args.table], len(set(rows[args.table]))
        print(f"{verb} {count:,} rows, for {asked:,} ids, from {erased.layers:,} layers.")
    return 0
