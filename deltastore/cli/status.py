"""say how old the newest version is, and what a restore of it takes

It reads no rows. The exit code is 1 if that version is older than --max-age, or there is none.

examples:
  deltastore status runs/dlrm --max-age 30m
  deltastore status s3://bucket/run --prometheus
"""

import argparse
import json
from datetime import UTC, datetime, timedelta

from deltastore.cli.arguments import add_store, duration, folder_of
from deltastore.cli.output import plain, print_json, size
from deltastore.errors import InvalidInputError
from deltastore.store.read import History, Snapshot, moving_on

_HELP = {
    "version": "The number of the newest version.",
    "step": "Its step.",
    "age_seconds": "The time since it was saved.",
    "timestamp_seconds": "When it was saved.",
    "stall_seconds": "How long its save held up training.",
    "duration_seconds": "How long its save took to be durable.",
    "rows": "The rows that its save wrote.",
    "bytes": "The bytes that its save wrote.",
    "not_finite": "Its tables and dense entries that have turned NaN or infinite.",
    "layers": "The layers that a restore of it reads.",
    "layer_bytes": "The size of those layers.",
    "versions": "The versions that are kept.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store(parser)
    parser.add_argument("--max-age", type=duration, metavar="TIME", help="such as 30m or 2h")
    parser.add_argument("--prometheus", action="store_true", help="print Prometheus's text format")


def run(args: argparse.Namespace) -> int:
    if args.json and args.prometheus:
        raise InvalidInputError("Give either --json or --prometheus, not both.")
    history = History.open(folder_of(args))
    snapshot = moving_on(lambda: Snapshot.open(history, history.resolve()))
    record = snapshot.record
    layers, age = snapshot.layers, datetime.now(UTC) - record.time
    numbers = {
        "version": record.number,
        "step": record.step,
        "age_seconds": round(age.total_seconds(), 3),
        "timestamp_seconds": record.time.timestamp(),
        "stall_seconds": record.stall,
        "duration_seconds": record.duration,
        "rows": record.layer.rows,
        "bytes": record.layer.bytes,
        "not_finite": len(record.not_finite),
        "layers": len(layers),
        "layer_bytes": (total := sum(layer.ref.bytes for layer in layers)),
        "versions": (kept := sum(1 for _ in history.expiry().kept(record.number))),
    }
    is_stale = args.max_age is not None and age > args.max_age
    if args.json:
        print_json({"stale": is_stale, **numbers})
    elif args.prometheus:
        label = json.dumps(plain(str(history.folder)), ensure_ascii=False)
        for name, value in numbers.items():
            if value is not None:
                print(f"# HELP deltastore_{name} {_HELP[name]}\n# TYPE deltastore_{name} gauge")
                print(f"deltastore_{name}{{store={label}}} {value}")
    else:
        ago = timedelta(seconds=max(0, round(age.total_seconds())))
        print(f"Version {record.number} (step {record.step}) was saved {ago} ago.")
        print(f"Versions kept: {kept:,}. Layers under this one: {len(layers):,}, of {size(total)}.")
        if record.not_finite:
            print(plain(f"Turned NaN or infinite: {', '.join(record.not_finite[:5])}"))
        if is_stale:
            print(f"STALE: that is more than {args.max_age}.")
    return int(is_stale)
