"""name a version, move or delete a name, or list them

No prune drops a tagged version, and a follower of a tag moves with it.

examples:
  deltastore tag runs/dlrm production --step 4000
  deltastore tag runs/dlrm
  deltastore tag runs/dlrm production --delete
"""

import argparse

from deltastore.cli.arguments import add_store, add_version, store_of
from deltastore.cli.output import plain, print_json, print_table, version_json
from deltastore.errors import InvalidInputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store(parser)
    parser.add_argument("name", metavar="NAME", nargs="?", help="without it, lists the tags")
    add_version(parser).add_argument("--delete", action="store_true", help="the version stays")


def run(args: argparse.Namespace) -> int:
    store = store_of(args)
    if args.name is None:
        if args.delete or (args.version, args.step) != (None, None):
            raise InvalidInputError("Give the tag's NAME, right after the URL.")
        tags = store.tags()
        if args.json:
            print_json({name: version_json(version) for name, version in tags.items()})
        else:
            lines = [[name, str(each.number), str(each.step)] for name, each in tags.items()]
            print_table(["tag", "version", "step"], lines, "<>>")
        return 0
    if args.delete:
        store.untag(args.name)
        found, text = None, f"Deleted the tag {args.name!r}."
    else:
        version = store.tag(args.name, args.version, step=args.step)
        found = version_json(version)
        text = f"{args.name!r} is now version {version.number} (step {version.step})."
    if args.json:
        print_json({"tag": args.name, "version": found})
    else:
        print(plain(text))
    return 0
