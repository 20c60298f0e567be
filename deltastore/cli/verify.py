"""check every byte, and name what is damaged and what still restores

examples:
  deltastore verify runs/dlrm
  deltastore verify s3://bucket/run --quick
"""

import argparse
import dataclasses

from deltastore.cli.arguments import add_store, folder_of, store_of
from deltastore.cli.output import plain, print_json, progress_bar, ranges, size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store(parser)
    parser.add_argument("--quick", action="store_true", help="check only presence and sizes")


def run(args: argparse.Namespace) -> int:
    with progress_bar("Verifying") as progress:
        report = store_of(args).verify(quick=args.quick, progress=progress)
    if args.json:
        newest = {"ok": report.ok, "newest_restorable": report.newest_restorable}
        print_json(newest | dataclasses.asdict(report))
    elif report.ok:
        checked = f"{'only the sizes of ' * args.quick}{size(report.bytes)}"
        print(
            f"OK. Versions: {len(report.restorable):,}. "
            f"Checked {checked} in {report.objects:,} objects."
        )
    else:
        for problem in report.problems:
            print(plain(f"DAMAGED {problem.path} {problem.reason}"))
        print(f"Versions that do not restore: {ranges(report.broken)}")
        print(f"Versions that restore: {ranges(report.restorable)}")
        print(f"Newest version that restores: {report.newest_restorable or 'none'}")
        print(plain(f"To mend it: {folder_of(args).command('repair')}"))
        print("Add --from MIRROR if you have one, and --dry-run to see what it would do.")
        if report.broken and report.broken[-1] < (report.newest_restorable or 0):
            drop = f"{folder_of(args).command('prune')} --drop {' '.join(map(str, report.broken))}"
            print(plain(f"If that leaves them as they are, drop them: {drop}"))
    return 0 if report.ok else 4
