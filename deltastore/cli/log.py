"""list the versions, oldest first

examples:
  deltastore log runs/dlrm
  deltastore log s3://bucket/run --json
"""

import argparse

from deltastore.cli.arguments import add_store, store_of
from deltastore.cli.output import local_time, print_json, print_table, size, version_json
from deltastore.store import Version


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store(parser)


def run(args: argparse.Namespace) -> int:
    versions = store_of(args).versions()
    if args.json:
        print_json([version_json(version) for version in versions])
    else:
        header = ["version", "step", "time", "kind", "rows", "bytes", "stall", "durable", ""]
        print_table(header, [_line(version) for version in versions], ">><<>>>><")
    return 0


def _line(version: Version) -> list[str]:
    origins = {None: "", 0: "started over"}
    notes = [
        origins.get(version.restored_from, f"rolled back to {version.restored_from}"),
        "rows reverted or erased" if version.amends else "",
        "abandoned" if version.abandoned else "",
        f"not finite: {version.not_finite[0]}" if version.not_finite else "",
        *(f"tag: {name}" for name in version.tags),
    ]
    return [
        str(version.number),
        str(version.step),
        local_time(version.time),
        version.kind,
        f"{version.rows:,}",
        size(version.bytes),
        *("" if each is None else f"{each:.3f} s" for each in (version.stall, version.duration)),
        ", ".join(filter(None, notes)),
    ]
