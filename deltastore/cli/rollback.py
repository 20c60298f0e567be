"""make an older version the newest

Restarts resume from it, and followers move to it. A job that is still saving gets an error.

examples:
  deltastore rollback runs/dlrm --step 4000
  deltastore rollback runs/dlrm --version production
"""

import argparse

from deltastore.cli.arguments import add_store, add_version, store_of
from deltastore.cli.output import print_json, progress_bar, version_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store(parser)
    add_version(parser, default=None)


def run(args: argparse.Namespace) -> int:
    with progress_bar("Rolling back") as progress:
        version = store_of(args).rollback(args.version, step=args.step, progress=progress)
    if args.json:
        print_json({"version": version_json(version)})
    else:
        print(
            f"The newest version is now {version.number}, equal to version "
            f"{version.restored_from} (step {version.step})."
        )
    return 0
