"""export a version as a full checkpoint, with no model code

examples:
  deltastore restore runs/dlrm model.zarr --format zarr
  deltastore restore runs/dlrm model.zarr --step 4000 --force
"""

import argparse

from deltastore.cli.arguments import add_store, add_version, folder_of, snapshot_of
from deltastore.cli.output import plain, print_json, progress_bar, version_json
from deltastore.interop.destination import destination
from deltastore.interop.zarr_format import export_zarr


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store(parser)
    parser.add_argument("out", metavar="OUT", help="a path or URL that does not exist yet")
    add_version(parser)
    parser.add_argument("--format", choices=["zarr"], default="zarr")
    parser.add_argument("--force", action="store_true", help="replace OUT if it exists")


def run(args: argparse.Namespace) -> int:
    snapshot, out = snapshot_of(args), folder_of(args, args.out)
    with (
        destination(out, folder_of(args), args.force) as (folder, name),
        progress_bar("Exporting") as progress,
    ):
        export_zarr(snapshot, folder, name, progress)
    version = snapshot.record.version()
    if args.json:
        print_json({"version": version_json(version), "out": str(out), "format": args.format})
    else:
        print(plain(f"Wrote version {version.number} (step {version.step}) to {out}."))
    return 0
