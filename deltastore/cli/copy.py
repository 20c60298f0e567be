"""make or update a mirror of a store, or fork one version into a new store

It is safe beside training and pruning, and safe to kill. Run again, it copies only what is new.

examples:
  deltastore copy runs/dlrm s3://bucket/dlrm
  deltastore copy runs/dlrm runs/experiment --version best
"""

import argparse

from deltastore.cli.arguments import add_options, add_store, add_version, folder_of, store_of
from deltastore.cli.output import plain, print_json, progress_bar, version_json
from deltastore.store import DeltaStore


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store(parser)
    parser.add_argument("destination", metavar="DESTINATION", help="a new place, or a mirror")
    add_version(parser, default="mirror all")
    add_options(parser, "--destination-option", "for DESTINATION, in place of --storage-option")


def run(args: argparse.Namespace) -> int:
    options = dict(args.destination_option or args.storage_option)
    destination = DeltaStore(args.destination, storage_options=options)
    with progress_bar("Copying") as progress:
        version = store_of(args).copy(
            destination, version=args.version, step=args.step, progress=progress
        )
    shown = str(folder_of(args, args.destination))
    if args.json:
        print_json({"version": version_json(version), "destination": shown})
    else:
        print(plain(f"The newest version in {shown} is {version.number} (step {version.step})."))
    return 0
