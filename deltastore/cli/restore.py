"""export a version as a full checkpoint, with no model code

formats:
  zarr         a group with <table>/<column> arrays; holds everything
  safetensors  one file with the model's state_dict keys
  torch        the same for torch.load (.pt, .pth, .bin, .ckpt); needs the whole model in memory
  dcp          for torch.distributed.checkpoint.load: "model", and fused state in "optimizer"
  parquet      a folder with <table>.parquet; holds the tables alone

examples:
  deltastore restore runs/dlrm model.safetensors
  deltastore restore runs/dlrm s3://bucket/step-4000 --format dcp --step 4000
"""

import argparse

from deltastore.cli.arguments import add_store, add_version, folder_of, with_snapshot
from deltastore.cli.output import plain, print_json, progress_bar, version_json
from deltastore.errors import InvalidInputError
from deltastore.interop import EXPORT_FORMATS, export_version, format_by_name
from deltastore.store import is_number
from deltastore.store.read import Snapshot, describe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store(parser)
    parser.add_argument("out", metavar="OUT", help="a path or URL that does not exist yet")
    add_version(parser)
    parser.add_argument(
        "--format", choices=EXPORT_FORMATS, help="default: by OUT's suffix, or else zarr"
    )
    parser.add_argument("--force", action="store_true", help="replace OUT if it exists")


def run(args: argparse.Namespace) -> int:
    if is_number(args.out):
        raise InvalidInputError(
            f"This exports a version to a path. For version {args.out}, add --version {args.out}. "
            f"To go back to it, use `deltastore rollback`. For that path, write ./{args.out}."
        )
    out, form = folder_of(args, args.out), args.format or format_by_name(args.out)

    def export(snapshot: Snapshot) -> Snapshot:
        with progress_bar("Exporting") as progress:
            export_version(snapshot, folder_of(args), out, form, args.force, progress)
        return snapshot

    snapshot = with_snapshot(args, export)
    assert snapshot.history is not None
    (version,) = describe(snapshot.history, [snapshot.record])
    if args.json:
        print_json({"version": version_json(version), "out": str(out), "format": form})
    else:
        print(plain(f"Wrote version {version.number} (step {version.step}) to {out}, as {form}."))
    return 0
