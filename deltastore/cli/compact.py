"""merge a version's deltas into a full layer, deleting nothing

examples:
  deltastore compact runs/dlrm
  deltastore compact runs/dlrm --step 4000
"""

import argparse

from deltastore.cli.arguments import add_store, add_version, store_of
from deltastore.cli.output import print_json, progress_bar, version_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store(parser)
    add_version(parser)


def run(args: argparse.Namespace) -> int:
    with progress_bar("Compacting") as progress:
        version = store_of(args).compact(version=args.version, step=args.step, progress=progress)
    if args.json:
        print_json({"version": version_json(version)})
    else:
        print(f"Version {version.number} (step {version.step}) now restores from one full layer.")
    return 0
