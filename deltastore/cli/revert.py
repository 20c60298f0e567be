"""take some rows back to an older version, with their optimizer state, and keep all else

It adds a version. Restarts resume from that, and a job that is still saving gets an error.

examples:
  deltastore revert runs/dlrm sparse.embedding_bags.user 17 42 --at 2h --dry-run
  deltastore revert runs/dlrm sparse.embedding_bags.user --ids poisoned.csv --version 7
"""

import argparse

from deltastore.cli.arguments import add_ids, add_store, add_version, ids_of_arguments, store_of
from deltastore.cli.output import print_json, version_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store(parser)
    add_ids(parser)
    add_version(parser, default=None)
    parser.add_argument(
        "--dry-run", action="store_true", help="only say how many rows would change"
    )


def run(args: argparse.Namespace) -> int:
    rows = {args.table: ids_of_arguments(args)}
    version = store_of(args).revert(
        rows, args.version, step=args.step, raw=args.raw, dry_run=args.dry_run
    )
    if args.json:
        print_json({"dry_run": args.dry_run, "version": version_json(version)})
    else:
        verb = "would write" if args.dry_run else "writes"
        print(
            f"Version {version.number} (step {version.step}) {verb} {version.rows:,} rows back, "
            f"for {len(set(rows[args.table])):,} ids."
        )
    return 0
