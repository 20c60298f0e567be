"""list the raw ids that a ZCH or keyed table admitted and evicted between two versions

examples:
  deltastore turnover runs/zch sparse._embedding_module.embedding_bags.movie 3 7
"""

import argparse

from deltastore.cli.arguments import add_store, store_of, version_or_time
from deltastore.cli.output import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store(parser)
    parser.add_argument("table", metavar="TABLE")
    parser.add_argument(
        "since", metavar="A", type=version_or_time, help="a version's number or tag"
    )
    parser.add_argument(
        "until", metavar="B", type=version_or_time, nargs="?", help="default: the newest"
    )


def run(args: argparse.Namespace) -> int:
    turnover = store_of(args).turnover(args.table, args.since, args.until)
    found = {"admitted": turnover.admitted.tolist(), "evicted": turnover.evicted.tolist()}
    if args.json:
        print_json(found)
        return 0
    for title, ids in found.items():
        more = ["... (--json lists all)"] if len(ids) > 20 else []
        print(f"{len(ids):,} {title}:", *ids[:20], *more)
    return 0
