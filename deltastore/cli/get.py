"""print some rows of a table, by id or by raw id

examples:
  deltastore get runs/dlrm sparse.embedding_bags.user 17 42
  deltastore get runs/zch sparse._embedding_module.embedding_bags.movie 111161 --raw
"""

import argparse

from deltastore.cli.arguments import add_store, add_version, store_of
from deltastore.cli.output import plain, print_json, rows_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store(parser)
    parser.add_argument("table", metavar="TABLE")
    parser.add_argument("ids", metavar="ID", type=int, nargs="+")
    parser.add_argument("--raw", action="store_true", help="the ids are a ZCH table's raw ids")
    parser.add_argument("--columns", nargs="+", metavar="NAME", help="default: all")
    add_version(parser)


def run(args: argparse.Namespace) -> int:
    store = store_of(args)
    read = store.read_raw if args.raw else store.read
    rows = read(args.table, args.ids, columns=args.columns, version=args.version, step=args.step)
    found = {row["id"]: row["columns"] for row in rows_json(rows)}
    absent = sorted(set(args.ids) - found.keys())
    if args.json:
        print_json({"rows": [{"id": k, "columns": v} for k, v in found.items()], "absent": absent})
        return 0
    for key, columns in found.items():
        print(key, *(plain(f"  {name}: {values}") for name, values in columns.items()), sep="\n")
    for key in absent:
        print(f"{key} has no row")
    return 0
