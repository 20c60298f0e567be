"""start a store from a full checkpoint

A Checkpointer resumes from it with its weights, identities and fused row state. Other optimizer
state starts fresh, unless the source is a zarr export of a store, which holds everything. A
checkpoint in several files is imported whole, whichever of them is named.

examples:
  deltastore import checkpoints/step-4000 runs/dlrm --step 4000
  deltastore import model.pt runs/mine --key ema --table 'towers.*.ids'
"""

import argparse

from deltastore.cli.arguments import add_store, folder_of
from deltastore.cli.output import print_json, progress_bar, size, version_json
from deltastore.interop import IMPORT_FORMATS, import_checkpoint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="the checkpoint: a path or an fsspec URL")
    add_store(parser)
    parser.add_argument("--format", choices=IMPORT_FORMATS, help="default: by its content")
    parser.add_argument("--step", type=int, metavar="N", help="default: its own, or else 0")
    parser.add_argument(
        "--key", metavar="KEY", help="the entry that holds the weights, as in net or ema.module"
    )
    parser.add_argument(
        "--table",
        action="append",
        default=[],
        metavar="PATTERN",
        help="which weights are tables; may be repeated; default: those that look like it",
    )
    parser.add_argument("--allow-pickle", action="store_true", help="let the file run any code")


def run(args: argparse.Namespace) -> int:
    with progress_bar("Importing") as progress:
        version = import_checkpoint(
            folder_of(args, args.source),
            folder_of(args),
            args.format,
            step=args.step,
            key=args.key,
            tables=args.table,
            allow_pickle=args.allow_pickle,
            progress=progress,
        )
    if args.json:
        print_json({"version": version_json(version)})
    else:
        print(f"Imported step {version.step}: {version.rows:,} rows, {size(version.bytes)}.")
    return 0
