"""move a store to the newest format, which older releases cannot read

examples:
  deltastore upgrade runs/dlrm
"""

import argparse

from deltastore.cli.arguments import add_store, store_of
from deltastore.cli.output import print_json
from deltastore.store.format import FORMAT


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store(parser)


def run(args: argparse.Namespace) -> int:
    upgraded = store_of(args).upgrade()
    if args.json:
        print_json({"format": FORMAT, "upgraded": upgraded})
    elif upgraded:
        print(f"The store is now format {FORMAT}. A running writer changes over when it restarts.")
    else:
        print(f"The store is format {FORMAT} already.")
    return 0
