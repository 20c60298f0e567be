"""take some rows back to an older version, with their optimizer state, and keep all else

It adds a version. Restarts resume from that, and a job that is still saving gets an error.

examples:
  deltastore revert runs/dlrm sparse.embedding_bags.user 17 42 --at 2h --dry-run
  deltastore revert runs/dlrm sparse.embedding_bags.user --ids poisoned.csv --version 7
"""

import argparse

from deltastore.cli.arguments import (
    add_ids,
    add_store,
    add_version,
    folder_of,
    ids_of_arguments,
    store_of,
)
from deltastore.cli.output import count, local_time, print_json, version_json
from deltastore.store.read import History


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store(parser)
    add_ids(parser)
    add_version(parser, default=None)
    parser.add_argument(
        "--dry-run", action="store_true", help="only say how many rows would change"
    )


def run(args: argparse.Namespace) -> int:
    rows = {args.table: ids_of_arguments(args)}
    old = History.open(folder_of(args)).resolve(args.version, args.step)
    version = store_of(args).revert(rows, old.number, raw=args.raw, dry_run=args.dry_run)
    if args.json:
        print_json({"dry_run": args.dry_run, "version": version_json(version)})
    else:
        verb = "would write" if args.dry_run else "writes"
        print(
            f"Version {version.number} (step {version.step}) {verb} {count(version.rows, 'row')} "
            f"back, for {count(len(set(rows[args.table])), 'id')}, as they were in version "
            f"{old.number} (step {old.step}, {local_time(old.time)})."
        )
    return 0
