"""print some rows of a table at each version in which one of them changed

examples:
  deltastore history runs/dlrm sparse.embedding_bags.user 17 42
  deltastore history runs/dlrm sparse.embedding_bags.user 17 --since 2h --columns weight
"""

import argparse

from deltastore.cli.arguments import add_ids, add_store, ids_of_arguments, store_of, version_or_time
from deltastore.cli.output import local_time, plain, print_json, rows_json, version_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store(parser)
    add_ids(parser)
    for flag in ("--since", "--until"):
        parser.add_argument(
            flag, type=version_or_time, metavar="V", help="a number, a tag or a time"
        )
    parser.add_argument("--columns", nargs="+", metavar="NAME", help="default: all")


def run(args: argparse.Namespace) -> int:
    options = {name: getattr(args, name) for name in ("since", "until", "columns", "raw")}
    found = store_of(args).history(args.table, ids_of_arguments(args), **options)
    if args.json:
        print_json(
            [
                {
                    "version": version_json(version),
                    "rows": rows_json(rows),
                    "deleted": rows.deleted.tolist(),
                }
                for version, rows in found
            ]
        )
        return 0
    for version, rows in found:
        when = local_time(version.time) + ", abandoned" * version.abandoned
        print(f"Version {version.number}, step {version.step}, {when}")
        for row in rows_json(rows):
            print(
                f"  {row['id']}",
                *(plain(f"    {n}: {v}") for n, v in row["columns"].items()),
                sep="\n",
            )
        for key in rows.deleted.tolist():
            print(f"  {key} has lost its row")
    return 0
