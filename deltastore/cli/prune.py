"""drop old versions, and the objects that nothing needs

A version stays if any option keeps it. The newest and the tagged always do. With no option, all
stay and only the debris of crashes goes.

examples:
  deltastore prune runs/dlrm --keep-last 10 --dry-run
  deltastore prune runs/dlrm --keep-within 2d --keep-every 100000
  deltastore prune runs/dlrm --keep-last 3 --keep-best 2 --best-by auc --best-mode max
  deltastore prune runs/dlrm --drop 17 18
"""

import argparse
import dataclasses

from deltastore.cli.arguments import add_store, duration, folder_of, number_or_tag, store_of
from deltastore.cli.output import count, plain, print_json, ranges, size
from deltastore.errors import InvalidInputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store(parser)
    parser.add_argument("--keep-last", type=int, metavar="N", help="the newest N versions")
    parser.add_argument(
        "--keep-every", type=int, metavar="STEPS", help="the first version of every so many steps"
    )
    parser.add_argument(
        "--keep-within", type=duration, metavar="TIME", help="such as 90m, 12h, 7d or 2w"
    )
    parser.add_argument("--keep-best", type=int, metavar="N", help="the best N, by --best-by")
    parser.add_argument("--best-by", metavar="KEY", help="a key of the versions' extra")
    parser.add_argument("--best-mode", choices=["min", "max"], default="min", help="default: min")
    parser.add_argument(
        "--drop",
        type=number_or_tag,
        nargs="+",
        action="extend",
        metavar="V",
        help="drop only these",
    )
    parser.add_argument("--dry-run", action="store_true", help="only say what would go")


def run(args: argparse.Namespace) -> int:
    names = ("keep_last", "keep_every", "keep_within", "keep_best", "best_by")
    rules = {name: getattr(args, name) for name in names}
    if not args.drop:
        pruned = store_of(args).prune(**rules, best_mode=args.best_mode, dry_run=args.dry_run)
    elif any(rule is not None for rule in rules.values()):
        raise InvalidInputError("Give either --drop or the --keep options, not both.")
    else:
        pruned = store_of(args).drop(*args.drop, dry_run=args.dry_run)
    if args.json:
        print_json({"dry_run": args.dry_run, **dataclasses.asdict(pruned)})
        return 0
    drop, keep, free = (
        ("Would drop", "Would keep", "Would free") if args.dry_run else ("Dropped", "Kept", "Freed")
    )
    print(f"{drop} versions: {ranges(pruned.dropped)}")
    print(f"{keep} versions: {ranges(pruned.kept)}")
    print(f"{free} {size(pruned.bytes)} in {count(pruned.layers, 'layer')}.")
    if not args.drop and all(rule is None for rule in rules.values()):
        print("With no --keep option, all versions stay.")
    if pruned.compact_version is None:
        print("A compaction would free no more.")
    else:
        command = f"{folder_of(args).command('compact')} --version {pruned.compact_version}"
        gain = f", and free about {size(pruned.compact_bytes)} more" if pruned.compact_bytes else ""
        rest = "would remove the rows that only dropped versions have"
        print(plain(f"`{command}` and another prune {rest}{gain}."))
    return 0
