"""give a version a full layer of its own, deleting nothing

It keeps the store's codec and chunk size. It is safe beside training and serving, and safe to kill
and run again.

examples:
  deltastore compact runs/dlrm
  deltastore compact runs/dlrm --watch
  deltastore compact s3://bucket/run --step 4000 --scheduler tcp://127.0.0.1:8786
"""

import argparse
import contextlib
import json
import sys
import time
from collections.abc import Iterator
from concurrent.futures import Executor

from deltastore.cli.arguments import add_store, add_version, duration, folder_of, store_of
from deltastore.cli.output import plain, progress_bar, version_json
from deltastore.errors import (
    DamagedStoreError,
    DeltaStoreError,
    InvalidInputError,
    StorageError,
    UnsupportedError,
)
from deltastore.storage import on_executor
from deltastore.store import Version
from deltastore.store.maintenance import Maintainer, Retention
from deltastore.store.read import History


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store(parser)
    add_version(parser).add_argument(
        "--watch",
        action="store_true",
        help="keep running, and merge layers as a Checkpointer does by itself",
    )
    parser.add_argument(
        "--interval",
        type=duration,
        default="30s",
        metavar="TIME",
        help="between looks; default: 30s",
    )
    parser.add_argument("--scheduler", metavar="ADDRESS", help="run the work on this Dask cluster")


def run(args: argparse.Namespace) -> int:
    if not args.interval:
        raise InvalidInputError("--interval must be above zero.")
    with _executor(args.scheduler) as executor:
        if args.watch:
            _watch(args, executor)
        with progress_bar("Compacting") as progress:
            version = store_of(args).compact(
                version=args.version, step=args.step, executor=executor, progress=progress
            )
    _report(args, version, 1)
    return 0


def _watch(args: argparse.Namespace, executor: Executor | None) -> None:
    history = History.open(folder_of(args))
    spread = on_executor(executor) if executor else None
    maintainer = Maintainer(history.folder, history.identity, Retention(), spread=spread)
    while True:
        try:
            with progress_bar("Compacting") as maintainer.progress:
                record = maintainer.make_round()
            if record is not None:
                assert maintainer.length is not None
                _report(args, record.version(), maintainer.length[1])
        except (
            StorageError,
            DamagedStoreError,
        ) as error:  # An outage should not end months of watching.
            print(f"deltastore: {plain(str(error))}", file=sys.stderr)
        time.sleep(args.interval.total_seconds())


def _report(args: argparse.Namespace, version: Version, layers: int) -> None:
    chain = "one full layer" if layers == 1 else f"{layers} layers"
    text = f"Version {version.number} (step {version.step}) now restores from {chain}."
    print(json.dumps({"version": version_json(version)}) if args.json else text, flush=True)


@contextlib.contextmanager
def _executor(address: str | None) -> Iterator[Executor | None]:
    if address is None:
        yield None
        return
    try:
        from distributed import Client

        client = Client(address, timeout=10)
    except ImportError:
        raise UnsupportedError("--scheduler needs Dask. Run: pip install distributed") from None
    except (OSError, ValueError) as error:
        raise DeltaStoreError(f"Cannot reach a Dask scheduler at {address} ({error}).") from None
    with client:
        yield client.get_executor(pure=False)
