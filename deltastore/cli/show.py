"""show a version's tables, columns and sizes, and the cost of restoring it

examples:
  deltastore show runs/dlrm
  deltastore show runs/dlrm --step 4000 --json
"""

import argparse
from typing import Any

from deltastore.cli.arguments import add_store, add_version, with_snapshot
from deltastore.cli.output import local_time, print_json, print_table, size, version_json
from deltastore.store.read import Summary, summarize

_NOTES = {"published": ": weights only, and lossy, so training cannot resume from it"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store(parser)
    add_version(parser)


def run(args: argparse.Namespace) -> int:
    summary = with_snapshot(args, summarize)
    if args.json:
        print_json(_json(summary))
        return 0
    version = summary.version
    print(f"A store of kind {summary.kind!r}{_NOTES.get(summary.kind, '')}.")
    print(f"Version {version.number}, step {version.step}, {local_time(version.time)}\n")
    lines = [
        [
            name,
            "keyed" if table.schema.keyed else "fixed",
            f"{table.rows:,}",
            size(table.bytes),
            ", ".join(f"{key} {column}" for key, column in table.schema.columns.items()),
        ]
        for name, table in summary.tables.items()
    ]
    print_table(["table", "ids", "rows", "size", "columns"], lines, "<<>><")
    if summary.dense:
        print()
        lines = [[name, dtype, str(list(shape))] for name, (dtype, shape) in summary.dense.items()]
        print_table(["dense tensor", "dtype", "shape"], lines, "<<<")
    print(f"\nDense state: {size(summary.dense_bytes)}")
    print(
        f"A restore reads {size(summary.stored_bytes)} in {summary.requests:,} objects, "
        f"from {summary.layers:,} layer{'s' * (summary.layers != 1)}."
    )
    return 0


def _json(summary: Summary) -> dict[str, Any]:
    tables = {
        name: {
            "keyed": table.schema.keyed,
            "rows": table.rows,
            "bytes": table.bytes,
            "stored_bytes": table.stored_bytes,
            "columns": {
                key: {
                    "dtype": f"int{column.bits}" if column.bits else column.dtype,
                    "shape": column.logical.shape,
                }
                for key, column in table.schema.columns.items()
            },
        }
        for name, table in summary.tables.items()
    }
    cost = {"layers": summary.layers, "objects": summary.requests, "bytes": summary.stored_bytes}
    return {
        "kind": summary.kind,
        "lossy": summary.kind == "published",
        "version": version_json(summary.version),
        "tables": tables,
        "dense": {
            name: {"dtype": dtype, "shape": shape} for name, (dtype, shape) in summary.dense.items()
        },
        "dense_bytes": summary.dense_bytes,
        "restore": cost,
    }
