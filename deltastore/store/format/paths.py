"""The names of a store's objects, relative to its root."""

import secrets

IDENTITY = "deltastore.json"
HEAD = "head.json"
VERSIONS = "versions"
FULL = "full"
EXPIRED = "expired"
LAYERS = "layers"
TAGS = "tags"
TAGS_HEAD = f"{TAGS}/{HEAD}"
COPYING = "copying.json"

LAYER_NAME = r"\A(\d{1,12})-(full-)?[0-9a-f]{16}\Z"
"""Its groups are the version's number, and `full-` if a compaction wrote the layer."""


def numbered(folder: str, number: int) -> str:
    """The path of a document in VERSIONS, FULL or TAGS."""
    return f"{folder}/{number:012d}.json"


def number_of_layer(path: str) -> int:
    """The number of a layer's version, from its name or its path."""
    return int(path.rpartition("/")[2].partition("-")[0])


def bundle_path(layer: str, name: str) -> str:
    return f"{layer}/{name}.zip"


def index_path(layer: str, rank: int) -> str:
    return f"{layer}/{rank}.json"


def new_layer_path(number: int, *, compacted: bool = False) -> str:
    """The random part keeps two attempts at the same version apart."""
    return f"{LAYERS}/{number}-{'full-' if compacted else ''}{secrets.token_hex(8)}"
