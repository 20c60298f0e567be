"""mend damaged objects, or else roll back to the newest version that restores

It drops no version. If it has to go back, a job that is still saving gets an error.

examples:
  deltastore repair runs/dlrm --dry-run
  deltastore repair runs/dlrm --from s3://bucket/mirror
"""

import argparse
import dataclasses

from deltastore.cli.arguments import add_options, add_store, folder_of, store_of
from deltastore.cli.output import plain, print_json, progress_bar, ranges
from deltastore.store import DeltaStore


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store(parser)
    parser.add_argument("--from", dest="mirror", metavar="MIRROR", help="made by `deltastore copy`")
    add_options(
        parser, "--mirror-option", "an fsspec option for the mirror, in place of the store's"
    )
    parser.add_argument("--dry-run", action="store_true", help="only say what it would do")


def run(args: argparse.Namespace) -> int:
    options = dict(args.mirror_option or args.storage_option)
    mirror = None if args.mirror is None else DeltaStore(args.mirror, storage_options=options)
    with progress_bar("Repairing") as progress:
        done = store_of(args).repair(source=mirror, dry_run=args.dry_run, progress=progress)
    if args.json:
        print_json({"dry_run": args.dry_run, **dataclasses.asdict(done)})
        return 0
    lines = [f"{path} was copied from the mirror." for path in done.copied]
    lines += [f"{path} {what}." for path, what in done.rebuilt.items()]
    if done.rolled_back_to is not None:
        lines.append(f"The store was rolled back to version {done.rolled_back_to}.")
    if done.broken:
        drop = f"{folder_of(args).command('prune')} --drop {' '.join(map(str, done.broken))}"
        lines += [
            f"Versions that are still damaged: {ranges(done.broken)}",
            f"To drop them: {drop}",
        ]
    if lines and args.dry_run:
        print("Nothing has been changed. Without --dry-run, the result would be this:")
    for line in lines or ["Nothing to mend."]:
        print(plain(line))
    return 0
